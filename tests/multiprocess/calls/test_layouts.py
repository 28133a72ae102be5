"""Arrays that are strided, overlapping, read-only or shared."""

import ctypes
import gc
import math
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import job


def strided(comm):
    for rows in (5, 200_000):
        table = np.arange(3 * rows, dtype=np.float64).reshape(rows, 3) * (comm.rank + 1)
        expected = table.copy()
        comm.all_reduce(table[:, 0])
        comm.broadcast(table[:, 2], root=1)
        expected[:, 0], expected[:, 2] = np.arange(rows) * 9, np.arange(rows) * 6 + 4
        assert np.array_equal(table, expected)

        logical = np.arange(3 * rows).reshape(rows, 3)
        x = logical.T.copy().T if comm.rank else logical.copy()
        assert np.array_equal(comm.all_reduce(x), 2 * logical)

        expanded = np.broadcast_to(np.arange(3), (rows, 3))
        assert np.array_equal(comm.all_reduce(expanded, out=x), 2 * expanded)


@job.every_layout
def test_columns_and_transposes_reduce_by_logical_position(transport):
    job.run(2, strided, env=transport)


def guarded_memory(nbytes):
    """Bytes between two pages that kill the rank if it touches them."""
    memory = np.frombuffer(mmap.mmap(-1, nbytes + 2 * mmap.PAGESIZE), np.uint8)
    for page in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
        address = ctypes.c_void_p(page.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[mmap.PAGESIZE : -mmap.PAGESIZE]


def random_shape(rng, limit):
    counts = [2, 3, 4, 5, 6, 8, 9, 16, 17, 33, 64, 67, 130, 256, 512, 1031, 4096, 30_011]
    while True:
        shape = rng.choice(counts, rng.choice([1, 2, 2, 2, 3, 3, 4, 5])).tolist()
        if math.prod(shape) <= limit:
            return shape


def random_view(rng, memory, shape, dtype):
    """A view that touches one end of `memory`, and the bytes from its first to its last."""
    while True:
        strides, reach = [0] * len(shape), dtype.itemsize
        for axis in rng.permutation(len(shape)):
            strides[axis] = reach * int(rng.choice([1] * 12 + [-1, -1, 2, 3, 4, 5, -2]))
            gap = int(rng.choice([0] * 8 + [1, dtype.itemsize, 3 * dtype.itemsize]))
            reach = abs(strides[axis]) * shape[axis] + gap
        extents = [stride * (count - 1) for stride, count in zip(strides, shape, strict=True)]
        nbytes = sum(map(abs, extents)) + dtype.itemsize
        if nbytes <= len(memory):
            span = memory[:nbytes] if rng.integers(2) else memory[-nbytes:]
            start = -sum(extent for extent in extents if extent < 0)
            return np.ndarray(shape, dtype, span, start, strides), span


def random_layouts(comm, dtype):
    dtype = np.dtype(dtype)
    alike, own = (
        np.random.default_rng(dtype.itemsize),
        np.random.default_rng([dtype.itemsize, comm.rank + 1]),
    )
    memory = guarded_memory(2 << 20)
    noise = alike.integers(1, 127, len(memory), np.uint8)  # As floats, these are finite.
    for turn in range(200):
        shape = random_shape(alike, (600_000 if turn % 4 == 0 else 40_000) // dtype.itemsize)
        x, span = random_view(own, memory, shape, dtype)
        layout = f"{shape} with strides {x.strides}"
        values = noise[16 * turn :][: x.nbytes].view(dtype).reshape(shape)
        span[:] = noise[-len(span) :]
        x[...] = values
        expected = span.copy()

        peer = 1 - comm.rank
        packed = np.empty_like(values)
        comm.sendrecv(x, peer, packed, peer)
        assert np.array_equal(packed, values), layout

        # Its chunks and slices start and end anywhere in the array.
        if comm.rank == turn % 2:
            x[...] = 0
        comm.all_reduce(x, algorithm="two_shot")
        assert np.array_equal(span, expected), layout


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16"])
def test_any_layout_is_packed_and_unpacked_within_its_own_bytes(dtype):
    job.run(2, random_layouts, dtype)


def overlapping(comm):
    size, rank = comm.size, comm.rank
    for count in (4, 150_000):
        whole = np.arange(size * count)
        mine = slice(rank * count, (rank + 1) * count)

        x = np.full(size * count, -1)
        x[mine] = whole[mine]
        assert np.array_equal(comm.all_gather(x[mine], out=x), whole)
        assert np.array_equal(comm.reduce_scatter(x, out=x[mine]), size * whole[mine])

        x = whole.copy()
        assert np.array_equal(comm.reduce_scatter(x, out=x[1 : count + 1]), size * whole[mine])
        x = whole.copy()
        assert np.array_equal(comm.all_reduce(x[:-1], out=x[1:]), size * whole[:-1])
        x = whole.copy()
        assert np.array_equal(comm.all_reduce(x, out=x[::-1]), size * whole)
        x = whole.copy()
        assert np.array_equal(comm.all_to_all(x, out=x), np.tile(whole[mine], size))
        x = whole + rank
        comm.sendrecv(x, (rank + 1) % size, x, (rank - 1) % size)
        assert np.array_equal(x, whole + (rank - 1) % size)


@job.every_layout
def test_input_and_output_may_overlap_in_any_way(transport):
    job.run(3, overlapping, env=transport)


def read_only_memory(comm, path):
    # Any write to this mapping would kill the rank.
    frozen = np.memmap(path, np.int64, "r")
    for source in (frozen, frozen[::2]):
        for algorithm in ("direct", "binomial"):
            x = source if comm.rank == 0 else np.zeros(source.shape, np.int64)
            assert np.array_equal(comm.broadcast(x, algorithm=algorithm), source)
        for algorithm in ("direct", "two_shot", "binomial"):
            x = np.array(source) if comm.rank == 1 else source
            total = comm.reduce(x, 1, algorithm=algorithm)
            assert np.array_equal(total, 3 * source) if comm.rank == 1 else total is None
    with pytest.raises(TypeError, match=r"read-only.*out="):
        comm.all_reduce(frozen)


def test_sources_are_never_written(tmp_path):
    np.arange(100_000).tofile(tmp_path / "frozen")
    job.run(3, read_only_memory, tmp_path / "frozen")


def flat_or_stacked(comm):
    x = np.full((2, 3), comm.rank)
    joined = np.repeat([0, 1], 6)
    for shape in ((4, 3), (2, 2, 3), (12,)):
        assert np.array_equal(comm.all_gather(x, out=np.empty(shape, int)).ravel(), joined)
    assert comm.broadcast(x if comm.rank else None, 1, out=np.empty_like(x)).all()
    assert comm.all_gather(np.array(comm.rank)).tolist() == [0, 1]
    assert comm.reduce_scatter(np.ones((2, 2, 3)), out=np.empty((2, 3))).sum() == 12


def test_out_may_be_flat_or_stacked():
    job.run(2, flat_or_stacked)


def shared_bytes():
    links = (path for path in Path("/proc/self/fd").iterdir() if path.exists())
    return sum(path.stat().st_blocks * 512 for path in links if "memfd:plait" in os.readlink(path))


def shared_arrays(comm):
    x = comm.empty((1000, 300), "bfloat16")
    assert (x.shape, x.dtype.name, x.flags.c_contiguous) == ((1000, 300), "bfloat16", True)
    for turn in range(20):  # Later arrays reuse the room of earlier ones.
        y = comm.empty(1_000_000 + 100_000 * (turn % 3 + comm.rank), np.float32)[:1_000_000]
        y.fill(turn + comm.rank)
        assert (comm.all_reduce(y) == 2 * turn + 1).all()
    del y
    gc.collect()
    comm.barrier()
    assert shared_bytes() < 32 << 20  # Of 90 MB, some are kept for reuse.
    with pytest.raises(MemoryError, match="no room"):
        comm.empty((1 << 40, 1 << 40), np.float64)
    with pytest.raises(TypeError, match="pointers"):
        comm.empty(3, object)
    assert comm.empty((0, 3), float).shape == (0, 3)
    x.fill(7)
    comm.close()
    assert (x == 7).all()


def test_shared_arrays_are_freed_and_outlive_their_communicator():
    job.run(2, shared_arrays)


def shared_in_place(comm):
    x = comm.empty(1 << 20, np.float32)
    x.fill(1)
    comm.barrier()
    before = shared_bytes()
    comm.barrier()
    assert (comm.all_reduce(x) == 2).all()
    return shared_bytes() - before


def test_shared_arrays_pass_through_no_staging_buffer():
    assert max(job.run(2, shared_in_place)) <= 32 << 10
