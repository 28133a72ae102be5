"""Which processes a collective joins.

The specification puts a process at each pair of a replica and a partition. What the numbers in a
collective count depends on its kind, its channel and `use_global_device_ids`.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from plait.graph.stablehlo.editing import Operation, ancestors, attribute, body

ALL_REDUCE = "stablehlo.all_reduce"
ALL_GATHER = "stablehlo.all_gather"
REDUCE_SCATTER = "stablehlo.reduce_scatter"
ALL_TO_ALL = "stablehlo.all_to_all"
PERMUTE = "stablehlo.collective_permute"
BROADCAST = "stablehlo.collective_broadcast"
COLLECTIVES = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE, BROADCAST)

Rows = list[list[int]]


class Ids(Enum):
    REPLICAS = "replicas"  # Each partition has the groups for itself.
    PARTITIONS = "partitions"  # Each replica has.
    WHOLE_REPLICAS = "replicas with all their partitions"
    DEVICES = "devices"  # replica * partitions + partition


def ids_of(op: Operation) -> Ids:
    channel = attribute(op, "channel_handle")
    if channel is None or stablehlo.ChannelHandle(channel).handle <= 0:
        return Ids.REPLICAS
    if op.name in (ALL_TO_ALL, PERMUTE, BROADCAST):
        return Ids.PARTITIONS
    return Ids.DEVICES if "use_global_device_ids" in op.attributes else Ids.WHOLE_REPLICAS


def listed_rows(op: Operation) -> Rows | None:
    """The groups without their padding, or a permutation's pairs. None if a mesh gives them."""
    table = attribute(op, "source_target_pairs" if op.name == PERMUTE else "replica_groups")
    if not isinstance(table, ir.DenseIntElementsAttr):
        return None
    rows = [[each for each in row if each != -1] for row in array_of(table).tolist()]
    return [row for row in rows if row]


def count_named(ids: Iterable[int]) -> int | None:
    """How many ids there are, if they are all those from zero up, and each comes once."""
    ordered = sorted(ids)
    return len(ordered) if ordered == list(range(len(ordered))) else None


def array_of(table: Any) -> np.ndarray[Any, Any]:
    """Element by element, since a splat holds only one. They are Python's integers."""
    return np.array(list(table), object).reshape(table.type.shape)


def mesh_groups(op: Operation) -> tuple[int, int] | None:
    """For groups along axes of a mesh: the size of each, and of the mesh. None if unclear."""
    given = attribute(op, "replica_groups")
    if given is None or not stablehlo.ReplicaGroupMeshAxesAttr.isinstance(given):
        return None
    groups: Any = stablehlo.ReplicaGroupMeshAxesAttr(given)
    if (sizes := mesh_axes(groups.mesh, op)) is None:
        return None
    size = 1
    for each in groups.axes:
        if not stablehlo.AxisRefAttr.isinstance(each):
            return None
        axis: Any = stablehlo.AxisRefAttr(each)
        if axis.name not in sizes:
            return None
        part = axis.sub_axis_info
        size *= sizes[axis.name] if part is None else stablehlo.SubAxisInfoAttr(part).size
    return size, math.prod(sizes.values())


def mesh_axes(mesh: Any, user: Operation) -> dict[str, int] | None:
    """The sizes of a mesh, given in place, by its symbol or by the operation that defines it."""
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        module = next(op for op in ancestors(user) if op.name == "builtin.module")
        name = ir.StringAttr.get(mesh.value)
        named = (op for op in body(module) if op.name == "sdy.mesh")
        found = next((op for op in named if attribute(op, "sym_name") == name), None)
        return mesh_axes(found, user)
    if isinstance(mesh, Operation):
        if (plain := attribute(mesh, "stablehlo.mesh")) is None or "mesh" in mesh.attributes:
            return mesh_axes(attribute(mesh, "mesh"), user)
        with suppress(KeyError, TypeError, AttributeError):  # Nothing has verified this form.
            return {axis["name"].value: axis["size"].value for axis in plain["axes"]}
        return None
    for dialect in (sdy, stablehlo):
        if mesh is not None and dialect.MeshAttr.isinstance(mesh):
            axes = map(dialect.MeshAxisAttr, dialect.MeshAttr(mesh).axes)
            return {axis.name: axis.size for axis in axes}
    return None
