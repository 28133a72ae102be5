"""Works out an index on every device at once, where it comes only from constants and the device."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from plait.graph.stablehlo.editing import (
    Operation,
    Value,
    ancestors,
    attribute,
    body,
    is_static,
    producer,
    shape_of,
)
from plait.graph.stablehlo.groups import array_of

# Its first axis is the device. Elements are Python's integers, which cannot overflow.
Table = np.ndarray[Any, Any]

_MAX_ELEMENTS = 1 << 24  # Of one table. Enough for a list with an entry for each of 4096 devices.
_MAX_DEPTH = 100


class _UnknownError(Exception):
    pass


def _quotient(a: Table, b: Table) -> Any:
    if (b == 0).any():
        raise _UnknownError
    return abs(a) // abs(b) * np.where((a < 0) == (b < 0), 1, -1)  # Towards zero.


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _quotient,
    "remainder": lambda a, b: a - _quotient(a, b) * b,
    "negate": np.negative,
    "sign": np.sign,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select": lambda which, a, b: np.where(which != 0, a, b),
    "convert": lambda x: x,
}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def on_each_device(index: Value, replicas: int, partitions: int) -> list[int] | None:
    """None if it depends on anything else, or if any step on the way overflows."""
    try:
        return list(_Evaluation(replicas, partitions, {}, 0).of(index))
    except _UnknownError:
        return None


class _Evaluation:
    def __init__(
        self, replicas: int, partitions: int, known: dict[Value, Table], depth: int
    ) -> None:
        self._grid, self._known, self._depth = (replicas, partitions), known, depth
        self._devices = np.arange(replicas * partitions)

    def of(self, value: Value) -> Table:
        if value not in self._known:
            op = producer(value) or _hoisted_constant(value)
            if op is None or not is_static(value) or self._depth > _MAX_DEPTH:
                raise _UnknownError
            low, high = _bounds(value.type.element_type)
            if len(self._devices) * math.prod(shape_of(value)) > _MAX_ELEMENTS:
                raise _UnknownError
            self._depth += 1
            table = np.asarray(self._compute(op, value)) + np.zeros((), object)
            self._depth -= 1
            if ((table < low) | (table > high)).any():
                raise _UnknownError
            self._known[value] = table
        return self._known[value]

    def _compute(self, op: Operation, value: Value) -> Any:
        name, shape = op.name.removeprefix("stablehlo."), (len(self._devices), *shape_of(value))
        if name in ("constant", "sdy.constant"):
            if not isinstance(table := attribute(op, "value"), ir.DenseIntElementsAttr):
                raise _UnknownError
            return np.broadcast_to(array_of(table), shape)
        if name in ("replica_id", "partition_id"):
            return divmod(self._devices, self._grid[1])[name == "partition_id"]
        operands = [self.of(operand) for operand in op.operands]
        if name == "func.call":
            return self._call(op, operands, ir.OpResult(value).result_number)
        if name == "reshape":
            return operands[0].reshape(shape)
        if name == "dynamic_slice" and len(shape) == 2:  # A look-up in a list.
            rows, starts = operands
            starts = np.clip(starts, 0, rows.shape[1] - shape[1])
            return [row[start : start + shape[1]] for row, start in zip(rows, starts, strict=True)]
        if any(operand.shape != shape for operand in operands):
            raise _UnknownError
        if name == "compare":
            direction = stablehlo.ComparisonDirectionAttr(attribute(op, "comparison_direction"))
            return _COMPARISONS[direction.value](*operands)
        if name not in _ARITHMETIC:
            raise _UnknownError
        return _ARITHMETIC[name](*operands)

    def _call(self, op: Operation, operands: list[Table], result: int) -> Table:
        module = next(each for each in ancestors(op) if each.name == "builtin.module")
        callee = ir.SymbolTable(module)[attribute(op, "callee").value].operation
        if len(callee.regions[0].blocks) != 1:
            raise _UnknownError
        known: dict[Value, Table] = dict(
            zip(callee.regions[0].blocks[0].arguments, operands, strict=True)
        )
        return _Evaluation(*self._grid, known, self._depth).of(body(callee)[-1].operands[result])


def _hoisted_constant(argument: Value) -> Operation | None:
    """JAX passes a table into `shard_map` from outside. One that keeps its type is not split."""
    place: Any = ir.BlockArgument(argument)
    wrapper = place.owner.owner.operation
    if wrapper.name != "sdy.manual_computation":
        return None
    given = wrapper.operands[place.arg_number]
    op = producer(given)
    is_constant = op is not None and op.name in ("stablehlo.constant", "sdy.constant")
    return op if is_constant and given.type == argument.type else None


def _bounds(element: Any) -> tuple[int, int]:
    # MLIR's bindings cannot read constants of other widths.
    if not isinstance(element, ir.IntegerType) or element.width not in (1, 8, 16, 32, 64):
        raise _UnknownError
    if element.is_unsigned or element.width == 1:
        return 0, 2**element.width - 1
    return -(2 ** (element.width - 1)), 2 ** (element.width - 1) - 1
