"""Where the arrays of `comm.empty` lie, and when their pages come and go."""

import ctypes
import mmap
import os
import random
import resource
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_concurrency import holdings, until_holdings_are
from tests.multiprocess.calls.test_layouts import shared_bytes
from tests.multiprocess.restrictions import limit_address_space, limit_file_size, use_one_arena
from tests.support import job
from tests.support.shell import wait_until

MIB = 1 << 20
ALWAYS_KEPT, MAX_KEPT = 32 * MIB, 256 * MIB


def filled(comm, nbytes, value=1):
    x = comm.empty(nbytes, np.uint8)
    x.fill(value)
    return x


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def reused(comm):
    def step(nbytes):
        assert comm.all_reduce(filled(comm, nbytes)).min() == 2

    sizes = [4 * MIB, 3_000_017, 70_001, MIB]
    for nbytes in 2 * sizes:
        step(nbytes)
    before = page_faults()
    for nbytes in 5 * sizes:
        step(nbytes)
    assert page_faults() - before < 200  # New pages would take 10,000.


def test_a_new_array_takes_the_pages_of_a_freed_one():
    job.run(2, reused)


def given_back(comm):
    before, kept = holdings(), filled(comm, 5000, 7)
    arrays = [comm.empty(40 * MIB, np.uint8) for _ in range(8)]
    for x in arrays:
        plait._native.fault_in(x.ctypes.data, x.nbytes)
    assert shared_bytes() >= 320 * MIB
    del x, arrays
    assert shared_bytes() < MAX_KEPT + MIB
    wait_until(lambda: shared_bytes() < ALWAYS_KEPT + MIB)  # No call of Plait's is needed for that.
    wait_until(lambda: holdings()[1] == before[1])
    assert (kept == 7).all()


def test_a_program_that_frees_a_lot_gets_its_memory_back():
    job.run(1, given_back)


def closed(rank):
    before = holdings()
    with plait.init() as world:
        group = world.split(0)
        late, small = filled(group, 4 * MIB), filled(group, 10)
        filled(group, 40 * MIB)
        group.close()
        assert 4 * MIB <= shared_bytes() < 5 * MIB
        del late
        assert shared_bytes() < MIB and (small == 1).all()
        del small
        filled(world, 4 * MIB)
        assert shared_bytes() >= 4 * MIB
    until_holdings_are(before)


def test_a_closed_communicator_keeps_no_pages():
    job.run(1, closed, init=False)


def many(comm, nbytes):
    arrays = [comm.empty(nbytes, np.uint8) for _ in range(70_000)]  # Linux allows 65,530 mappings.
    assert holdings()[2] < 200 and shared_bytes() < MIB
    starts = np.sort([x.ctypes.data for x in arrays])
    assert nbytes <= np.diff(starts).min() <= nbytes + mmap.PAGESIZE and not (starts % 64).any()
    assert np.median(np.diff(starts)) <= max(2 * nbytes, mmap.PAGESIZE * (nbytes >= 1024))
    random.Random(0).shuffle(arrays)
    arrays.clear()
    comm.close()
    assert holdings()[2] == 0


@pytest.mark.parametrize("nbytes", [100, 3_000_017])
def test_arrays_share_mappings_and_take_no_memory_until_they_are_used(nbytes):
    job.run(1, many, nbytes)


def churn(comm):
    """Each rank has arrays of its own between those that it lends, and so another layout."""
    common, own, live = random.Random(0), random.Random(comm.rank + 1), []
    for turn in range(400):
        value = turn % 100
        x = filled(comm, int(2 ** common.uniform(0, 20)), value)
        live += [(comm.all_reduce(x), 2 * value)]
        live += [(filled(comm, int(2 ** own.uniform(0, 18)), value), value)]
        while len(live) > own.randrange(20, 60):
            x, value = live.pop(own.randrange(len(live)))
            assert x.min() == x.max() == value


def test_arrays_that_come_and_go_in_any_order_never_overlap():
    job.run(2, churn)


def staggered(comm):
    return {comm.empty(n, np.uint8).ctypes.data % 4096 for n in (1024, 5000, MIB + 1, 8 * MIB)}


def test_the_ranks_arrays_start_in_different_cache_sets():
    assert job.run(3, staggered) == [{0}, {2048}, {1024}]


def huge_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("ShmemPmdMapped"))


def can_collapse():
    """Whether this system gives shared memory a huge page on request."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        return False
    with open(os.memfd_create("probe"), "r+b") as file:
        file.truncate(4 * MIB)
        room = np.frombuffer(mmap.mmap(-1, 4 * MIB), np.uint8)
        start, libc = -(-room.ctypes.data // (2 * MIB)) * 2 * MIB, ctypes.CDLL(None)
        place, fixed, collapse = [ctypes.c_size_t(start), ctypes.c_size_t(2 * MIB)], 0x10, 25
        libc.mmap(*place, 3, mmap.MAP_SHARED | fixed, file.fileno(), ctypes.c_long(0))
        ctypes.memset(start, 1, 1)
        return libc.madvise(*place, collapse) == 0


def successors(comm):
    has_huge_pages = can_collapse()
    nbytes = 16 * MIB

    def arrays_in_memory():
        """For each rank. Every rank has all ranks' files."""
        comm.barrier()
        return round(comm.all_reduce(shared_bytes(), "min") / nbytes / comm.size, 1)

    def replace(x):
        """Closing a group frees the pages that are kept."""
        x.clear()
        comm.split(0).close()
        return comm.empty(nbytes, np.uint8)

    # An array that was never filled is no sign that the next will be.
    x = replace([comm.empty(nbytes, np.uint8)])
    assert arrays_in_memory() == 0
    for _ in range(5):  # A successor must come soon, which a busy machine may prevent.
        x.fill(1)
        arrays = [comm.all_reduce(x)]
        del x
        x = replace(arrays)
        if arrays_in_memory() == 1:
            break
    sparse = [comm.empty(size, np.uint8) for size in (nbytes, 1 << 30)]
    assert arrays_in_memory() == 1 and len(sparse) == 2
    x.fill(1)
    assert comm.all_reduce(x).min() == 2
    # Linux may turn down any one huge page, so this cannot ask for all.
    assert comm.all_reduce(huge_bytes()) > 0 or not has_huge_pages


def test_only_the_successor_of_a_used_array_gets_its_pages_in_advance():
    job.run(2, successors)


def little_address_space(rank):
    use_one_arena()
    comm = plait.init()
    limit_address_space(spare=300 * MIB)
    for nbytes in (200 * MIB, 250 * MIB):
        comm.empty(nbytes, np.uint8)
        np.empty(250 * MIB, np.uint8)
    arrays = [comm.empty(MIB, np.uint8) for _ in range(270)]
    arrays.clear()
    np.empty(220 * MIB, np.uint8)
    comm.empty(280 * MIB, np.uint8)


def test_freed_arrays_leave_a_limited_address_space_to_the_program():
    job.run(1, little_address_space, init=False)


def little_file_size(rank):
    limit_file_size(40 * MIB)
    comm = plait.init()
    for nbytes in (12 * MIB, 19 * MIB):
        x = filled(comm, nbytes)
        assert shared_bytes() >= nbytes
        del x


def test_kept_pages_make_way_for_an_array_that_needs_the_whole_heap():
    job.run(1, little_file_size, init=False)
