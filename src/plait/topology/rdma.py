"""This machine's RDMA devices, and which of them is nearest to each rank."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from plait.topology import discovery, sysfs

SYSFS = Path("/sys")

# The firmware's distances from a NUMA node to itself and, as a rule, to another.
_LOCAL, _REMOTE = 10, 20

_PCI_FUNCTION = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Device(NamedTuple):
    name: str
    driver: str  # "cxi" for Slingshot, and "rxe" for Soft-RoCE.
    node: int | None = None  # Its NUMA node.
    bridges: int = 0  # The PCIe ports between it and the processor.


def find_devices() -> list[Device]:
    found = []
    for kind in ("infiniband", "cxi"):
        for folder in sorted(_entries(SYSFS / "class" / kind)):
            place = (folder / "device").resolve()
            driver = "cxi" if kind == "cxi" else (place / "driver").resolve().name
            node = sysfs.read(place / "numa_node")
            functions = sum(bool(_PCI_FUNCTION.fullmatch(part)) for part in place.parts)
            found.append(
                Device(
                    folder.name,
                    "rxe" if sysfs.read(folder / "node_desc") == "rxe" else driver,
                    int(node) if node.isdecimal() else None,
                    max(functions - 1, 0),
                )
            )
    return found


def assign(devices: Sequence[Device], cores: Sequence[Collection[int]]) -> list[Device]:
    """A device for each of a machine's ranks, given the cores that each may run on.

    Of the devices at the least NUMA distance, a rank takes one that the fewest ranks have: sharing
    a link costs more than a PCIe bridge does. Ranks with the least choice go first.
    """
    system = SYSFS / "devices/system"
    nodes = discovery.numa_nodes(system)
    distances = {
        node: dict(zip(nodes, map(int, re.findall(r"[0-9]+", row)), strict=False))
        for node in nodes
        for row in [sysfs.read(system / f"node/node{node}/distance")]
    }
    choices = []
    for allowed in map(frozenset, cores):
        own = [node for node in nodes if allowed.intersection(nodes[node])]
        scores = [_distance(own, each.node, distances) for each in devices]
        choices.append(
            [d for d, score in zip(devices, scores, strict=True) if score == min(scores)]
        )
    users: Counter[Device] = Counter()
    chosen = {}
    for rank in sorted(range(len(cores)), key=lambda rank: len(choices[rank])):
        chosen[rank] = min(choices[rank], key=lambda each: (users[each], each.bridges))
        users[chosen[rank]] += 1
    return [chosen[rank] for rank in range(len(cores))]


def _distance(own: list[int], node: int | None, distances: Mapping[int, Mapping[int, int]]) -> int:
    """From the nearest of a rank's nodes. A device of unknown place counts as on another node."""
    if node is None:
        return _REMOTE
    usual = {each: _LOCAL if each == node else _REMOTE for each in own}
    return min((distances[each].get(node, usual[each]) for each in own), default=_REMOTE)


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
