"""Turns an all-reduce of which each device keeps only its own slice into a reduce-scatter.

Between the two there may be reshapes and elementwise steps, such as the division of a mean. They
leave each element at its place in row-major order, so they can be done on the slice alone.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from plait.graph.stablehlo.devices import Devices
from plait.graph.stablehlo.editing import (
    Builder,
    Operation,
    Value,
    integer,
    is_static,
    producer,
    replace,
    shape_of,
    shaped,
    unsharded_attributes,
    users,
)
from plait.graph.stablehlo.groups import ALL_REDUCE, REDUCE_SCATTER, Ids, Rows, count_named, ids_of
from plait.graph.stablehlo.indices import on_each_device
from plait.graph.stablehlo.reductions import operator_of
from plait.graph.stablehlo.sites import Site

_SLICE, _RESHAPE = "stablehlo.dynamic_slice", "stablehlo.reshape"
_ELEMENTWISE = {
    f"stablehlo.{name}"
    for names in (
        "abs add and clamp compare convert divide exponential log logistic maximum minimum",
        "multiply negate not or power remainder rsqrt select sign sqrt subtract tanh xor",
    )
    for name in names.split()
}
_MAX_STEPS = 100


class _Cut(NamedTuple):
    """The array has `shape` when it is sliced, and `groups` are in the order of the slices."""

    shape: tuple[int, ...]
    axis: int
    groups: tuple[tuple[int, ...], ...]


def scatter_if_sliced(site: Site, devices: Devices) -> None:
    op = site.op
    if op is None or op.name != ALL_REDUCE or len(op.results) != 1:
        return
    if not (rows := devices.rows(op)) or not operator_of(op) or not (uses := _uses(op.result)):
        return
    steps, slices = uses
    cuts = {_cut(each, rows, devices) for each in slices}
    if len(cuts) != 1 or not (cut := cuts.pop()) or not is_static(op.operands[0]):
        return
    attributes = unsharded_attributes(op) | {"scatter_dimension": integer(cut.axis)}
    if list(map(list, cut.groups)) != rows:
        if ids_of(op) is not Ids.DEVICES:
            return
        table = ir.DenseElementsAttr.get(np.array(cut.groups, np.int64).data)
        attributes["replica_groups"] = table

    build = Builder(op)
    kind = shaped(op.result, shape_of(slices[0].result))
    operand = build.reshape(op.operands[0], cut.shape)
    site.op = build.make(REDUCE_SCATTER, [kind], [operand], attributes, regions_of=op)
    for each in slices:
        replace(each, [_sliced(each.operands[0], each, steps, {op.result: site.op.result})])
    while steps:
        for unused in [step for step in steps if not users(step.result)]:
            steps.remove(unused)
            unused.erase()
    op.erase()
    site.outcome = "rewritten"
    site.reason = "each device keeps only its own slice, so it is now a reduce_scatter"


def _uses(total: Value) -> tuple[set[Operation], list[Operation]] | None:
    """The steps from `total` to slices, and the slices. None if anything else sees the whole."""
    steps: set[Operation] = set()
    slices: list[Operation] = []
    pending = [total]
    while pending:
        value = pending.pop()
        if not is_static(value) or len(steps) > _MAX_STEPS:
            return None
        for user in users(value):
            if user.name == _SLICE and value not in list(user.operands)[1:]:
                slices.append(user)
            elif not _keeps_places(user, value):
                return None
            elif user not in steps:
                steps.add(user)
                pending.append(user.result)
    return steps, slices


def _keeps_places(op: Operation, operand: Value) -> bool:
    if op.name != _RESHAPE and op.name not in _ELEMENTWISE:
        return False
    if not all(map(is_static, [*op.operands, op.result])):
        return False
    return op.name == _RESHAPE or shape_of(operand) == shape_of(op.result)


def _cut(op: Operation, rows: Rows, devices: Devices) -> _Cut | None:
    """None unless the members of each group take one part each of the same axis."""
    assert devices.replicas and devices.partitions
    if not is_static(op.result) or count_named(chain(*rows)) != devices.total:
        return None
    whole, part = shape_of(op.operands[0]), shape_of(op.result)
    axes = [axis for axis in range(len(whole)) if whole[axis] != part[axis]]
    if len(axes) != 1 or 0 in whole:
        return None
    (axis,) = axes
    asked = on_each_device(op.operands[1 + axis], devices.replicas, devices.partitions)
    if asked is None:
        return None
    # A start is clamped so that the slice fits, which makes those of the other axes zero.
    starts = [min(max(start, 0), whole[axis] - part[axis]) for start in asked]
    groups = tuple(tuple(sorted(row, key=starts.__getitem__)) for row in rows)
    for group in groups:
        if len(group) * part[axis] != whole[axis]:
            return None
        if any(starts[device] != place * part[axis] for place, device in enumerate(group)):
            return None
    return _Cut(tuple(whole), axis, groups)


def _sliced(
    value: Value, model: Operation, steps: set[Operation], done: dict[Value, Value]
) -> Value:
    """What the slice `model` would take of `value`, computed from slices of its operands."""
    if value in done:
        return done[value]
    build, step = Builder(model), producer(value)
    whole, *starts = model.operands
    kind = shaped(value, shape_of(model.result))
    if not shape_of(value):  # A predicate or a bound for all elements.
        done[value] = value
    elif step is None or step not in steps:
        operands = [build.reshape(value, shape_of(whole)), *starts]
        done[value] = build.make(_SLICE, [kind], operands, unsharded_attributes(model)).result
    else:
        operands = [_sliced(operand, model, steps, done) for operand in step.operands]
        if step.name != _RESHAPE:
            operands = [build.make(step.name, [kind], operands, unsharded_attributes(step)).result]
        done[value] = operands[0]
    return done[value]
