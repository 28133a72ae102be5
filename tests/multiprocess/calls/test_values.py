"""Values that other libraries get wrong."""

import ml_dtypes
import numpy as np
import pytest

import plait
from tests.support import job

ALL_REDUCES = plait.algorithms.names("all_reduce")


def bools_and_nans(comm):
    for algorithm in ALL_REDUCES:
        flags = comm.all_reduce(np.array([True, comm.rank == 1, False]), algorithm=algorithm)
        assert flags.view(np.uint8).tolist() == [1, 1, 0]
        for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16):
            for op, other in (("max", 3), ("min", 1)):
                x = np.full(100, comm.rank + 1, dtype)
                x[comm.rank] = np.nan
                comm.all_reduce(x, op, algorithm=algorithm)
                assert np.isnan(x[:3].astype(float)).all() and (x[3:] == other).all()


def test_bools_add_as_or_and_a_nan_always_wins():
    job.run(3, bools_and_nans)


def cancelling(comm):
    noise = np.random.default_rng(comm.rank).standard_normal(30_000).astype(np.float32)
    noise[::2] = [1e8, 1, -1e8][comm.rank % 3]
    return [comm.all_reduce(noise.copy(), algorithm=name).tobytes() for name in ALL_REDUCES]


@pytest.mark.parametrize("size", [3, 6])
def test_every_rank_and_every_transport_gets_the_same_bits(size):
    first, *others = job.run(size, cancelling)
    others += job.run(size, cancelling, env=job.TCP)
    assert all(other == first for other in others)
    assert len(set(first)) > 1, "the inputs must be such that the order shows"


def narrow_sums(comm):
    for count in (1, 300_000):
        x = np.full(count, [256, 1, 1, 1, 1][comm.rank], ml_dtypes.bfloat16)
        assert (comm.all_reduce(x) == 260).all()  # Added in turn, each 1 would be lost.
        assert (comm.all_reduce(np.full(count, 60000, np.float16), "avg") == 60000).all()
        assert (comm.all_reduce(np.full(count, 127 - comm.rank, np.int8), "avg") == 125).all()
    with pytest.raises(ValueError, match="average of integers"):
        comm.all_reduce(np.ones(3, np.int8), "avg", algorithm="ring")


@job.every_layout
def test_narrow_types_round_once(transport):
    job.run(5, narrow_sums, env=transport)


def unusual_numbers(comm):
    for dtype in ("i2", "u2", "u4", "u8", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
        for count in (3, 100_000):
            x = np.full(count, comm.rank + 1, dtype)
            assert (comm.broadcast(x.copy(), 1) == 2).all() and (comm.all_reduce(x) == 3).all()


def test_unusual_numeric_types_move_and_reduce():
    job.run(2, unusual_numbers)


def types_that_only_move(comm):
    record = np.dtype([("id", "i2"), ("name", "S5")])
    for dtype in (record, "datetime64[ns]", ">f4", "U3", ml_dtypes.float8_e8m0fnu):
        dtype = np.dtype(dtype)
        raw = np.random.default_rng(0).integers(0, 100, 200_001 * dtype.itemsize, np.uint8)
        x = np.zeros(2 * 200_001, dtype)[::2]
        x[...] = raw.view(dtype) if comm.rank == 1 else x
        assert comm.broadcast(x, 1).tobytes() == raw.tobytes()
        assert comm.all_gather(x[:3]).dtype == dtype
        with pytest.raises(TypeError, match="not defined for arrays of type"):
            comm.all_reduce(x)


def test_any_type_moves():
    job.run(2, types_that_only_move)


def python_numbers(comm):
    rank = comm.rank
    results = [
        (comm.all_reduce(rank), 3),
        (comm.all_reduce(rank + 1, "prod"), 6),
        (comm.all_reduce(2**62), 3 * 2**62),
        (comm.all_reduce(-(2**100), "min"), -(2**100)),
        (comm.all_reduce(0.5 if rank else 0), 1.0),
        (comm.all_reduce(rank // 2, "avg"), 1 / 3),
        (comm.all_reduce(1j), 3j),
        (comm.all_reduce(rank == 1, "max"), True),
        (comm.all_reduce(1 << rank, "bor"), 7),
        (comm.all_reduce(np.float32(rank)), np.float32(3)),
        (comm.all_reduce(np.float64(rank), async_op=True).wait(), np.float64(3)),
        (comm.all_reduce(1.5, async_op=True).wait(), 4.5),
        (comm.all_reduce(2**62, algorithm="ring"), 3 * 2**62),
        (comm.all_reduce(np.float32(1.5) if rank else 0), np.float32(3)),
        (comm.all_reduce(np.int8(rank // 2 + 100), "avg"), np.float64(301 / 3)),
        (comm.all_reduce(np.bool_(rank)), np.True_),
        (comm.all_reduce(np.longdouble(rank)), np.longdouble(3)),
        (comm.broadcast(ml_dtypes.bfloat16(rank), 2), ml_dtypes.bfloat16(2)),
        (comm.reduce(rank, root=2), 3 if rank == 2 else None),
        (comm.broadcast(2.5 if rank == 1 else 0, root=1), 2.5),
    ]
    for result, expected in results:
        assert (type(result), result) == (type(expected), expected)
    assert np.isnan(comm.all_reduce(float("nan") if rank == 1 else 1.0, "max"))
    assert comm.all_gather(rank / 2 if rank else 0).tolist() == [0, 0.5, 1]
    with pytest.raises(OverflowError):
        comm.all_reduce(np.int64(2**62))
    with pytest.raises(TypeError, match="'band' is not defined for a float"):
        comm.all_reduce(1.0, "band")
    with pytest.raises(ValueError, match="fewer than 184 bits"):
        comm.all_reduce(2**200)


def test_a_scalar_gives_a_scalar():
    job.run(3, python_numbers)


def python_objects(comm):
    mine = {"rank": comm.rank, "text": "é" * (300_000 * comm.rank)}
    everyones = [{"rank": rank, "text": "é" * (300_000 * rank)} for rank in range(comm.size)]
    assert comm.all_gather_object(mine) == everyones
    assert comm.gather_object(mine, root=1) == (everyones if comm.rank == 1 else None)
    assert comm.broadcast_object(mine, root=2) == everyones[2]
    assert comm.broadcast_object(None) is None
    assert comm.all_gather_object(mine, async_op=True, algorithm="ring").wait() == everyones
    assert comm.broadcast_object(mine, 1, async_op=True).wait() == everyones[1]
    with pytest.raises(TypeError, match="cannot pickle"):
        comm.all_gather_object(lambda: None)
    assert comm.all_gather_object(None) == [None] * 3


@job.every_layout
def test_objects(transport):
    job.run(3, python_objects, env=transport)
