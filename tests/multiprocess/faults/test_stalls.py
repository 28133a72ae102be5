"""What a rank that waits too long says, before the timeout and at it."""

import logging
import os
import signal
import time
from logging.handlers import BufferingHandler

import numpy as np
import pytest

import plait
from plait.runtime import adapters
from tests.support import job
from tests.support.shell import wait_until


def start():
    logging.getLogger("plait").addHandler(log := BufferingHandler(100))
    return plait.init(), log.buffer


def shorten_timeouts(ready, seconds, *comms):
    """Only once all ranks are here, so that nothing before counts against the timeout."""
    ready.wait()
    for comm in comms:
        adapters.set_timeout(comm, seconds)


def one_is_late(rank, how, ready):
    comm, log = start()
    comm.all_gather(np.ones(3))
    shorten_timeouts(ready, 5, comm)
    if rank == 1:
        time.sleep(60) if how == "asleep" else os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(plait.StallError, match=r"call 2 .* waited 5 s for rank 1") as caught:
        comm.all_reduce(np.ones(4), algorithm="ring")
    assert caught.value.ranks == [1]
    return str(caught.value), [record.getMessage() for record in log]


@pytest.mark.parametrize(("how", "env"), [("asleep", job.TCP), ("asleep", {}), ("frozen", {})])
def test_one_warning_and_then_an_error_name_the_rank_that_never_came(how, env):
    results = job.run(4, one_is_late, how, job.muster(4), init=False, env=env, may_die=[1])
    del results[1]
    (warning,) = [text for _, log in results for text in log]
    assert "s for rank 1 on communicator" in warning
    for text in [warning, *(error for error, _ in results)]:
        waiting, late = text.splitlines()[1:3]
        assert (
            waiting == "  ranks 0, 2-3  waiting in call 2: all_reduce(float64[4], sum), for rank 1"
        )
        assert late.startswith("  rank 1  ") and late.endswith("call 1: all_gather(float64[3])")
        assert ("may be frozen" in late) == (how == "frozen")


def late_but_in_time(rank, warned):
    comm, log = start()
    for turn in range(2):
        if rank:
            warned.wait()
        else:
            adapters.set_timeout(comm, 4)
        work = comm.barrier(async_op=True)
        if not rank:
            wait_until(lambda work=work, turn=turn: work.done() or len(log) > turn)
            adapters.set_timeout(comm, 60)
            warned.wait()
        wait_until(work.done)
    comm.barrier()
    return len(log)


def test_each_long_wait_has_one_warning_also_if_it_is_polled():
    assert job.run(2, late_but_in_time, job.muster(2), init=False) == [2, 0]


def deadlock(rank, how, together):
    comm, log = start()
    other = comm.split("other")
    shorten_timeouts(together, 4, comm, other)
    with pytest.raises(plait.StallError) as caught:
        if how == "p2p":
            comm.recv(np.ones(2), 1 - rank, tag=rank)
        (other if rank else comm).barrier()
    together.wait()  # Or the peer may find this one gone, before its own timeout.
    return str(caught.value), [record.getMessage() for record in log]


def test_ranks_that_both_receive_are_shown_doing_so():
    results = job.run(2, deadlock, "p2p", job.muster(2), init=False)
    (warning,) = [text for _, log in results for text in log]
    for text in (warning, results[0][0]):
        assert "rank 0  waiting in recv(float64[2], from rank 1, tag 0)" in text
        assert "rank 1  waiting in recv(float64[2], from rank 0, tag 1)" in text


def test_a_rank_that_waits_in_another_communicator_is_shown_there():
    (_, (warning,)), _ = job.run(2, deadlock, "groups", job.muster(2), init=False)
    assert 'rank 1  waiting in call 1: barrier of communicator "world/other"' in warning


def polling(rank, ended):
    comm, _ = start()
    shorten_timeouts(ended, 0.5, comm)
    if rank:
        return ended.wait()
    began = time.monotonic()
    wait_until((work := comm.recv(np.ones(2), 1, tag=None, async_op=True)).done)
    waited = time.monotonic() - began
    ended.wait()
    with pytest.raises(plait.StallError, match=r"with any tag waited 0\.5 s for rank 1") as caught:
        work.wait()
    assert caught.value.ranks == [1] and waited >= 0.5


def test_a_polled_receive_from_a_stuck_rank_times_out():
    job.run(2, polling, job.muster(2), init=False)


def test_slow_polls_of_a_send_end_too(no_launcher):
    with plait.init(timeout=0.2) as comm:
        work = comm.send(np.ones(100_000), 0, async_op=True)
        for _ in range(20):
            if work.done():
                break
            time.sleep(0.15)
        with pytest.raises(plait.StallError, match="to receive it"):
            work.wait(0)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_rank_may_listen_for_longer_than_the_timeout_while_it_works(no_launcher, elsewhere):
    with plait.init(timeout=0.4) as comm, plait.init() as other:
        work, end = comm.recv(np.ones(1), 0, tag=1, async_op=True), time.monotonic() + 0.6
        while time.monotonic() < end:
            assert not work.done()
            (other if elsewhere else comm).sendrecv(np.ones(1), 0, np.ones(1), 0)
            time.sleep(0.01)
        time.sleep(0.6)  # Nor does time count in which nobody polls.
        assert not work.done()
        comm.send(np.ones(1), 0, tag=1)
        assert work.wait() == 0
