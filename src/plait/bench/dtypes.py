"""Element types by name.

Importing ml_dtypes can take longer than a whole benchmark, so only its own types load it.
"""

from importlib import import_module
from typing import Any

import numpy as np

from plait._util.dtypes import numpy_dtype

_ML_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "bfloat16")
DTYPES = (
    *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")),
    *_ML_DTYPES,
    *("float16", "float32", "float64", "complex64", "complex128", "bool"),
)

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
    name = _NCCL_NAMES.get(name, name)
    if name not in DTYPES:
        raise ValueError(f"unknown type {name!r}: choose from {', '.join(DTYPES)}")
    return numpy_dtype(name)


def fraction_bits(dtype: np.dtype[Any]) -> int:
    """Of a floating-point or complex type."""
    return int((import_module("ml_dtypes") if dtype.name in _ML_DTYPES else np).finfo(dtype).nmant)
