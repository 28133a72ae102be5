"""What `probe` tells of a message."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from plait._util.dtypes import numpy_dtype


class Envelope(NamedTuple):
    """A waiting message. `np.empty(length, dtype)` makes an array that can receive it.

    For a message from `send_object`, `dtype` is `object`. For a type that Plait only moves, such as
    records, it is None. In both cases `length` counts bytes, and otherwise elements.
    """

    source: int
    tag: int
    dtype: np.dtype[Any] | None
    length: int


_dtype_named = cache(numpy_dtype)


def envelope(source: int, tag: int, type_name: str | None, nbytes: int) -> Envelope:
    dtype = _dtype_named(type_name) if type_name else None
    unit = 1 if dtype is None or dtype.hasobject else dtype.itemsize
    return Envelope(source, tag, dtype, nbytes // unit)
