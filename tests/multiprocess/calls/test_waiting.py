"""`wait_all` and `wait_any`."""

import time

import numpy as np
import pytest

import plait
from tests.support import job


def all_results(comm):
    peer, x = 1 - comm.rank, np.ones(3)
    works = [
        comm.recv(np.empty(100_000), async_op=True),
        None,
        comm.all_reduce(x, async_op=True),
        comm.send(np.ones(100_000), peer, async_op=True),
    ]
    source, nothing, total, sent = plait.wait_all(iter(works))
    assert (source, nothing, sent) == (peer, None, None) and total is x and (x == 2).all()
    never = comm.recv(x, tag=5, async_op=True)
    for wait in (plait.wait_all, plait.wait_any):
        with pytest.raises(plait.StallError, match="after"):
            wait([None, never], timeout=0.02)
    with pytest.raises(ValueError, match="at least one call"):
        plait.wait_any([None])
    comm.barrier()  # A peer that left would end the receive.


def test_wait_all_returns_the_results_in_order():
    job.run(2, all_results)


def in_the_order_of_ending(comm, groups):
    comms = [comm.split(0) for _ in range(groups)]
    order = [3, 0, 4, 1, 2]
    if comm.rank:
        for tag in order:
            time.sleep(0.01)
            comms[tag % groups].send(np.ones(50_000), 0, tag)
            comm.barrier()
        return
    works = [comms[tag % groups].recv(np.empty(50_000), 1, tag, async_op=True) for tag in range(5)]
    for expected in order:
        assert plait.wait_any(works) == expected and works[expected].wait() == 1
        works[expected] = None
        comm.barrier()


@pytest.mark.parametrize("groups", [1, 3])
def test_wait_any_returns_the_call_that_has_ended(groups, transport):
    job.run(2, in_the_order_of_ending, groups, env=transport)


def draining(comm):
    works = [comm.recv(np.empty(1), 0, tag, async_op=True) for tag in range(300)]
    for tag in np.random.default_rng(0).permutation(300):
        comm.send(np.ones(1), 0, tag)
        assert plait.wait_any(works) == tag
        works[tag] = None


def test_wait_any_finds_a_call_anywhere_in_a_long_list():
    job.run(1, draining)


def nothing_comes(comm):
    if comm.rank:
        return time.sleep(1.5)
    works = [comm.recv(np.empty(1), 1, tag, async_op=True) for tag in range(2)]
    with pytest.raises(plait.StallError, match=r"receive with tag 0 waited 0\.3 s for rank 1"):
        works[plait.wait_any(works)].wait()


def test_the_communicators_timeout_ends_wait_any():
    job.run(2, nothing_comes, env={"PLAIT_TIMEOUT": "0.3"})
