"""Makes result arrays of the kind that the caller passed."""

import array
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from plait._util.dtypes import numpy_dtype


def allocate_like(
    x: Any, shape: list[int], type_name: str, gpu: int
) -> tuple[object, Callable[[Any], object] | None]:
    """An array to write to and, for a kind that cannot be written, what makes the result of it."""
    if (loaded := sys.modules.get("torch")) and isinstance(x, loaded.Tensor):
        return loaded.empty(shape, dtype=x.dtype, device=x.device), None
    if gpu >= 0:
        import torch

        library = sys.modules.get(type(x).__module__.partition(".")[0])
        library = x.__array_namespace__() if hasattr(x, "__array_namespace__") else library
        tensor = torch.empty(shape, dtype=getattr(torch, type_name), device=f"cuda:{gpu}")
        return tensor, getattr(library, "from_dlpack", None)
    if isinstance(x, bytes | bytearray):
        return bytearray(shape[0]), bytes if isinstance(x, bytes) else None
    if isinstance(x, array.array):
        return array.array(x.typecode, bytes(shape[0] * x.itemsize)), None
    if isinstance(x, memoryview):
        return np.empty(shape, np.asarray(x).dtype), memoryview
    result = np.empty(shape, numpy_dtype(type_name))
    if hasattr(x, "__array_namespace__"):
        return result, x.__array_namespace__().asarray
    return result, None
