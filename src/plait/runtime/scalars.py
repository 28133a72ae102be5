"""Collectives on single numbers.

One rank's 0 may meet another's 0.5 or np.float32(0.5), and a sum of integers may not wrap. So the
numbers are gathered, and every rank combines them in the order of ranks.
"""

import math
import operator
import struct
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from plait.planner.spec import PlanKey, Rounding
from plait.runtime.calls import then
from plait.runtime.state import BaseCommunicator

_INTEGER_BYTES = 23  # With a byte for the kind, a number travels in its message's header.
_RECORD_BYTES = 1 + _INTEGER_BYTES
_PAIR = struct.Struct("<dd")

# The types that a Python number holds exactly. A record starts with a position in this list.
_TYPES: list[Any] = [
    bool,
    int,
    float,
    complex,
    *(np.dtype(code).type for code in "?bhilqBHILQefdFD"),
]


def _extreme(choose: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """As for arrays, NaN wins and -0.0 is less than 0.0."""

    def place(x: Any) -> tuple[Any, float]:
        return x, math.copysign(1, x)

    return lambda a, b: math.nan if a != a or b != b else choose(a, b, key=place)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": _extreme(min),
    "max": _extreme(max),
    "avg": operator.add,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


def scalar_call(
    comm: BaseCommunicator,
    name: str,
    x: Any,
    op: str,
    root: int,
    out: object,
    counts: object,
    algorithm: object,
) -> Callable[[bool], object]:
    """Check the arguments, and return what makes the call, given `async_op`."""
    rooted: dict[str, Any] = {"root": root} if name in ("reduce", "broadcast", "gather") else {}
    method = partial(getattr(comm, name), algorithm=algorithm, **rooted)
    gathers = name in ("all_gather", "gather")
    if out is not None and not gathers:
        raise TypeError(f"{name} of a scalar returns a scalar, and takes no out=")
    record = _pack(x)
    if gathers and (record is None or out is not None or counts is not None):
        return partial(then, partial(method, np.array([x]), out=out, counts=counts), np.asarray)
    if record is None:
        method = method if name == "broadcast" else partial(method, op=op)
        return partial(then, partial(method, np.array(x)), operator.itemgetter(()))

    reduces = name in ("all_reduce", "reduce")
    shown = ["scalar", op if reduces else "", f"root {root}" if rooted else ""]
    label = f"{name}({', '.join(filter(None, shown))})"
    if not reduces:
        unpack = (lambda records: np.array(_unpack(records))) if gathers else _unpack_one
        return partial(then, partial(method, record, _label=label), unpack)
    try:
        _OPERATORS[op](*[_exact(_unpack_one(record))] * 2)
    except TypeError:
        raise TypeError(f"op {op!r} is not defined for a {type(x).__name__}") from None
    settings = comm.internal.settings
    as_array = settings.reproducible and op in ("sum", "avg", "prod")
    in_order = as_array and _is_inexact(x)
    # A forced algorithm must fit the call, though a gather serves in its place.
    if algorithm is not None or (in_order and name in (settings.algorithm or ())):
        rounding = Rounding.SELDOM if in_order and isinstance(x, np.float16) else Rounding.ANY
        comm.internal.planning.plans(PlanKey(name, root, rounding, False, algorithm, in_order))
    gather = comm.gather if rooted else comm.all_gather
    return partial(
        then, partial(gather, record, _label=label, **rooted), partial(_combine, op, as_array)
    )


def _is_inexact(x: Any) -> bool:
    return isinstance(x, float | complex | np.inexact)


def _exact(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic) else x


def _pack(x: Any) -> bytearray | None:
    """None for a NumPy number that Python's cannot hold."""
    if isinstance(x, np.flexible):
        raise TypeError(f"{x!r} is not a number: for other values, use the object collectives")
    kind = next((base for base in type(x).__mro__ if base in _TYPES), None)
    if kind is None:
        return None
    if isinstance(x := _exact(x), int):
        if x.bit_length() >= 8 * _INTEGER_BYTES:
            raise ValueError(f"a scalar integer must have fewer than {8 * _INTEGER_BYTES} bits")
        body = x.to_bytes(_INTEGER_BYTES, signed=True)
    else:
        body = _PAIR.pack(x.real, x.imag)
    return bytearray([_TYPES.index(kind), *body]).ljust(_RECORD_BYTES)


def _unpack_one(record: bytearray) -> Any:
    kind = _TYPES[record[0]]
    if issubclass(kind, int | np.integer | np.bool_):
        return kind(int.from_bytes(record[1:], signed=True))
    real, imaginary = _PAIR.unpack_from(record, 1)
    return kind(real if issubclass(kind, float | np.floating) else complex(real, imaginary))


def _unpack(records: bytearray) -> list[Any]:
    starts = range(0, len(records), _RECORD_BYTES)
    return [_unpack_one(records[start : start + _RECORD_BYTES]) for start in starts]


def _combine(op: str, as_array: bool, records: bytearray) -> Any:
    values = _unpack(records)
    if as_array and len(values) > 1 and any(map(_is_inexact, values)):
        total = _fold_as_array(op, values)
        return total if any(isinstance(value, np.generic) for value in values) else total.item()
    result = reduce(_OPERATORS[op], map(_exact, values))
    if op == "avg":
        result /= len(values)
    if any(isinstance(value, np.generic) for value in values):
        return np.result_type(*values, *[0.0] * (op == "avg")).type(result)
    logical = op != "avg" and all(isinstance(value, bool) for value in values)
    return bool(result) if logical else result


def _fold_as_array(op: str, values: list[Any]) -> Any:
    """With the bits that the kernels give an element of the values' common type.

    Complex numbers are taken apart, because NumPy's product and quotient round differently.
    """
    dtype = np.result_type(*values)
    with np.errstate(all="ignore"):
        wide = np.array(values, dtype).astype(np.promote_types(dtype, np.float32))
        total, *others = wide.view(wide.real.dtype).reshape(len(values), -1)
        for other in others:
            if op != "prod":
                total = total + other
            elif dtype.kind == "c":
                (a, b), (c, d) = total, other
                total = np.array([a * c - b * d, a * d + b * c])
            else:
                total = total * other
        if op == "avg":
            total = total / len(values)
        total[np.isnan(total)] = np.nan
        return total.view(wide.dtype).astype(dtype)[0]
