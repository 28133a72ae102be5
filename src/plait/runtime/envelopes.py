"""What `probe` tells of a message."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from plait._util.dtypes import numpy_dtype


class Envelope(NamedTuple):
    """A waiting message. `np.empty(length, dtype)` makes an array that can receive it.

    For a message from `send_object`, `dtype` is `object`. For a type that Plait only moves, such as
    records, it is None. In both cases `length` counts bytes, and otherwise elements. An
    object's length leaves out its long parts, which travel apart.
    """

    source: int
    tag: int
    dtype: np.dtype[Any] | None
    length: int


@cache
def _type_and_unit(name: str | None) -> tuple[np.dtype[Any] | None, int]:
    dtype = numpy_dtype(name) if name else None
    return dtype, 1 if dtype is None or dtype.hasobject else dtype.itemsize


def envelope(source: int, tag: int, type_name: str | None, nbytes: int) -> Envelope:
    dtype, unit = _type_and_unit(type_name)
    return tuple.__new__(Envelope, (source, tag, dtype, nbytes // unit))  # Twice as fast.
