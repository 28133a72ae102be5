"""Inputs for the kernels, and the comparison of their results with the reference."""

import zlib
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tests.unit.kernels import reference
from tests.unit.kernels.driver import Driver
from tests.unit.kernels.reference import INTEGERS, LONG, X87, components_of, dtype_of, to_bytes


def generator(*labels: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def wider_than_numpy(kernels: Driver, type_: str) -> bool:
    """Whether NumPy can only predict the results that need no rounding."""
    return type_ in LONG and kernels.emulated and X87


def random_bits(rng: np.random.Generator, type_: str, rows: int, length: int) -> np.ndarray:
    dtype = dtype_of(type_)
    shape = (rows, length * components_of(type_))
    if type_ in LONG:  # Most x87 bit patterns are not numbers.
        return np.ldexp(rng.normal(size=shape).astype(dtype) / 3, rng.integers(-70, 70, shape))
    return rng.integers(0, 256, (rows, shape[1] * dtype.itemsize), np.uint8).view(dtype)


def ordinary(kernels: Driver, rng: np.random.Generator, type_: str, rows: int, length: int):
    """Values of like size, so that every source, and the order of sources, shows in the result."""
    shape = (rows, length * components_of(type_))
    if type_ == "boolean":
        return random_bits(rng, type_, rows, length) * (rng.random(shape) < rng.random(shape[1]))
    if type_ in INTEGERS:
        return random_bits(rng, type_, rows, length)
    if wider_than_numpy(kernels, type_):
        return rng.integers(-3, 4, shape).astype(np.longdouble)
    return (rng.normal(size=shape).astype(np.longdouble) * 4 / 3).astype(dtype_of(type_))


def special_values(kernels: Driver, type_: str) -> np.ndarray:
    dtype = dtype_of(type_)
    if type_ == "boolean":
        return np.array([0, 1, 2, 0x7F, 0x80, 0xFF], dtype)
    if type_ in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, low + 1, -3, -1, 0, 1, 2, high // 2, high // 2 + 1, high - 1, high]
        return np.array([value for value in values if value >= low], dtype)
    values = np.array([0, 1, 3, np.inf, np.nan]).astype(dtype)
    if not wider_than_numpy(kernels, type_):
        info = ml_dtypes.finfo(dtype)
        edges = [info.smallest_subnormal, info.smallest_normal, info.eps, info.max]
        values = np.concatenate([values, np.array(edges, dtype)])
    if dtype in (np.float32, np.float64):
        signalling = np.array([np.inf], dtype).view(f"u{dtype.itemsize}") + 1
        values = np.concatenate([values, signalling.view(dtype)])
    return np.concatenate([values, -values])


def combinations(values: np.ndarray, count: int) -> np.ndarray:
    """Rows whose columns are all ordered choices of `count` values."""
    return values[np.indices([len(values)] * count).reshape(count, -1)]


def check(
    kernels: Driver,
    type_: str,
    op: str,
    buffers: np.ndarray,
    sources: Sequence[int] | None = None,
    targets: Sequence[int] = (0,),
    *,
    divisor: int = 3,
    gaps: Sequence[int] | None = None,
    odd_mode: bool = False,
) -> None:
    """Require the reference's exact bytes in the target rows, and the other rows untouched."""
    sources = list(range(len(buffers)) if sources is None else sources)
    binary128 = wider_than_numpy(kernels, type_)
    if binary128:
        divisor = 4
    before = to_bytes(buffers, padding=0xEE, binary128=binary128)
    result = reference.reduce(type_, op, buffers[sources], divisor)
    expected = before.copy()
    expected[list(targets)] = to_bytes(result, binary128=binary128)

    after = kernels.call(
        type_, op, before, sources, targets, divisor=divisor, gaps=gaps, odd_mode=odd_mode
    )
    assert after is not None, f"no kernel for {op} of {type_}"
    if not np.array_equal(after, expected):
        row, byte = np.argwhere(after != expected)[0]
        index = byte // buffers.itemsize
        span = slice(index * buffers.itemsize, (index + 1) * buffers.itemsize)
        raise AssertionError(
            f"{op} of {type_}, {len(sources)} sources, targets {targets}, gaps {gaps}: "
            f"value {index} of {buffers.shape[1]} in row {row} has the bytes "
            f"{after[row, span].tobytes().hex()}, not {expected[row, span].tobytes().hex()}; "
            f"its sources are {buffers[sources, index]}"
        )
