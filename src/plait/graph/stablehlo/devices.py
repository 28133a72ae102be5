"""How many devices a module is for. What nobody has said is unknown, and never one."""

import math
from dataclasses import dataclass

from jaxlib.mlir import ir

from plait.graph.stablehlo.editing import Operation, ancestors, attribute, within
from plait.graph.stablehlo.groups import (
    COLLECTIVES,
    Ids,
    Rows,
    ids_of,
    listed_rows,
    mesh_axes,
    mesh_groups,
)


@dataclass(frozen=True)
class Devices:
    total: int | None = None
    replicas: int | None = None
    partitions: int | None = None

    def count(self, ids: Ids) -> int | None:
        if ids is Ids.DEVICES:
            return self.total
        return self.partitions if ids is Ids.PARTITIONS else self.replicas

    def rows(self, op: Operation) -> Rows | None:
        """The groups or pairs of `op`, in numbers of devices. None where that is not certain."""
        rows, ids, replicas, width = listed_rows(op), ids_of(op), self.replicas, self.partitions
        if not rows or not replicas or not width:
            return None
        if not all(0 <= each < (self.count(ids) or 0) for row in rows for each in row):
            return None
        if ids is Ids.DEVICES:
            return rows
        if ids is Ids.PARTITIONS:
            return [[r * width + p for p in row] for r in range(replicas) for row in rows]
        if ids is Ids.REPLICAS or width == 1:
            return [[r * width + p for r in row] for p in range(width) for row in rows]
        # XLA and the specification order such a group differently, unless it has one replica.
        if all(len(row) == 1 for row in rows):
            return [[r * width + p for p in range(width)] for (r,) in rows]
        return None


def devices_of(module: Operation, stated: int | None) -> Devices:
    """Raises if the module contradicts `stated`."""
    replicas, partitions = (_declared(module, name) for name in ("replicas", "partitions"))
    total = replicas * partitions if replicas and partitions else None
    least = max(_least(module), replicas or 1, partitions or 1)
    if stated is None:
        # A module that contradicts itself is not believed.
        return Devices() if total and total < least else Devices(total, replicas, partitions)
    if total not in (None, stated) or stated < least or stated % (replicas or partitions or 1):
        found = total or (f"at least {least}" if stated < least else f"a multiple of {least}")
        raise miscount(stated, found)
    if stated == 1:
        return Devices(1, 1, 1)
    if replicas:
        return Devices(stated, replicas, stated // replicas)
    return Devices(stated, stated // partitions, partitions) if partitions else Devices(stated)


def miscount(stated: int | None, found: object) -> ValueError:
    return ValueError(f"the number of devices is given as {stated}, but the module is for {found}")


def _declared(module: Operation, name: str) -> int | None:
    for op in (module, *ancestors(module)):
        if (count := attribute(op, f"mhlo.num_{name}")) is not None:
            return count.value if isinstance(count, ir.IntegerAttr) and count.value > 0 else None
    return None


def _least(module: Operation) -> int:
    """The devices that the module's own meshes and collectives imply."""
    least = 1
    for op in within(module, "sdy.mesh", *COLLECTIVES):
        if next(each for each in ancestors(op) if each.name == module.name) != module:
            continue
        if op.name == "sdy.mesh":
            least = max(least, math.prod((mesh_axes(op, op) or {}).values()))
        elif rows := listed_rows(op):
            least = max(least, 1 + max(map(max, rows)))
        elif sizes := mesh_groups(op):
            least = max(least, sizes[1])
    return least
