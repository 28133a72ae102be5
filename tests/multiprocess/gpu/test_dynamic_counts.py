"""The all-to-alls whose counts are on the device, against the engine's results."""

import warnings
from contextlib import nullcontext
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import plait
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor

pytestmark = pytest.mark.slow

FEW = {"PLAIT_CHANNELS": "2"} if not ranks.ON_GPU else {}


def round_trip(comm, convert, x, counts, indices, capacity, **options):
    padded = convert(np.full((comm.size, capacity, *x.shape[1:]), 7, x.dtype))
    heard, back = convert(np.full(comm.size, -1, np.int32)), convert(np.full_like(x, 5))
    x, counts = convert(x), convert(counts)
    options["indices"] = None if indices is None else convert(indices)
    assert comm.all_to_all_dynamic(x, counts, out=padded, recv_counts=heard, **options) is padded
    work = comm.all_to_all_combine(
        padded, heard, out=back, recv_counts=counts, async_op=True, **options
    )
    assert work.wait() is back
    return padded, heard, back


def routes(comm):
    if comm.local_size < comm.size:
        warnings.filterwarnings("ignore", ".*through the host")
    rng = np.random.default_rng(comm.rank)
    for dtype, width, capacity, indexed, precision in [
        (np.float32, 5, 4, False, None),
        (ml_dtypes.bfloat16, 33, 6, True, None),
        (np.int8, 3, 5, True, None),
        (np.float32, 24_000, 4, True, None),  # Several turns.
        (np.float32, 64, 5, False, "fp8"),
    ]:
        counts = rng.integers(0, capacity, comm.size, endpoint=True)
        counts[(comm.rank + 1) % comm.size] = capacity * (comm.rank > 0)
        rows = 7 if indexed else counts.sum() + 2
        x = (rng.standard_normal((rows, width)) * 30).astype(dtype)
        indices = rng.integers(0, rows - 1, counts.sum() + 3, np.int32) if indexed else None
        arguments = x, counts, indices, capacity
        expected = round_trip(comm, np.copy, *arguments, precision=precision)
        found = round_trip(comm, tensor, *arguments, precision=precision)
        for ours, theirs in zip(found, expected, strict=True):
            assert array(ours).tobytes() == theirs.tobytes(), (dtype, width)


@pytest.mark.parametrize("size", [1, 3])
def test_dispatch_and_combine(size):
    ranks.run(size, routes, env=FEW)


def test_through_the_host():
    ranks.run(2, routes, env=lambda rank: {"PLAIT_HOST_ID": str(rank)})


def mistakes(comm):
    x = tensor(np.arange(8, dtype=np.float32).reshape(4, 2) + 10 * comm.rank)
    for counts, indices, words in [
        ([1, -1], None, "a negative count"),
        ([4, 0], None, "over the capacity"),
        ([3, 3], None, "too many rows"),
        ([1, 1], [0, 4], "a bad index"),
    ]:
        if comm.rank == 0:
            counts, indices = [1, 2], None
        out, heard = tensor(np.zeros((2, 3, 2), np.float32)), tensor(np.full(2, -1))
        comm.all_to_all_dynamic(x, tensor(counts), out=out, recv_counts=heard, indices=indices)
        with pytest.raises(plait.RoutingError, match=f"rank 1 had .*{words}") as raised:
            comm.synchronize()
        assert raised.value.ranks == [1]
        assert array(heard).tolist() == [1 - comm.rank, 0]
        assert not array(out)[1 - comm.rank :].any()
    assert array(comm.all_reduce(tensor([1]))) == 2

    # A rank that does not ask is told by its next routed call, which is made all the same.
    route = partial(comm.all_to_all_dynamic, x, out=out, recv_counts=heard)
    route(np.array([1, 1 - 2 * comm.rank])[::-1])
    comm.barrier()
    if comm.rank == 0:
        with pytest.raises(plait.RoutingError):
            comm.synchronize()
    with pytest.raises(plait.RoutingError) if comm.rank else nullcontext():
        route([2, 2])
    comm.synchronize()
    assert array(heard).tolist() == [2, 2]

    with pytest.raises(TypeError, match="recv_counts is written by the GPU"):
        comm.all_to_all_dynamic(x, [1, 1], out=out, recv_counts=np.zeros(2, int))
    with pytest.raises(plait.MismatchError, match="counts that fit"):
        comm.all_to_all_combine(out, [1, 1], out=x, recv_counts=[1, 2 - comm.rank])
        comm.synchronize()
        comm.barrier()
    assert comm.rank or np.isnan(array(x)[1:3]).all()


def test_mistakes_reach_every_rank():
    ranks.run(2, mistakes, env=FEW)
