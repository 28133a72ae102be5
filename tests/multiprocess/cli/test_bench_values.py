"""The benchmark's check must accept every right result, and no wrong one."""

import functools

import numpy as np
import pytest

from plait.bench.dtypes import DTYPES, find_dtype
from plait.bench.values import Values
from plait.language.collectives import operators_of

COMBINE = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def inputs(values, dtype, ranks, count):
    arrays = np.empty((ranks, count), dtype)
    for rank in range(ranks):
        values.fill(arrays[rank], rank, 5)
    return arrays


@pytest.mark.parametrize("ranks", [1, 3, 19])
@pytest.mark.parametrize("dtype", [find_dtype(name) for name in DTYPES], ids=str)
def test_any_order_of_reduction_is_right_even_if_every_step_rounds(dtype, ranks):
    for op in operators_of(dtype.name):
        values = Values(dtype, op, ranks, seed=1)
        arrays = inputs(values, dtype, ranks, 500)
        for order in (arrays, arrays[::-1]):
            result = functools.reduce(COMBINE[op], order)
            if op == "avg":
                result = (result.astype(complex if dtype.kind == "c" else float) / ranks).astype(
                    dtype
                )
            assert values.count_wrong(result, range(ranks), 5) == 0, op
        values.poison(result, range(ranks), 5)
        assert values.count_wrong(result, range(ranks), 5) == 500, op


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("name", ["bool", "int8", "float8_e5m2", "float32"])
def test_a_missing_rank_is_noticed(name, op):
    values = Values(find_dtype(name), op, 9, seed=0)
    result = functools.reduce(COMBINE[op], inputs(values, find_dtype(name), 9, 10_000)[1:])
    assert values.count_wrong(result, range(9), 5) > 0


def test_each_wrong_element_of_a_long_array_counts():
    values = Values(find_dtype("float32"), None, 2, seed=0)
    array = inputs(values, find_dtype("float32"), 2, 100_000)[1]
    assert values.count_wrong(array, [1], 5) == 0
    assert values.count_wrong(np.roll(array, 1 << 14), [1], 5) > 99_000
    array[[0, 50_000, -1]] = [-1, np.nan, np.inf]
    assert values.count_wrong(array, [1], 5) == 3
