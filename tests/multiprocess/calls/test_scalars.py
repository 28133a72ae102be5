"""Collectives on single numbers, of every type and of types that differ between ranks."""

import enum
import math

import ml_dtypes
import numpy as np
import pytest

from plait import _native
from tests.support import job

NUMPY = [np.dtype(code).type for code in "?bhilqBHILQefdFD"]


class Level(enum.IntEnum):
    HIGH = 2


def same(result, expected):
    return type(result) is type(expected) and repr(result) == repr(expected)


def keeping_types(comm):
    longest = 2**183 - 1
    python = [True, -(2**63), 2**63, longest, -longest, -0.0, math.inf, 1 - 2j]
    others = [np.longdouble(1) / 3, ml_dtypes.bfloat16(3), np.datetime64("2020-01-02")]
    for value in [*python, *(kind(1) for kind in NUMPY), np.uint64(2**64 - 1), *others]:
        assert same(comm.broadcast(value, 1), value)
        assert same(comm.broadcast(value, 1, async_op=True).wait(), value)
        assert same(comm.all_gather(value), np.array([value] * 2))
        gathered = comm.gather(value, 1, async_op=True).wait()
        assert same(gathered, np.array([value] * 2) if comm.rank else None)
    for kind in NUMPY:
        assert same(comm.all_reduce(kind(1)), kind(2))
        assert same(comm.all_reduce(kind(1), "avg"), np.result_type(kind, 0.0).type(1))
    assert same(comm.all_reduce(Level.HIGH), 4)
    assert same(comm.reduce(np.longdouble(1), 1), np.longdouble(2) if comm.rank else None)
    out = np.zeros(2)
    assert comm.all_gather(comm.rank + 0.5, out=out) is out and out.tolist() == [0.5, 1.5]
    assert comm.all_gather(comm.rank, counts=[1, 1]).tolist() == [0, 1]


def test_a_scalar_keeps_its_type():
    job.run(2, keeping_types)


def mixing(comm):
    for pair, op, expected in [
        ((0.0, -0.0), "min", -0.0),
        ((-0.0, 0), "max", 0),
        ((np.float32(-0.0), np.float32(0)), "max", np.float32(0)),
        ((math.nan, 2**100), "min", math.nan),
        ((2**53 + 1, 2.0**53), "max", 2**53 + 1),
        ((2**63 - 1, 1), "sum", 2**63),
        ((2**182, 2**182), "prod", 2**364),
        ((True, True), "sum", True),
        ((True, False), "prod", False),
        ((True, True), "bxor", False),
        ((True, False), "avg", 0.5),
        ((True, 1), "sum", 2),
        ((-1, 2**70), "band", 2**70),
        ((np.int8(100), np.uint8(200)), "sum", np.int16(300)),
        ((np.float16(1), 1j), "sum", np.complex64(1 + 1j)),
    ]:
        for order in (pair, pair[::-1]):
            assert same(comm.all_reduce(order[comm.rank], op), expected), (order, op)
    assert same(comm.all_gather([np.int8(1), 0.5][comm.rank]), np.array([1, 0.5]))


def test_ranks_may_mix_types():
    job.run(2, mixing)


def refusing(comm):
    for error, text, call in [
        (TypeError, "'min' is not defined for a complex", lambda: comm.all_reduce(1j, "min")),
        (TypeError, "not defined for a float32", lambda: comm.reduce(np.float32(1), op="bor")),
        (TypeError, "takes no out=", lambda: comm.broadcast(1, out=np.ones(1))),
        (TypeError, "is not a number", lambda: comm.all_gather(np.str_("a"))),
        (ValueError, "fewer than 184 bits", lambda: comm.broadcast(-(2**183))),
        (ValueError, "root 2", lambda: comm.gather(1, 2)),
        (ValueError, "nonsense", lambda: comm.all_reduce(1, algorithm="nonsense")),
    ]:
        before = _native.count_collectives(comm)
        with pytest.raises(error, match=text):
            call()
        assert _native.count_collectives(comm) == before + 1
    work = comm.all_reduce(np.int8(100), async_op=True)
    for _ in range(2):
        with pytest.raises(OverflowError):
            work.wait()
    assert comm.all_reduce(1) == 2


def test_a_refused_scalar_uses_up_its_number():
    job.run(2, refusing)
