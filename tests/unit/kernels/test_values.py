"""The arithmetic: every result has exactly the reference's bits."""

import numpy as np
import pytest

from tests.unit.kernels import cases
from tests.unit.kernels.cases import check, combinations, generator
from tests.unit.kernels.driver import Driver
from tests.unit.kernels.reference import (
    COMPONENTS,
    FLOAT8,
    INTEGERS,
    KERNELS,
    LONG,
    dtype_of,
    operators_of,
)

SIXTEEN_BITS = ["bfloat16", "float16"]


@pytest.mark.parametrize(("type_", "op"), KERNELS)
def test_special_and_random_values(kernels: Driver, type_: str, op: str) -> None:
    specials = cases.special_values(kernels, type_)
    if type_ in COMPONENTS:
        a, b, c, d = combinations(specials, 4)
        check(kernels, type_, op, np.stack([np.c_[a, b].ravel(), np.c_[c, d].ravel()]))
    else:
        check(kernels, type_, op, combinations(specials, 2))
        check(kernels, type_, op, combinations(specials, 3))

    rng = generator(type_, op)
    for count in (2, 3, 8):
        check(kernels, type_, op, cases.ordinary(kernels, rng, type_, count, 2001), divisor=count)
        if not cases.wider_than_numpy(kernels, type_):
            check(kernels, type_, op, cases.random_bits(rng, type_, count, 2001), divisor=count)


@pytest.mark.parametrize("type_", [*FLOAT8, "boolean", "int8", "uint8"])
def test_every_pair_of_bytes(kernels: Driver, type_: str) -> None:
    pairs = combinations(np.arange(256, dtype=np.uint8).view(dtype_of(type_)), 2)
    for op in operators_of(type_):
        check(kernels, type_, op, pairs)
    if type_ != "boolean":
        check(kernels, type_, "avg", pairs, divisor=2)


@pytest.mark.parametrize("type_", FLOAT8)
def test_float8_is_rounded_once(kernels: Driver, type_: str) -> None:
    """A small third source moves a result off a tie by less than a float16 can hold."""
    pairs = combinations(np.arange(256, dtype=np.uint8), 2)
    for third in (0x01, 0x83, 0x3B):
        sources = np.vstack([pairs, np.full_like(pairs[0], third)]).view(dtype_of(type_))
        for op in ("sum", "prod", "avg"):
            check(kernels, type_, op, sources)


@pytest.mark.parametrize("type_", FLOAT8)
def test_long_float8_products_overflow_as_float32_does(kernels: Driver, type_: str) -> None:
    ends = np.array([0x7B, 0xFB, 0x01, 0x81, 0x00], np.uint8).view(dtype_of(type_))
    for repeats in range(5, 20):
        check(kernels, type_, "prod", np.repeat(combinations(ends, 2), repeats, axis=0))


@pytest.mark.parametrize("type_", INTEGERS)
def test_integer_averages_are_exact(kernels: Driver, type_: str) -> None:
    specials = cases.special_values(kernels, type_)
    rng = generator(type_)
    for count in (2, 3, 49, 256, 257):
        # Sums on and next to a multiple of the count, and the largest ones.
        near = np.repeat(np.tile(specials, 8)[None], count, axis=0)
        near[0] ^= rng.integers(0, 4, near.shape[1]).astype(near.dtype)
        sources = np.hstack([near, cases.random_bits(rng, type_, count, 200)])
        for divisor in (1, count, 2**18 - 1):
            check(kernels, type_, "avg", sources, divisor=divisor)
    check(kernels, type_, "avg", combinations(specials, 2), divisor=2)


@pytest.mark.parametrize("type_", SIXTEEN_BITS)
def test_every_sixteen_bit_code(kernels: Driver, type_: str) -> None:
    bits = np.arange(2**16, dtype=np.uint16)
    codes = bits.view(dtype_of(type_))
    # A code and its successor average to a tie, so this tries every tie.
    check(kernels, type_, "avg", np.stack([codes, np.roll(codes, 1)]), divisor=2)
    partners = [codes, np.zeros_like(codes), np.ones_like(codes), generator().permutation(codes)]
    for partner in partners:
        for op in operators_of(type_):
            check(kernels, type_, op, np.stack([codes, partner]))


@pytest.mark.parametrize("type_", [*FLOAT8, *SIXTEEN_BITS, "float32", "float64", *INTEGERS])
def test_divisors(kernels: Driver, type_: str) -> None:
    sources = cases.random_bits(generator(type_), type_, 3, 1001)
    for divisor in (1, 2, 7, 255, 1000, 2**24 + 1, 2**31, 2**32 - 1):
        check(kernels, type_, "avg", sources, divisor=divisor)


@pytest.mark.parametrize(
    ("type_", "op", "values", "divisor", "expected"),
    [
        ("float32", "sum", [1e8, 1, -1e8], 1, 0),
        ("float32", "sum", [1e8, -1e8, 1], 1, 1),
        ("bfloat16", "sum", [256, 1, 1], 1, 258),
        ("float16", "sum", [65504, 65504, -65504], 1, 65504),
        ("float16", "sum", [65504, 16], 1, np.inf),
        ("float16", "avg", [65504, 65504], 2, 65504),
        ("float8_e4m3fn", "sum", [448, 16], 1, 448),
        ("float8_e4m3fn", "sum", [448, 18], 1, np.nan),
        ("float8_e5m2", "sum", [57344, 4096], 1, np.inf),
        ("float32", "max", [1, -np.nan, np.inf], 1, np.nan),
        ("float32", "max", [0.0, -0.0], 1, 0.0),
        ("float32", "min", [-0.0, 0.0], 1, -0.0),
        ("float32", "avg", [1, 2], 0, 3),
        ("int8", "sum", [127, 1], 1, -128),
        ("int8", "avg", [-128, -127], 2, -127),
        ("int8", "avg", [1, 2], 0, 3),
        ("uint64", "avg", [2**64 - 1, 2**64 - 2], 2, 2**64 - 2),
        ("boolean", "band", [1, 2], 1, 1),
        ("boolean", "bxor", [1, 2], 1, 0),
    ],
)
def test_worked_examples(
    kernels: Driver, type_: str, op: str, values: list[float], divisor: int, expected: float
) -> None:
    """These do not go through the reference, and so check it too."""
    rows = np.array(values, dtype_of(type_)).reshape(-1, 1).view(np.uint8)
    after = kernels.call(type_, op, rows, range(len(rows)), [0], divisor=divisor)
    assert after is not None
    assert after[0].tobytes() == np.array(expected, dtype_of(type_)).tobytes()


@pytest.mark.parametrize("type_", [*SIXTEEN_BITS, *FLOAT8, "float32", "complex128", *LONG])
def test_the_callers_floating_point_mode_is_ignored(kernels: Driver, type_: str) -> None:
    pairs = combinations(cases.special_values(kernels, type_), 2)
    for op in operators_of(type_):
        check(kernels, type_, op, pairs, odd_mode=True)
