"""Asynchronous calls, threads, forks and derived communicators."""

import gc
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import plait
from tests.support import job
from tests.support.shell import wait_until


def in_issue_order(comm):
    x = np.ones(400_000)
    works = [comm.all_reduce(x, async_op=True) for _ in range(5)]
    assert comm.all_reduce(x[:1], "max", out=np.empty(1))[0] == 3**5
    assert all(work.done() and work.wait() is x for work in works)

    work = comm.all_reduce(x, async_op=True)
    wait_until(work.done)  # Only the progress thread can finish it.
    assert (x == 3**6).all()


def test_calls_complete_in_issue_order_and_in_the_background(transport):
    job.run(3, in_issue_order, env=transport)


def dropped(comm):
    x = np.ones(1_000_000)
    alive = weakref.ref(x)
    if comm.rank:
        comm.recv(np.empty(0), 0)
        assert (comm.all_reduce(x) == 2).all()
    else:
        comm.all_reduce(x, async_op=True)
        del x
        gc.collect()
        assert alive() is not None
        comm.send(np.empty(0), 1)
    comm.barrier()
    comm.barrier()
    assert comm.rank or alive() is None


def test_an_array_lives_as_long_as_its_call_and_no_longer():
    job.run(2, dropped)


def impatient(comm):
    if comm.rank == 2:
        comm.recv(np.empty(0), 0)
    work = comm.all_reduce(np.ones(1), async_op=True)
    if comm.rank == 0:
        job.until_waiting(comm, 1)  # Or it would be named too.
        with pytest.raises(
            plait.StallError, match="all_reduce is still waiting for rank 2"
        ) as late:
            work.wait(timeout=0.5)
        assert late.value.ranks == [2] and not work.done()
        comm.send(np.empty(0), 2)
    assert work.wait().tolist() == [3]


def test_a_wait_that_times_out_leaves_its_call_running():
    job.run(3, impatient)


def many_threads(comm):
    def ping_pong(tag):
        x = np.zeros(1 + 5000 * tag)
        for turn in range(200):
            if turn % 2 == comm.rank:
                comm.send(x := x + 1, 1 - comm.rank, tag)
            else:
                comm.recv(x, 1 - comm.rank, tag)
        return x.min()

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(ping_pong, range(3))
        for turn in range(300):
            work = comm.all_reduce(np.full(1 + turn * 50, turn), async_op=True)
            assert comm.all_reduce(turn) == 2 * turn and (work.wait() == 2 * turn).all()
        assert list(results) == [200] * 3


def test_threads_share_a_communicator(transport):
    job.run(2, many_threads, env=transport)


def forking(comm):
    x = comm.empty(100_000, int)
    x.fill(1)
    comm.all_reduce(x, async_op=True).wait()
    if not (child := os.fork()):
        status = 1
        try:
            with pytest.raises(plait.PlaitError, match="forked"):
                comm.barrier()
            del x
            comm.close()
            status = int(plait.init(rank=0, size=1).all_reduce(0))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert (comm.all_reduce(x) == 4).all()


def test_a_forked_child_cannot_use_or_harm_the_communicator(transport):
    job.run(2, forking, env=transport)


def splitting(comm):
    half = comm.split(comm.rank % 2, key=-comm.rank)
    members = [[4, 2, 0], [3, 1]][comm.rank % 2]
    assert (half.parent_ranks, half.rank) == (members, members.index(comm.rank))
    assert half.all_gather(comm.rank).tolist() == members

    some = comm.split({0: None, 1: "alone"}.get(comm.rank, "rest"))
    assert some is None if comm.rank == 0 else some.all_reduce(1) == (1 if comm.rank == 1 else 3)

    # Calls on different communicators need no common order, and outlive their parent.
    whole = comm.split(0)
    comm.close()
    order = [whole, half] if comm.rank % 3 else [half, whole]
    works = [each.all_reduce(np.ones(200_000), async_op=True) for each in order]
    assert [work.wait()[-1] for work in works] == [each.size for each in order]
    assert half.split(0).size == half.size


def test_split(transport):
    job.run(5, splitting, env=transport)


def holdings():
    with open("/proc/self/maps") as maps:
        mapped = sum("memfd:plait" in line for line in maps)
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mapped


def until_holdings_are(expected):
    """A joined thread stays listed for a moment."""
    with suppress(AssertionError):
        wait_until(lambda: holdings() == expected, 30)
    assert holdings() == expected


def again_and_again(rank):
    before = holdings()
    for turn in range(6):
        comm = plait.init()
        assert comm.all_reduce(np.ones(50_000), async_op=True).wait()[0] == 3
        if turn % 2:
            comm.close()
            with pytest.raises(plait.PlaitError, match="is closed"):
                comm.barrier()
    until_holdings_are(before)


def test_nothing_outlives_a_communicator(transport):
    job.run(3, again_and_again, init=False, env=transport)


def closed_under_a_waiter(comm):
    if comm.rank:
        with pytest.raises(plait.PeerLostError):
            comm.recv(np.empty(1), 0)
        return
    job.when_waiting(comm, comm.close)
    with pytest.raises(plait.PlaitError, match="is closed"):
        comm.barrier()


def test_close_ends_another_threads_wait():
    job.run(2, closed_under_a_waiter)


def never_waited(comm):
    references = []
    for _ in range(3):
        references.append(weakref.ref(group := comm.split(0)))
        group.barrier(async_op=True)
        time.sleep(0.1)
        comm.barrier()
    del group

    def is_collected():
        gc.collect()
        return not any(reference() for reference in references)

    wait_until(is_collected, 30, pause=0.05)


def test_a_dropped_communicator_is_collected_with_its_finished_work():
    job.run(2, never_waited)
