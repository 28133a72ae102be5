"""Passes one token through chosen operations, in the order of the text.

XLA runs whatever has no dependency in any order, side effects or not, and differently in each
process. The token is a byte that each operation takes and gives. To XLA that is data like any
other, so it also orders loops, branches and manual computations as wholes.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from plait.graph.stablehlo.editing import (
    Builder,
    Operation,
    Value,
    also_return,
    ancestors,
    attribute,
    body,
    replace,
    unsharded_attributes,
)

MANUAL, _LOOP = "sdy.manual_computation", "stablehlo.while"
_CARRIERS = {MANUAL, _LOOP, "stablehlo.case", "stablehlo.if"}

# Replaces an operation by some that take a token, and gives the next token.
Rewrite = Callable[[Value], Value]


def fallback_reason(op: Operation) -> str | None:
    """The name of an operation around `op` that the token cannot enter."""
    for each in ancestors(op):
        if each.name == "func.func":
            name = attribute(each, "sym_name").value
            return None if name == "main" else f"@{name}"
        if each.name not in _CARRIERS:
            return each.name
    return None


def chain(rewrites: Mapping[Operation, Rewrite]) -> None:
    """For operations that can take a token, of which none is in the condition of a loop."""
    if not rewrites:
        return
    around = {each for op in rewrites for each in ancestors(op)}
    main = next(op for op in around if op.name == "func.func")

    # An operation's hash changes with its operands, so all are looked up before the first edit.
    def steps(owner: Operation, region: int) -> list[Rewrite]:
        return [
            rewrites.get(op)
            or partial(_carry, op, [steps(op, at) for at in range(len(op.regions))])
            for op in body(owner, region)
            if op in rewrites or op in around
        ]

    kind = ir.RankedTensorType.get([], ir.IntegerType.get_signless(8))
    _follow(steps(main, 0), Builder(body(main)[0]).zeros(kind))


def _follow(steps: list[Rewrite], token: Value) -> Value:
    for step in steps:
        token = step(token)
    return token


def _carry(op: Operation, regions: list[list[Rewrite]], token: Value) -> Value:
    is_passed = op.name in (MANUAL, _LOOP)  # Branches see the values around them.
    for number, (region, steps) in enumerate(zip(op.regions, regions, strict=True)):
        inner = region.blocks[0].add_argument(token.type, op.location) if is_passed else token
        if (op.name, number) != (_LOOP, 0):
            also_return(op, number, _follow(steps, inner))
    attributes = unsharded_attributes(op)
    if op.name == MANUAL:
        attributes |= _with_replicated(op)
    kinds = [*(result.type for result in op.results), token.type]
    operands = [*op.operands, token] if is_passed else list(op.operands)
    *results, token = Builder(op).make(op.name, kinds, operands, attributes, op).results
    replace(op, results)
    return token


def _with_replicated(op: Operation) -> dict[str, ir.Attribute]:
    scalar = sdy.TensorShardingAttr.get(mesh_of(op), [])
    return {
        side: sdy.TensorShardingPerValueAttr.get([*_shardings(op, side), scalar])
        for side in ("in_shardings", "out_shardings")
    }


def mesh_of(manual: Operation) -> Any:
    """None for a computation that takes and gives nothing."""
    shardings = _shardings(manual, "in_shardings") + _shardings(manual, "out_shardings")
    return sdy.TensorShardingAttr(shardings[0]).mesh_or_ref if shardings else None


def _shardings(op: Operation, side: str) -> list[ir.Attribute]:
    return list(sdy.TensorShardingPerValueAttr(attribute(op, side)).shardings)
