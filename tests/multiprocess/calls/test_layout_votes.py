"""Ranks whose arrays are all permuted alike pack nothing. All others get the same results."""

import os
import random
import signal
import time

import numpy as np
import pytest

import plait
from tests.support import job

ORDERS = [(0, 1, 2), (2, 1, 0), (1, 2, 0), (0, 2, 1)]


def permuted(values, order, empty=np.empty):
    """A copy whose axes lie in memory in this order."""
    memory = empty([values.shape[axis] for axis in order], values.dtype)
    array = memory.transpose(np.argsort(order))
    array[...] = values
    return array


def random_calls(comm):
    draw, pending, size = random.Random(comm.size), [], comm.size
    for turn in range(240):
        shape = draw.choice([(3, 5, 7), (8, 8, 8), (7, 33, 5), (7, 33, 5), (41, 50, 37)])
        values = np.arange(np.prod(shape)).reshape(shape) + turn
        orders = [[draw.choice(ORDERS)] * 2] * size
        if draw.random() < 0.4:
            orders[draw.randrange(size)] = draw.choices(ORDERS, k=2)
        empty = draw.choice([np.empty, comm.empty])
        x = permuted(values * (comm.rank + 1), orders[comm.rank][0], empty)
        out = permuted(0 * values, orders[comm.rank][1], empty) if draw.random() < 0.5 else None
        root, total = draw.randrange(size), values * size * (size + 1) // 2
        name, arguments, expected = draw.choice(
            [
                ("all_reduce", (), total),
                ("all_reduce", ("max",), values * size),
                ("reduce", (root,), total if comm.rank == root else None),
                ("broadcast", (root,), values * (root + 1)),
            ]
        )
        if draw.randrange(20 * size) == comm.rank:
            time.sleep(0.005)
        if draw.random() < 0.05:
            with pytest.raises(ValueError):
                comm.all_reduce(x, "no operator")
        out = None if expected is None else out
        pending.append((getattr(comm, name)(x, *arguments, out=out, async_op=True), expected))
        while pending and draw.random() < 0.5:
            work, expected = pending.pop(0)
            assert np.array_equal(work.wait(), expected)
    for work, expected in pending:
        assert np.array_equal(work.wait(), expected)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_elements_are_matched_by_index_whatever_the_layouts(size):
    job.run(size, random_calls)


def ring_sums(comm):
    """A ring's order of additions depends on the place, which shows whether a call has packed."""
    values = np.random.default_rng(comm.rank).normal(size=(60, 60)).astype(np.float32)
    by_index = comm.all_reduce(values.copy(), algorithm="ring")
    by_memory = comm.all_reduce(values.T.copy(), algorithm="ring").T
    assert not np.array_equal(by_index, by_memory)
    assert np.array_equal(comm.all_reduce(values.T.copy().T, algorithm="ring"), by_memory)
    mixed = values.T.copy().T if comm.rank else values.copy()
    assert np.array_equal(comm.all_reduce(mixed, algorithm="ring"), by_index)


def test_a_call_packs_only_if_layouts_differ():
    job.run(3, ring_sums)


def reproducible_sums(comm):
    values = np.random.default_rng(comm.rank).normal(size=(61, 67)).astype(np.float32)
    assert np.array_equal(comm.all_reduce(values.T.copy().T), comm.all_reduce(values.copy()))


def test_reproducible_bits_do_not_depend_on_the_layout():
    job.run(3, reproducible_sums, env={"PLAIT_REPRODUCIBLE": "1"})


def groups_in_turn(comm):
    values = np.arange(1024).reshape(32, 32)
    for turn in range(20):
        with comm.split(0) as group:
            x = values.copy() if turn % 2 and comm.rank else values.T.copy().T
            assert np.array_equal(group.all_reduce(x), 2 * values)
        comm.barrier()


def test_the_votes_of_a_closed_communicator_do_not_count():
    job.run(2, groups_in_turn)


def transposed(rows=64):
    return np.ones((64, rows)).T


def late_receiver(comm):
    """Nothing but its start wakes the root, since it sends no message."""
    if comm.rank:
        job.until_waiting(comm, 0)
    x = np.zeros((64, 64)) if comm.rank else transposed()
    assert comm.broadcast(x).all()


def test_a_sleeping_voter_goes_on_when_a_dense_rank_starts():
    job.run(2, late_receiver)


def dense_root(comm, has_returned):
    if comm.rank:
        assert has_returned.wait(20)
    comm.broadcast(transposed(8) if comm.rank else np.ones((8, 64)))
    has_returned.set()


def test_a_dense_rank_does_not_wait_for_votes():
    job.run(2, dense_root, job.event())


def killed_peer(comm):
    if comm.rank == 1:
        job.until_waiting(comm, 0)
        job.until_waiting(comm, 2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(plait.PeerLostError) as caught:
        comm.all_reduce(transposed())
    assert list(caught.value.ranks) == [1]


def test_a_vote_ends_with_a_killed_peer():
    job.run(3, killed_peer, may_die=[1])


def stalled_peer(comm, is_over):
    if comm.rank == 0:
        plait._native.set_timeout(comm, 0.3)
        with pytest.raises(plait.StallError) as caught:
            comm.all_reduce(transposed())
        assert list(caught.value.ranks) == [1]
    is_over.wait()
    comm.abort()


def test_a_vote_ends_with_a_stalled_peer():
    job.run(2, stalled_peer, job.muster(2))


def other_call(comm):
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(transposed(64 + comm.rank))


def test_voters_notice_a_mismatch():
    job.run(2, other_call)
