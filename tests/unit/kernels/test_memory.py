"""Lengths, alignment and aliasing. The driver fails any call that strays outside its buffers."""

import numpy as np
import pytest

from tests.unit.kernels import cases
from tests.unit.kernels.cases import check, generator
from tests.unit.kernels.driver import AT_END, TYPES, Driver
from tests.unit.kernels.reference import KERNELS, components_of, dtype_of, operators_of

NUMERIC = [type_ for type_ in TYPES if operators_of(type_)]

# The widest block, in bytes: four AVX-512 registers.
BLOCK = 256

# Sources and targets, as buffer numbers.
ALIASING = [
    ([0, 1], [2]),
    ([0, 1], [0]),
    ([0, 1], [1]),
    ([0, 1], [0, 1]),
    ([0, 1], [2, 3]),
    ([0, 1], [2, 1, 0]),
    ([0, 0], [0]),
    ([0, 1, 2], [2]),
    ([0, 1, 0], [3, 0]),
    (range(8), range(8)),
]


def element_size(type_: str) -> int:
    return dtype_of(type_).itemsize * components_of(type_)


@pytest.mark.parametrize("type_", NUMERIC)
def test_every_length(kernels: Driver, type_: str) -> None:
    rng = generator(type_)
    ops = operators_of(type_)
    for length in range((BLOCK + 64) // element_size(type_) + 2):
        buffers = cases.ordinary(kernels, rng, type_, 3, length)
        # One source touches the page before it, and the other the page after it.
        gaps = [0, AT_END, int(rng.integers(64))]
        check(kernels, type_, "sum", buffers, [0, 1], [2], gaps=gaps)
        check(kernels, type_, ops[length % len(ops)], buffers, [1, 2, 0], [0, 1], gaps=gaps)


@pytest.mark.parametrize("type_", ["bfloat16", "float16", "float32", "float64", "complex128"])
def test_pairs_in_place_at_every_length(kernels: Driver, type_: str) -> None:
    """Short pairs use overlapping registers, so an early store would count a source twice."""
    rng = generator(type_)
    for length in range(2 * BLOCK // element_size(type_) + 2):
        buffers = cases.ordinary(kernels, rng, type_, 3, length)
        for targets in ([0], [1, 0], [2, 1]):
            check(kernels, type_, "sum", buffers, [0, 1], targets, gaps=[0, AT_END, 16])


@pytest.mark.parametrize("type_", ["bfloat16", "float16", "float32", "float64"])
def test_long_pairs_in_place(kernels: Driver, type_: str) -> None:
    """They are summed in two runs, which must meet each other and the rest exactly."""
    rng = generator(type_)
    for nbytes in range(65536 - 72, 65536 + BLOCK, 72):
        buffers = cases.ordinary(kernels, rng, type_, 2, nbytes // element_size(type_))
        check(kernels, type_, "sum", buffers, [0, 1], [0], gaps=[0, AT_END])


@pytest.mark.parametrize("type_", ["float8_e4m3fn", "float8_e5m2fnuz", "int16", "longdouble"])
def test_averages_of_several_blocks_in_place(kernels: Driver, type_: str) -> None:
    rng = generator(type_)
    buffers = cases.ordinary(kernels, rng, type_, 8, 5011 // element_size(type_))
    for sources, targets in ALIASING:
        check(kernels, type_, "avg", buffers, sources, targets, divisor=len(sources))


@pytest.mark.parametrize(("type_", "op"), KERNELS)
def test_aliasing_at_any_alignment(kernels: Driver, type_: str, op: str) -> None:
    rng = generator(type_, op)
    for sources, targets in ALIASING:
        length = int(rng.integers(BLOCK, 4 * BLOCK)) // element_size(type_)
        buffers = cases.ordinary(kernels, rng, type_, 8, length)
        check(kernels, type_, op, buffers, sources, targets, gaps=rng.integers(-1, 64, 8).tolist())


@pytest.mark.parametrize("type_", ["bfloat16", "float16", "float32", "float64", "complex64"])
def test_nans_have_the_same_bits_at_every_position(kernels: Driver, type_: str) -> None:
    rng = generator(type_)
    for length in range(1, BLOCK // element_size(type_) + 2):
        buffers = cases.random_bits(rng, type_, 2, length)
        bits = buffers.view(f"u{buffers.itemsize}")
        bits |= np.array(np.nan, buffers.dtype).view(bits.dtype)
        for op in operators_of(type_):
            check(kernels, type_, op, buffers)


@pytest.mark.parametrize("type_", ["int8", "uint64", "float8_e5m2", "bfloat16", "float32"])
def test_thousands_of_operands(kernels: Driver, type_: str) -> None:
    count = 2049
    buffers = cases.ordinary(kernels, generator(type_), type_, count, 300 // element_size(type_))
    check(kernels, type_, "avg", buffers, targets=range(0, count, 2), divisor=count)


@pytest.mark.parametrize("type_", ["bfloat16", "float32"])
def test_a_long_array(kernels: Driver, type_: str) -> None:
    buffers = cases.ordinary(kernels, generator(type_), type_, 2, 300_007)
    check(kernels, type_, "sum", buffers, targets=[0, 1])


def test_long_copies(kernels: Driver) -> None:
    rng = generator("copies")
    for length in [*range(2048, 2048 + BLOCK + 2), *range(65536, 65536 + 2 * BLOCK, 37)]:
        buffers = rng.integers(0, 256, (2, length), np.uint8)
        for gaps in (None, rng.integers(0, 64, 2).tolist()):
            after = kernels.call("opaque", "sum", buffers, [0], [1], gaps=gaps)
            assert np.array_equal(after, buffers[[0, 0]])
