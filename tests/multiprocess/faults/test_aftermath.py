"""Failures that meet other calls, and what a failure leaves behind."""

import os
import resource
import threading
import time

import numpy as np
import pytest

import plait
from plait.runtime import communicator
from tests.multiprocess.transports.test_tcp import tcp_sockets
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until

NOTHING = np.empty(0)


def late_borrower(comm):
    x = comm.empty(1 << 15, np.float32)
    x.fill(1)
    comm.all_reduce(x)
    borrower = comm.broadcast(os.getpid(), root=1)
    if comm.rank == 1:
        work = comm.all_reduce(x, async_op=True)
        comm.send(NOTHING, 0)
        with pytest.raises(plait.PeerLostError):
            work.wait()
        return
    comm.recv(NOTHING, 1)
    with job.frozen(borrower):
        comm.all_reduce(x, async_op=True)
        comm.abort()
        x.fill(100)
    job.until_ended(borrower)
    assert (x == 100).all()


def test_no_peer_writes_to_a_shared_array_after_its_call_has_failed():
    job.run(2, late_borrower)


def neighbours(comm):
    """Ends lie in the middle of pages. A child shows whether an array is still shared."""
    comm.empty(1 << 20, np.uint8)  # Its room takes all of the next ones.
    arrays = [comm.empty(n, np.uint8) for n in (10, 1000, 3001, 10_001, 3001, 1000, 10)]
    for x in arrays:
        x.fill(0)
    x = arrays.pop(3)
    comm.all_reduce(x, algorithm="two_shot")
    if comm.rank == 1:
        with pytest.raises(plait.PlaitError):
            comm.recv(NOTHING, 0)
        return
    comm.all_reduce(x, algorithm="two_shot", async_op=True)
    comm.abort()
    if not (child := os.fork()):
        for each in (x, *arrays):
            each.fill(5)
        os._exit(0)
    os.waitpid(child, 0)
    assert (x != 5).any() and all((each == 5).all() for each in arrays)


def test_a_failed_call_makes_no_page_of_another_array_private():
    job.run(2, neighbours)


def relayed(comm, ready):
    comm.barrier()
    ready.wait()
    if comm.rank == 0:
        comm.gather(np.ones(1), 1)
        job.until_waiting(comm, 1)
        return comm.abort()
    with pytest.raises(plait.PeerLostError, match="rank 0 aborted"):
        comm.gather(np.ones(1), 1) if comm.rank == 1 else comm.recv(NOTHING, 0)
    time.sleep(60 * (comm.rank == 2))


def test_a_failure_ends_an_earlier_call_that_a_stopped_rank_never_made():
    job.run(3, relayed, job.muster(3), may_die=[2])


def amid_traffic(comm):
    if comm.rank:
        time.sleep(0.3)
        return comm.abort()

    def chatter():
        with pytest.raises(plait.PeerLostError):
            while True:
                comm.sendrecv(np.ones(1 << 20), 0, np.empty(1 << 20), 0)

    (thread := threading.Thread(target=chatter)).start()
    with pytest.raises(plait.PeerLostError):
        comm.barrier()
    thread.join()


def test_other_traffic_does_not_hide_a_failure():
    job.run(2, amid_traffic)


def deep_queue(comm):
    with pytest.raises(plait.MismatchError, match="call 1 "):
        works = [comm.broadcast(np.ones(1), 1 - comm.rank, async_op=True)]
        works += [comm.barrier(async_op=True) for _ in range(1000)]
        works[0].wait()


def test_a_mismatch_is_found_behind_many_pending_calls():
    job.run(2, deep_queue)


def unwanted_receive(comm):
    if comm.rank == 1:
        work = comm.recv(NOTHING, 0, async_op=True)
    if comm.rank == 2:
        job.until_left(comm, 0)
    gathered = comm.gather(comm.rank, 1)
    if comm.rank == 1:
        assert gathered.tolist() == [0, 1, 2]
        wait_until(work.done)
        with pytest.raises(plait.PeerLostError, match="rank 0 left"):
            work.wait()


def test_a_receive_from_a_rank_that_left_fails_only_once_it_is_wanted():
    job.run(3, unwanted_receive)


def test_a_waiter_that_gives_up_leaves_the_other_its_timeout(no_launcher):
    with plait.init(timeout=0.5) as comm:
        work = comm.recv(NOTHING, 0, async_op=True)
        (other := threading.Timer(0.1, pytest.raises, (plait.StallError, work.wait, 0.01))).start()
        with pytest.raises(plait.StallError, match="rank 0's receive"):
            work.wait(20)
        other.join()


def out_of_descriptors(comm, spare, ready):
    before = tcp_sockets()[1]
    ready.wait()
    if comm.rank:  # If both connected at once, one socket would be closed at some later time.
        wait_until(lambda: tcp_sockets()[1] > before)
    comm.barrier()
    if comm.rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = []
        with pytest.raises(OSError):
            while True:
                taken.append(os.dup(0))
        for descriptor in taken[:spare]:
            os.close(descriptor)
    comm.barrier()
    with pytest.raises(plait.PlaitError, match=r"rank 0 failed.*Too many open files"):
        comm.send(NOTHING, 0) if comm.rank else comm.recv(NOTHING, 1)
        comm.barrier()


@pytest.mark.parametrize("spare", [0, 1])  # Messages need two data sockets.
def test_a_rank_without_descriptors_takes_the_blame(spare):
    job.run(2, out_of_descriptors, spare, job.muster(2), env=job.TCP)


def last_call_differs(comm, sent):
    comm.barrier()
    with pytest.raises(plait.MismatchError, match="call 2 "):
        try:
            comm.broadcast(np.ones(4), root=comm.rank)
        finally:
            sent.wait()
        time.sleep(0.5)  # Nothing shows that a header has arrived, short of reading it.
        comm.close()


def test_close_reports_a_mismatch_in_the_last_call(transport):
    job.run(2, last_call_differs, job.muster(2), env=transport)


def chain_of_groups(comm, with_cause):
    """Rank 2 dies, rank 1 ends over that in one group, and rank 0 misses rank 1 in another."""
    pair = comm.split("pair" if comm.rank else None)
    other = comm.split("other" if with_cause or comm.rank < 2 else None, key=-comm.rank)
    comm.barrier()
    if comm.rank == 2:
        os._exit(1)
    with pytest.raises(plait.PeerLostError) as caught:
        other.recv(NOTHING, other.parent_ranks.index(1)) if comm.rank == 0 else pair.barrier()
    return comm.rank or ([other.parent_ranks[r] for r in caught.value.ranks], str(caught.value))


def test_a_rank_that_leaves_over_a_loss_elsewhere_is_not_blamed(transport):
    assert job.run(3, chain_of_groups, True, env=transport, may_die=[2])[0][0] == [2]


def test_a_loss_outside_the_communicator_is_quoted():
    ranks, message = job.run(3, chain_of_groups, False, may_die=[2])[0]
    assert (
        ranks == [1]
        and 'its last error was: rank 1 left while call 1 of communicator "world/pair"' in message
    )


def one_is_late_and_one_dead(comm):
    comm.barrier()
    if comm.rank:
        os._exit(1) if comm.rank == 1 else time.sleep(60)
    with pytest.raises(plait.PeerLostError) as caught:
        comm.broadcast(np.ones(1), 2)
    assert caught.value.ranks == [1]


def test_a_late_rank_does_not_hide_a_dead_one():
    job.run(3, one_is_late_and_one_dead, may_die=[1, 2])


def sender_has_gone(comm, call):
    comm.barrier()
    if comm.rank == 0:
        return comm.broadcast(np.ones(4), algorithm="direct") is None
    job.until_left(comm, 0)
    with pytest.raises(plait.MismatchError, match=r"rank 0 +broadcast\(float64\[4\], root 0\)"):
        comm.broadcast(np.ones(8), algorithm="direct") if call == "longer" else comm.barrier()


@pytest.mark.parametrize("call", ["longer", "another"])
def test_a_mismatch_shows_the_call_of_a_rank_that_has_closed(call, transport):
    job.run(2, sender_has_gone, call, env=transport)


def told_of_a_mismatch(comm):
    if comm.rank == 2:
        comm.send(NOTHING, 0)
    comm.barrier()
    with pytest.raises(plait.MismatchError, match="call 2 "):
        comm.broadcast(np.ones(1 + comm.rank % 2), algorithm="direct")
        job.until_left(comm, 1)  # It is the one that reports.
        comm.recv(NOTHING, 2) if comm.rank == 0 else comm.send(NOTHING, 0)


def test_a_report_of_a_mismatch_ends_the_next_message_too():
    job.run(3, told_of_a_mismatch)


def splitting_with_trouble(comm, how):
    def configure(*_):
        if how == "dies":
            os._exit(1)
        raise plait.PlaitError("no room")

    if comm.rank == 3:
        patch(communicator, "configure", configure)
    try:
        comm.split(comm.rank > 0, key=comm.rank).barrier()
    except plait.PeerLostError as error:
        return error.ranks
    except plait.PlaitError as error:
        return str(error)
    finally:
        if how == "fails":
            comm.barrier()


@pytest.mark.parametrize(("how", "last"), [("dies", job.DIED), ("fails", "no room")])
def test_a_new_group_names_the_rank_that_failed_in_making_it(how, last):
    results = job.run(4, splitting_with_trouble, how, may_die=[3] * (how == "dies"))
    assert results == [None, [2], [2], last]


def over_it(comm):
    pair = comm.split("pair" if comm.rank else None)
    if comm.rank == 1:
        with pytest.raises(plait.PeerLostError):
            pair.barrier()
        time.sleep(0.5)
    elif pair:
        pair.close()
    comm.barrier()
    if comm.rank == 1:
        os._exit(1)
    with pytest.raises(plait.PeerLostError) as caught:
        comm.barrier()
    assert caught.value.ranks == [1]


@pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])
def test_a_rank_that_left_only_another_communicator_is_not_blamed(env):
    job.run(3, over_it, env=env, may_die=[1])
