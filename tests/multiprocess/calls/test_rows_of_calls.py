"""Short asynchronous calls in a row, which overlap in the engine."""

import random
import time

import numpy as np
import pytest

import plait
from tests.support import job
from tests.support.shell import wait_until


def held_up(comm):
    """Rank 0's calls queue up behind this one, and the others' then run as they come."""
    if comm.rank:
        time.sleep(0.02)


def independent_calls(comm):
    ranks = np.arange(comm.size)
    for length in (1, 100, 3000):
        held_up(comm)
        inputs = [np.full(comm.size * length, i + comm.rank) for i in range(70)]
        gathers = [comm.all_gather(x, async_op=True) for x in inputs]
        exchanges = [comm.all_to_all(x, async_op=True) for x in inputs]
        shares = [comm.reduce_scatter(x, async_op=True) for x in inputs]
        sums = [comm.all_reduce(x, async_op=True) for x in inputs]
        copies = [
            comm.broadcast(np.full(length, i + comm.rank), 1, async_op=True) for i in range(70)
        ]
        for i in range(70):
            assert (i + ranks == gathers[i].wait().reshape(comm.size, -1).T).all()
            assert (i + ranks == exchanges[i].wait().reshape(comm.size, -1).T).all()
            assert (shares[i].wait() == (i + ranks).sum()).all()
            assert (sums[i].wait() == (i + ranks).sum()).all()
            assert (copies[i].wait() == i + 1).all()


@pytest.mark.parametrize("size", [2, 5])
def test_each_call_gets_its_own_result(size, transport):
    job.run(size, independent_calls, env=transport)


def dependent_calls(comm, algorithm):
    """Each call reads and writes random parts of one array, as if it ran alone."""
    draw, x = random.Random(0), np.arange(400) + comm.rank
    expected = np.arange(400) + np.arange(comm.size)[:, None]
    held_up(comm)
    for _ in range(300):
        read, written = (slice(start := draw.randrange(390), start + 10) for _ in range(2))
        written = draw.choice([read, written])
        work = comm.all_reduce(x[read], out=x[written], async_op=True, algorithm=algorithm)
        expected[:, written] = expected[:, read].sum(axis=0)
    work.wait()
    assert np.array_equal(x, expected[comm.rank])


@pytest.mark.parametrize("algorithm", ["one_shot", "recursive_doubling"])
def test_a_call_sees_what_earlier_ones_wrote(algorithm, transport):
    job.run(3, dependent_calls, algorithm, env=transport)


def a_later_mismatch(comm):
    held_up(comm)
    lengths = [4] * 5 + [4 + comm.rank]
    works = [comm.all_reduce(np.ones(length), async_op=True) for length in lengths]
    assert all((work.wait() == 2).all() for work in works[:5])
    with pytest.raises(plait.MismatchError, match="call 6"):
        works[5].wait()


def test_a_mismatch_lets_the_calls_before_it_end(transport):
    job.run(2, a_later_mismatch, env=transport)


def a_peer_that_stops_early(comm):
    """Rank 1 makes the later calls only once rank 0 has finished the first."""
    xs = [np.ones(16_000, np.float32) for _ in range(32)]
    comm.all_to_all(xs[0], algorithm="direct")
    comm.sendrecv(np.empty(0), 1 - comm.rank, np.empty(0))
    if comm.rank:
        time.sleep(0.1)
        comm.all_to_all(xs[0], algorithm="direct")
        comm.recv(np.empty(0))
    works = [comm.all_to_all(x, async_op=True, algorithm="direct") for x in xs[comm.rank :]]
    if comm.rank == 0:
        works[0].wait()
        comm.send(np.empty(0), 1)
    assert all((out == 1).all() for out in plait.wait_all(works))


def test_a_call_ends_though_later_ones_have_filled_the_socket(cluster):
    job.run(2, a_peer_that_stops_early, places=[cluster.host(), cluster.host()], deadline=20)


def left_alone(comm):
    """After prompt waits nothing wakes the progress thread, which must find the call by itself."""
    x = np.ones(1 << 18)
    for _ in range(3):
        for _ in range(50):
            comm.all_reduce(x, "max", async_op=True).wait()
        y = np.ones(1 << 18)
        work = comm.all_reduce(y, async_op=True)
        wait_until(lambda y=y: (y == 2).all())
        work.wait()


def test_a_call_that_nobody_attends_ends(transport):
    job.run(2, left_alone, env=transport)
