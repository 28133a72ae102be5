"""Collectives on single numbers.

Python's own numbers have no width: one rank's 0 may meet another's 0.5, and a sum of integers may
not wrap. So they are gathered, and every rank combines them in the order of ranks.
"""

import operator
import struct
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from plait import _native

_INTEGER_BYTES = 23  # With a byte for the kind, a number travels in its message's header.
_RECORD_BYTES = 1 + _INTEGER_BYTES
_PAIR = struct.Struct("<dd")


def _keeping_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: b if b != b else a if a != a else choose(a, b)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": _keeping_nan(min),
    "max": _keeping_nan(max),
    "avg": operator.add,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


def scalar_call(
    comm: _native.Communicator,
    name: str,
    x: Any,
    op: str,
    root: int,
    out: object,
    counts: object,
    algorithm: object,
) -> Callable[[bool], object]:
    """Check the arguments, and return what makes the call, given `async_op`."""
    method = getattr(comm, name)
    if name in ("reduce", "broadcast", "gather"):
        method = partial(method, root=root)
    if name in ("all_gather", "gather"):
        return _then(partial(method, np.array([x]), out=out, counts=counts, algorithm=algorithm))
    if out is not None:
        raise TypeError(f"{name} of a scalar returns a scalar, and takes no out=")
    if isinstance(x, np.generic) or algorithm is not None:
        method = method if name == "broadcast" else partial(method, op=op)
        unwrap = operator.itemgetter(()) if isinstance(x, np.generic) else np.ndarray.item
        return _then(partial(method, np.array(x), algorithm=algorithm), unwrap)

    record = _pack(x)
    if name == "broadcast":
        label = f"broadcast(scalar, root {root})"
        return _then(partial(method, record, _label=label), _unpack)
    try:
        _combine(op, record * 2)
    except TypeError:
        raise TypeError(f"op {op!r} is not defined for a {type(x).__name__}") from None
    if name == "reduce":
        gather = partial(comm.gather, record, root, _label=f"reduce(scalar, {op}, root {root})")
    else:
        gather = partial(comm.all_gather, record, _label=f"all_reduce(scalar, {op})")
    return _then(gather, partial(_combine, op))


def _then(
    call: Callable[..., Any], convert: Callable[[Any], object] = lambda result: result
) -> Callable[[bool], object]:
    def finish(result: object) -> object:
        return None if result is None else convert(result)

    def make(async_op: bool) -> object:
        if not async_op:
            return finish(call())
        work = call(async_op=True)
        work._then(finish)
        return work

    return make


def _pack(x: complex) -> bytearray:
    if isinstance(x, int):
        if x.bit_length() >= 8 * _INTEGER_BYTES:
            raise ValueError(f"a scalar integer must have fewer than {8 * _INTEGER_BYTES} bits")
        kind, body = b"?" if isinstance(x, bool) else b"i", x.to_bytes(_INTEGER_BYTES, signed=True)
    else:
        kind, body = b"f" if isinstance(x, float) else b"c", _PAIR.pack(x.real, x.imag)
    return bytearray(kind + body).ljust(_RECORD_BYTES)


def _unpack(record: bytearray) -> Any:
    if record[0] in b"?i":
        number = int.from_bytes(record[1:], signed=True)
        return bool(number) if record.startswith(b"?") else number
    real, imaginary = _PAIR.unpack_from(record, 1)
    return real if record.startswith(b"f") else complex(real, imaginary)


def _combine(op: str, records: bytearray) -> Any:
    starts = range(0, len(records), _RECORD_BYTES)
    values = [_unpack(records[start : start + _RECORD_BYTES]) for start in starts]
    result = reduce(_OPERATORS[op], values)
    if op == "avg":
        return result / len(values)
    return bool(result) if all(isinstance(value, bool) for value in values) else result
