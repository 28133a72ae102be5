"""Shared arrays that a forked child still has when its parent frees them."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_concurrency import holdings, until_holdings_are
from tests.multiprocess.calls.test_layouts import shared_bytes
from tests.multiprocess.restrictions import limit_file_size
from tests.multiprocess.transports.test_pools import heap_offset
from tests.support import job
from tests.support.shell import wait_until

BYTES = 4 << 20


def filled(comm, value, nbytes=BYTES):
    x = comm.empty(nbytes, np.uint8)
    x.fill(value)
    return x


@contextmanager
def child_with(arrays, orphaned=False):
    """A child takes the list's one array, which is all ones, and this process frees it.

    After the block, the child looks at the array and overwrites it. If it is `orphaned`, it is the
    grandchild of a child that has exited, and has closed the descriptors that it does not need.
    """
    (orders, order), (answers, answer) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            if not (orphaned and os.fork()):
                os.close(order)
                if orphaned:
                    os.dup2(orders, 0), os.dup2(answer, 1), os.closerange(3, 4096)
                    orders, answer = 0, 1
                os.read(orders, 1)
                intact = (arrays[0] == 1).all()
                arrays[0].fill(9)
                os.write(answer, b"intact" if intact else b"changed")
        finally:
            os._exit(0)
    os.close(orders), os.close(answer)
    if orphaned:
        os.waitpid(child, 0)
    arrays.clear()
    with open(order, "wb", 0) as orders, open(answers, "rb") as answers:
        yield
        orders.write(b".")
        assert answers.read() == b"intact"
    if not orphaned:
        os.waitpid(child, 0)


def replaced(comm, orphaned):
    for nbytes in (BYTES, 5000, 10):
        with child_with([filled(comm, 1, nbytes)], orphaned):
            y = comm.all_reduce(filled(comm, 2, nbytes))
        assert (y == 4).all()


@pytest.mark.parametrize("orphaned", [False, True], ids=["child", "grandchild"])
def test_a_child_keeps_its_array_and_touches_no_other(orphaned):
    job.run(2, replaced, orphaned)


def shared_mappings(pid):
    """The ranges of the segment that the process has mapped."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:plait " in line:
            span, _, offset, *_ = line.split()
            start, end = (int(each, 16) for each in span.split("-"))
            yield range(int(offset, 16), int(offset, 16) + end - start)


@contextmanager
def sleeping_child():
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    try:
        yield child
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def later_arrays(comm):
    sizes = (10, 5000, BYTES)
    for nbytes in sizes:
        filled(comm, 1, nbytes)
    with sleeping_child() as child:
        assert not list(shared_mappings(child))  # Kept pages are not inherited.
    early = [filled(comm, 1, nbytes) for nbytes in 3 * sizes]
    del early[:3]
    with sleeping_child() as child:
        del early[:3]
        places = [heap_offset(x) for x in [filled(comm, 2, nbytes) for nbytes in 3 * sizes]]
        inherited = list(shared_mappings(child))
        assert all(any(heap_offset(x) in each for each in inherited) for x in early)
        assert not any(place in each for place in places for each in inherited)


def test_a_child_has_no_mapping_of_a_later_array():
    job.run(1, later_arrays)


def outside_the_segment(rank):
    limit_file_size(BYTES)
    comm = plait.init()
    with child_with([filled(comm, 1)]):
        y = filled(comm, 2)
    assert (y == 2).all() and shared_bytes() < BYTES


def test_so_it_does_with_an_array_that_did_not_fit_the_segment():
    job.run(1, outside_the_segment, init=False)


def closed(rank):
    before = holdings()
    with plait.init() as comm:
        first, second = [filled(comm, 1)], [filled(comm, 1)]
        with child_with(first):
            comm.close()
    with child_with(second):
        pass
    until_holdings_are(before)


def test_a_child_keeps_its_array_when_the_communicator_closes():
    job.run(2, closed, init=False)


def epochs(comm):
    comm.barrier()
    kept, before = filled(comm, 5), holdings()
    for _ in range(5):
        with child_with([filled(comm, 1)]):
            assert 2 * BYTES <= shared_bytes() < 2.5 * BYTES
            for _ in range(3):
                filled(comm, 2)  # No child has this one, so the next takes its pages.
            assert shared_bytes() < 3.5 * BYTES
        # No call of Plait's is needed for that. One array's pages are kept for reuse.
        wait_until(lambda: shared_bytes() < 2.5 * BYTES)
    assert (kept == 5).all()
    del kept
    until_holdings_are(before)


def test_memory_comes_back_once_the_children_are_gone():
    job.run(1, epochs)


def killed_or_replaced(comm):
    x = filled(comm, 1)
    # With a function to call first, Popen makes a real fork.
    with (
        sleeping_child() as child,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=os.getpid),
    ):
        del x
        assert shared_bytes() >= BYTES
        os.kill(child, signal.SIGKILL)
        wait_until(lambda: shared_bytes() < BYTES / 2)


def test_a_child_that_is_killed_or_runs_another_program_holds_nothing():
    job.run(1, killed_or_replaced)
