"""Element types by name, and the operators that reduce each."""

from typing import Any

import ml_dtypes
import numpy as np

OPERATORS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")

DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    for dtype in map(
        np.dtype,
        (
            *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")),
            ml_dtypes.float8_e4m3fn,
            ml_dtypes.float8_e5m2,
            ml_dtypes.bfloat16,
            *("float16", "float32", "float64", "complex64", "complex128", "bool"),
        ),
    )
}

# NumPy would read "float" as 64 bits wide.
_NCCL_NAMES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}


def find_dtype(name: str) -> np.dtype[Any]:
    """By its name in NumPy or in nccl-tests."""
    try:
        return DTYPES[_NCCL_NAMES.get(name, name)]
    except KeyError:
        raise ValueError(f"unknown type {name!r}: choose from {', '.join(DTYPES)}") from None


def operators_of(dtype: np.dtype[Any]) -> tuple[str, ...]:
    if dtype.kind in "iu":
        return OPERATORS
    if dtype.kind == "b":
        return tuple(op for op in OPERATORS if op != "avg")
    if dtype.kind == "c":
        return ("sum", "prod", "avg")
    return ("sum", "prod", "min", "max", "avg")
