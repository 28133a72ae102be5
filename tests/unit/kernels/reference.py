"""What the kernels must compute, in NumPy and ml_dtypes.

A complex array is an array of components, real and imaginary in turn: NumPy has no complex32, and
its complex product and division round differently on different CPUs.
"""

import functools

import ml_dtypes
import numpy as np

from tests.unit.kernels.driver import OPERATORS, TYPES

COMPONENTS = {
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
    "clongdouble": "longdouble",
}
FLOAT8 = [name for name in TYPES if name.startswith("float8")]
INTEGERS = [name for name in TYPES if "int" in name]
LONG = ["longdouble", "clongdouble"]
X87 = np.finfo(np.longdouble).nmant == 63


def dtype_of(type_: str) -> np.dtype:
    if type_ == "boolean":
        return np.dtype(np.uint8)  # Any byte may come in.
    name = COMPONENTS.get(type_, type_)
    return np.dtype(getattr(ml_dtypes, name, name))


def components_of(type_: str) -> int:
    return 2 if type_ in COMPONENTS else 1


def operators_of(type_: str) -> list[str]:
    if type_ == "opaque":
        return []
    if type_ == "boolean":
        return [op for op in OPERATORS if op != "avg"]
    if type_ in INTEGERS:
        return OPERATORS
    if type_ in COMPONENTS:
        return ["sum", "prod", "avg"]
    return ["sum", "prod", "min", "max", "avg"]


KERNELS = [(type_, op) for type_ in TYPES for op in operators_of(type_)]


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _complex_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    product = np.empty_like(a)
    product[0::2] = a[0::2] * b[0::2] - a[1::2] * b[1::2]
    product[1::2] = a[0::2] * b[1::2] + a[1::2] * b[0::2]
    return product


def _reduce_floats(type_: str, op: str, sources: np.ndarray, divisor: int) -> np.ndarray:
    wide = sources.astype(np.float32) if sources.itemsize < 4 else sources
    product = _complex_product if type_ in COMPONENTS else np.multiply
    combine = {"sum": np.add, "avg": np.add, "prod": product, "min": _minimum, "max": _maximum}
    total = functools.reduce(combine[op], wide)
    if op == "avg":
        total = total / wide.dtype.type(divisor)
    return np.where(np.isnan(total), wide.dtype.type("nan"), total).astype(sources.dtype)


def _reduce_integers(op: str, sources: np.ndarray, divisor: int) -> np.ndarray:
    if op == "avg":
        total = sources.astype(object).sum(axis=0)
        quotient = np.where(total < 0, -(-total // divisor), total // divisor)
        return (quotient % 2**64).astype(np.uint64).astype(sources.dtype)
    combine = {
        "sum": np.add,
        "prod": np.multiply,
        "min": np.minimum,
        "max": np.maximum,
        "band": np.bitwise_and,
        "bor": np.bitwise_or,
        "bxor": np.bitwise_xor,
    }
    return functools.reduce(combine[op], sources)


def reduce(type_: str, op: str, sources: np.ndarray, divisor: int = 1) -> np.ndarray:
    """Combine the rows of `sources`."""
    if type_ == "boolean":
        logical = {"sum": "bor", "max": "bor", "prod": "band", "min": "band"}.get(op, op)
        return _reduce_integers(logical, (sources != 0).astype(np.uint8), divisor)
    if type_ in INTEGERS:
        return _reduce_integers(op, sources, divisor)
    with np.errstate(all="ignore"):
        return _reduce_floats(type_, op, sources, divisor)


def to_bytes(values: np.ndarray, *, padding: int = 0, binary128: bool = False) -> np.ndarray:
    """The last axis as bytes. An x87 long double is padded, or widened exactly to AArch64's."""
    raw = values.copy(order="C").view(np.uint8)
    if values.dtype == np.longdouble and X87:
        raw.reshape(-1, 16)[:, 10:] = padding
        if binary128:
            # The sign and exponent are the same; x87 stores the mantissa's leading 1.
            words = raw.reshape(-1, 16).view(np.uint64)
            fraction, head = words[:, 0] << 1, words[:, 1] << 48
            words[:, 0], words[:, 1] = fraction << 48, head | fraction >> 16
    return raw
