"""Shared memory under `ulimit -f` and `ulimit -v`."""

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_layouts import shared_bytes
from tests.multiprocess.restrictions import limit_address_space, limit_file_size, use_one_arena
from tests.support import job

MIB = 1 << 20


def check_calls(comm, x):
    x.fill(1)
    assert comm.all_reduce(x).min() == x.max() == comm.size
    out = np.empty(min(x.size, MIB), x.dtype)
    comm.sendrecv(x[-out.size :], (comm.rank + 1) % comm.size, out, async_op=True).wait()
    assert (out == comm.size).all()


def with_small_files(rank):
    limit_file_size(100 * MIB)
    comm = plait.init()
    small = comm.empty(16 * MIB, np.uint8)
    small.fill(1)
    assert shared_bytes() >= 16 * MIB
    check_calls(comm, small)
    large = comm.empty(101 * MIB, np.uint8)
    check_calls(comm, large[-4 * MIB :])
    # Arrays that fill the segment take nothing that staging needs.
    many = [comm.empty(MIB, np.uint8) for _ in range(100)]
    for algorithm in ("ring", "one_shot", "two_shot", "double_tree"):
        for x in (many[0], many[-1], np.empty(MIB, np.uint8)):
            x.fill(1)
            assert (comm.all_reduce(x, algorithm=algorithm) == comm.size).all()
    check_calls(comm.split(0), np.empty(MIB, np.uint8))


@pytest.mark.parametrize("size", [2, 4])
def test_a_job_runs_with_files_of_100_mib(size):
    job.run(size, with_small_files, init=False)


def limited_later(comm):
    if comm.rank:
        limit_file_size(0)
    check_calls(comm, comm.empty(MIB, np.uint8))
    check_calls(comm, comm.empty(200 * MIB, np.uint8)[-MIB:])


def test_a_limit_on_files_that_comes_after_start_up_does_no_harm():
    job.run(2, limited_later)


def with_tiny_files(rank):
    if rank == 1:
        limit_file_size(MIB // 4)
    with pytest.raises(plait.PlaitError, match=r"(?s)rank 1 needs .* 256 KiB: raise `ulimit -f`"):
        plait.init()


def test_a_limit_that_leaves_no_room_for_staging_is_named_on_all_ranks():
    job.run(2, with_tiny_files, init=False)


def with_many_channels(rank):
    if rank == 1:
        limit_file_size(6 * MIB)
    comm = plait.init()
    with pytest.raises(plait.PlaitError, match=r"rank 1's files .* raise `ulimit -f`"):
        comm.all_reduce(np.ones(MIB), algorithm="ring")


def test_a_call_that_needs_more_staging_than_the_limit_allows_names_it():
    job.run(2, with_many_channels, init=False, env={"PLAIT_CHANNELS": "16"})


def with_little_address_space(rank, nbytes):
    use_one_arena()
    comm = plait.init()
    limit_address_space(spare=300 * MIB)
    x = comm.empty(nbytes, np.uint8)
    check_calls(comm, x)
    np.empty((280 * MIB - nbytes) // 3, np.uint8)  # The peers' arrays have not taken what was left.
    with pytest.raises(MemoryError):
        comm.empty(300 * MIB, np.uint8)
    check_calls(comm, x[:MIB])


@pytest.mark.parametrize(("size", "nbytes"), [(4, MIB), (2, 120 * MIB)])
def test_a_shared_array_serves_with_300_mib_of_address_space_to_spare(size, nbytes):
    job.run(size, with_little_address_space, nbytes, init=False)


def with_no_address_space(comm):
    if comm.rank == 1:
        limit_address_space(spare=16 * MIB)
    with pytest.raises(plait.PlaitError, match=r"rank 1 failed .* raise `ulimit -v`"):
        comm.all_reduce(np.ones(1000), algorithm="ring")


def test_a_call_whose_staging_buffers_cannot_be_mapped_names_the_limit():
    job.run(2, with_no_address_space, env={"PLAIT_CHANNELS": "16"})
