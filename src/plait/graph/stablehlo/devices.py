"""How many devices a module is for. What nobody has said is unknown, and never one."""

import math
import re
from collections.abc import Iterator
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

_MAX_LISTED = 1 << 20  # More devices than any machine has. A wrong count must not fill the memory.

# Shardings are read as text, since GSPMD's are strings and Shardy's travel in strings too.
_HOLDS_SHARDINGS = re.compile(r"sharding|^(arg_attrs|res_attrs|mesh|mhlo\.frontend_attributes)$")
_TILES = re.compile(r"\bdevices=\[([\d,]+)\]")
_AXES = re.compile(r"mesh<\[([^\]]*)\]")
_ONE_DEVICE = re.compile(r"(?:\bmaximal device=|mesh<\[\], device_ids=\[)(\d+)")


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
        if not rows or not replicas or not width or replicas * width > _MAX_LISTED:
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
    least = max(replicas or 1, partitions or 1, *_implied(module))
    if stated is None:
        # A module that contradicts itself is not believed.
        return Devices() if total and total < least else Devices(total, replicas, partitions)
    if total not in (None, stated):
        raise miscount(stated, total)
    if stated < least:
        raise miscount(stated, f"at least {least}")
    if stated % (factor := replicas or partitions or 1):
        raise miscount(stated, f"a multiple of {factor}")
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


def _implied(module: Operation) -> Iterator[int]:
    """Numbers of devices that the module's own meshes, shardings and collectives need."""
    foreign = {op for inner in within(module, module.name) for op in (inner, *within(inner))}
    for op in (module, *within(module)):
        if op in foreign:
            continue
        for name in op.attributes:
            if _HOLDS_SHARDINGS.search(name):
                yield from _sharded_over(str(op.attributes[name]))
        if op.name == "sdy.mesh":
            yield math.prod((mesh_axes(op, op) or {}).values())
        elif op.name in COLLECTIVES:
            if rows := listed_rows(op):
                yield 1 + max(map(max, rows))
            elif sizes := mesh_groups(op):
                yield sizes[1]


def _sharded_over(text: str) -> Iterator[int]:
    for tiles in _TILES.findall(text):
        yield math.prod(map(int, re.findall(r"\d+", tiles)))
    for axes in _AXES.findall(text):
        yield math.prod(map(int, re.findall(r"=(\d+)(?:,|$)", axes)))
    for device in _ONE_DEVICE.findall(text):
        yield 1 + int(device)
