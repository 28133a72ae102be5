"""What closing finds: calls that no peer has matched, and failures that nobody has seen."""

import logging
import os
import time
from logging.handlers import BufferingHandler

import numpy as np
import pytest

import plait
from tests.support import job

LONG = 1_500_000  # 12 MB.

BOTH = pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])


def short_message(comm):
    comm.send(np.ones(3), 1, tag=5) if comm.rank == 0 else None


def lone_broadcast(comm):
    comm.broadcast(np.ones(3)) if comm.rank == 0 else None


def two_roots(comm):
    comm.broadcast(np.ones(3), root=comm.rank)


def closing_in_turn(world, turns):
    """The errors of each unmatched call, for each order in which the ranks close."""
    errors = {}
    for call in (short_message, lone_broadcast, two_roots):
        for first in (0, 1, None):
            comm = world.split(0)
            try:
                try:
                    call(comm)
                finally:
                    turns.wait()
                if first == 1 - comm.rank:
                    job.until_left(comm, first)
                comm.close()
            except plait.MismatchError as error:
                errors[call.__name__, first] = str(error)
                comm.close()
    return errors


def test_some_rank_finds_an_unmatched_call_whichever_closes_first(transport):
    first, second = job.run(2, closing_in_turn, job.muster(2), env=transport)
    errors = first | second
    texts = {
        "short_message": "rank 1 never received a message that rank 0 sent",
        "lone_broadcast": "rank 1 left without making it",
        "two_roots": "ranks disagree on call 1 ",
    }
    assert len(errors) == 9 and all(texts[call] in text for (call, _), text in errors.items())


def sent_too_late(comm):
    if comm.rank == 0:
        job.until_left(comm, 1)
        comm.send(np.ones(3), 1)
        with pytest.raises(plait.MismatchError, match="rank 1 never received") as caught:
            comm.close()
        assert caught.value.ranks == [0, 1]


def test_a_short_message_to_a_rank_that_has_left_is_reported_by_its_sender():
    job.run(2, sent_too_late)


def never_waiting(comm):
    peer = 1 - comm.rank
    comm.recv(np.empty(LONG * (1 + peer)), peer, async_op=True)
    comm.send(np.ones(LONG * (1 + comm.rank)), peer, async_op=True)
    comm.barrier()  # A receive that no message has matched yet would be given up.


@BOTH
def test_a_receive_that_has_begun_is_finished_for_its_senders_sake(env):
    job.run(2, never_waiting, env=env)


def listening(comm):
    if comm.rank == 0:
        assert not comm.recv(np.ones(1), 1, async_op=True).done()
    comm.barrier()
    if comm.rank == 0:
        job.until_left(comm, 1)
        time.sleep(0.2)


def test_a_receive_that_was_never_needed_fails_nothing():
    job.run(2, listening)


def recovering(world):
    pair, whole = world.split(world.rank < 2), world.split(0)
    if world.rank == 0:
        pair.send(np.ones(1), 1)
        whole.barrier(async_op=True)
    world.barrier()
    if world.rank == 2:
        os._exit(1)
    with pytest.raises(plait.PeerLostError):
        world.barrier()
    assert world.shrink().all_reduce(1) == 2


def test_what_a_caught_failure_left_undone_in_other_groups_fails_nothing():
    job.run(3, recovering, may_die=[2])


def closing_a_group(world):
    logging.getLogger("plait").addHandler(log := BufferingHandler(10))
    group, x = world.split(0), np.full(LONG, 1.0 - world.rank)
    if world.rank == 0:
        group.send(x, 1, async_op=True)
        unneeded = group.recv(np.ones(1), 1, async_op=True)
        group.close()
        x.fill(2)
        assert "send(float64[1500000], to rank 1, tag 0)" in log.buffer[0].getMessage()
        for use in (unneeded.wait, group.barrier, lambda: group.send(x, 1, async_op=True)):
            with pytest.raises(plait.PlaitError, match="is closed"):
                use()
    world.barrier()
    if world.rank == 1:
        time.sleep(0.2)
        group.recv(x, 0)
        assert (x == 1).all()
    world.close()  # The last one waits for the group's send.


@BOTH
def test_closing_a_group_does_not_wait_for_a_receiver_and_loses_nothing(env):
    job.run(2, closing_a_group, env=env)
