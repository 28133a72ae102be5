"""Turns the collectives between processes into custom calls, for Plait's engine to serve.

The engine joins and splits along the first axis only, so others are moved there and back.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from plait.graph.stablehlo import tokens
from plait.graph.stablehlo.devices import Devices, devices_of
from plait.graph.stablehlo.editing import (
    Builder,
    Operation,
    Value,
    ancestors,
    attribute,
    integer,
    is_static,
    replace,
    shape_of,
    shaped,
)
from plait.graph.stablehlo.groups import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    PERMUTE,
    REDUCE_SCATTER,
    mesh_axes,
)
from plait.graph.stablehlo.reductions import operator_of
from plait.graph.stablehlo.sites import Site

TARGET = "plait_collective"

_DTYPES = {
    "i1": "bool",
    **{f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{
        f"f8{form}": f"float8_{form.lower()}" for form in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")
    },
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_SPLIT_AXES = {REDUCE_SCATTER: "scatter_dimension", ALL_TO_ALL: "split_dimension"}
_JOINED_AXES = {ALL_GATHER: "all_gather_dim", ALL_TO_ALL: "concat_dimension"}


class Call(NamedTuple):
    """`rows` are groups of processes, or for a permutation its pairs."""

    collective: str
    rows: tuple[tuple[int, ...], ...]
    operator: str | None
    dtype: str = ""
    operand_shape: tuple[int, ...] = ()
    result_shape: tuple[int, ...] = ()

    @property
    def number(self) -> int:
        """The same in every process and run, so that XLA's cache of programs stays of use."""
        return int.from_bytes(hashlib.sha256(repr(self).encode()).digest()[:8]) >> 1


def call_engine(module: Operation, sites: Sequence[Site], processes: Sequence[int]) -> list[Call]:
    """For a flattened module, with the process of each device. Gives the calls in their order."""
    calls: list[Call] = []
    rewrites: dict[Operation, tokens.Rewrite] = {}
    with module.context, module.location:
        devices = devices_of(module, None)
        for site in sites:
            if (op := site.op) is None:
                continue
            if reason := _fallback_reason(op, devices, processes):
                site.reason += f", and is left to JAX because {reason}"
                continue
            rows = tuple(tuple(processes[each] for each in row) for row in devices.rows(op) or ())
            call = Call(op.name.partition(".")[2], rows, operator_of(op) if op.regions else None)
            rewrites[op] = partial(_replace, op, call, calls)
            site.op, site.reason = None, f"{site.reason}, and runs on Plait"
        tokens.chain(rewrites)
        module.verify()
    return list(dict.fromkeys(calls))


def _fallback_reason(op: Operation, devices: Devices, processes: Sequence[int]) -> str | None:
    if op.name not in (ALL_REDUCE, PERMUTE, *_SPLIT_AXES, *_JOINED_AXES):
        return "the engine has no such call"
    if len(set(processes)) < len(processes):
        return "a process has more than one of the program's devices"
    rows = devices.rows(op)
    if not rows or devices.total != len(processes) or len(set(map(len, rows))) > 1:
        return "its groups are not a plain list of equal ones"
    if around := tokens.fallback_reason(op):
        return f"it is within {around}"
    if not _is_wholly_manual(op):
        return "not all axes of the mesh are manual there"
    for result in op.results:
        if not is_static(result) or str(result.type.element_type) not in _DTYPES:
            return f"the engine does not take {result.type}"
    if op.regions:
        is_complex = any(isinstance(each.type.element_type, ir.ComplexType) for each in op.results)
        if (operator := operator_of(op)) is None or (is_complex and operator in ("min", "max")):
            return "the engine does not have its operator"
    return None


def _is_wholly_manual(op: Operation) -> bool:
    """Elsewhere XLA would shard the custom call's arrays as it liked."""
    manual, sizes = set[str](), None
    for each in ancestors(op):
        if each.name == tokens.MANUAL:
            axes = sdy.ManualAxesAttr(attribute(each, "manual_axes"))
            manual |= {axes[place] for place in range(len(axes))}
            if (sizes := mesh_axes(tokens.mesh_of(each), each)) is None:
                return False
    return sizes is not None and all(name in manual or size == 1 for name, size in sizes.items())


def _replace(op: Operation, call: Call, calls: list[Call], token: Value) -> Value:
    build, ranks, values = Builder(op), len(call.rows[0]), []
    for operand, result in zip(op.operands, op.results, strict=True):
        x = build.convert(operand, shaped(result, shape_of(operand)))
        block = shape_of(x) or [1]
        sent = received = block
        if op.name in _SPLIT_AXES:
            axis = attribute(op, _SPLIT_AXES[op.name]).value
            block = [*block[:axis], block[axis] // ranks, *block[axis + 1 :]]
            x = build.move_axis(build.reshape(x, [*block[:axis], ranks, *block[axis:]]), axis, 0)
            sent, received = _stacked(block, ranks), block
        if op.name in _JOINED_AXES:
            received = _stacked(block, ranks)
        dtype = _DTYPES[str(x.type.element_type)]
        calls.append(call._replace(dtype=dtype, operand_shape=(*sent,), result_shape=(*received,)))
        x, token = _custom_call(build, calls[-1], x, token)
        if op.name in _JOINED_AXES:
            axis = attribute(op, _JOINED_AXES[op.name]).value
            x = build.move_axis(build.reshape(x, [ranks, *block]), 0, axis)
        values.append(build.reshape(x, shape_of(result)))
    replace(op, values)
    return token


def _stacked(block: list[int], ranks: int) -> list[int]:
    return [block[0] * ranks, *block[1:]]


def _custom_call(build: Builder, call: Call, x: Value, token: Value) -> tuple[Value, Value]:
    """Its arrays have one axis, which leaves XLA no choice of layout."""
    attributes = {
        "call_target_name": ir.StringAttr.get(TARGET),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),  # The typed FFI.
        "backend_config": ir.DictAttr.get({"call": integer(call.number)}),
        "has_side_effect": ir.BoolAttr.get(True),
    }
    kinds = [shaped(x, [math.prod(call.result_shape)]), token.type]
    operands = [build.reshape(x, [math.prod(call.operand_shape)]), token]
    result, token = build.make("stablehlo.custom_call", kinds, operands, attributes).results
    return result, token
