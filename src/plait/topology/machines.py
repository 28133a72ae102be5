"""From a tree of PCI devices, and the faster links beside it, to a topology."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Literal

from plait._util.units import bandwidth_text, seconds_text
from plait.topology import speeds
from plait.topology.links import Link, check_size
from plait.topology.placement import Topology
from plait.topology.shapes import LATENCY


@dataclass(eq=False)
class Device:
    """`bandwidth` is towards its parent, or from a CPU to each other. A NIC's `port` faces out."""

    kind: Literal["cpu", "bridge", "gpu", "nic", "nvswitch"]
    name: str
    bandwidth: float = 0.0
    children: list["Device"] = field(default_factory=list)
    port: float = 0.0


class Machine:
    def __init__(self) -> None:
        self.hosts: list[list[Device]] = []  # The CPUs of each.
        self._fast: dict[tuple[Device, Device], float] = {}
        self._assumptions: dict[str, None] = {}

    def assume(self, sentence: str) -> None:
        self._assumptions[sentence] = None

    def link(self, source: Device, target: Device, bandwidth: float) -> None:
        """Add to the links beside the tree. One that ends at no GPU also leads back."""
        for ends in [(source, target), (target, source)][: 1 + (target.kind != "gpu")]:
            self._fast[ends] = self._fast.get(ends, 0.0) + bandwidth

    def add_host(self, devices: Sequence[Device], path: Callable[[int, int], str]) -> None:
        """`path` gives what `nvidia-smi` calls the path from one of `devices` to a later one."""
        self.hosts.append(cpus := _pci_trees(devices, path))
        if len(cpus) > 1:
            rate = bandwidth_text(speeds.AMD_SOCKETS)
            self.assume(f"Each pair of NUMA nodes has a link of {rate}.")

    def topology(self, name: str, gpus: Sequence[Device]) -> Topology:
        """The ranks are `gpus`, in order."""
        check_size(name, len(gpus), len(self._fast) + sum(len(c) ** 2 for c in self.hosts))
        wires: dict[tuple[Device, Device], float] = {}
        places: dict[Device, tuple[int, int]] = {}
        for host, cpus in enumerate(self.hosts):
            wires |= {(a, b): a.bandwidth for a, b in permutations(cpus, 2)}
            for node, cpu in enumerate(cpus):
                self._simplify(cpu)
                pending = [cpu]
                while pending:
                    parent = pending.pop()
                    places[parent] = host, node
                    pending += reversed(parent.children)
                    for child in parent.children:
                        wires[parent, child] = wires[child, parent] = child.bandwidth
        wires |= {ends: max(fast, wires.get(ends, 0.0)) for ends, fast in self._fast.items()}

        devices = list(dict.fromkeys([*gpus, *places, *(target for _, target in wires)]))
        number, names = {device: k for k, device in enumerate(devices)}, _distinct(devices)
        links = (
            Link(number[a], number[b], LATENCY / (1 if a.kind == b.kind == "gpu" else 2), bandwidth)
            for (a, b), bandwidth in wires.items()
        )
        self.assume(
            f"No latency is given, so a link between GPUs takes {seconds_text(LATENCY)}, "
            "and any other half of that."
        )
        return Topology(
            tuple(places[gpu][0] for gpu in gpus),
            nodes=tuple(places[gpu][1] for gpu in gpus),
            name=name,
            links=tuple(sorted(links)),
            switches=names[len(gpus) :],
            labels=names[: len(gpus)],
            assumptions=tuple(self._assumptions),
            nics=tuple((number[nic], nic.port) for nic in devices if nic.kind == "nic"),
        )

    def _simplify(self, parent: Device) -> None:
        """A bridge to one device is just a link. Routes would use only one of a bridge's NICs."""
        kept = []
        for child in parent.children:
            self._simplify(child)
            if child.kind != "bridge" or len(child.children) > 1:
                kept.append(child)
            elif child.children:
                kept.append(only := child.children[0])
                only.bandwidth = min(only.bandwidth, child.bandwidth)
                only.port = min(only.port, only.bandwidth)
        if len(nics := [child for child in kept if child.kind == "nic"]) > 1:
            self.assume("NICs side by side act as one, with the sum of their bandwidths.")
            kept = [child for child in kept if child.kind != "nic"]
            name = nics[0].name + (f"+{nics[1].name}" if len(nics) == 2 else f"..{nics[-1].name}")
            inward, outward = sum(n.bandwidth for n in nics), sum(n.port for n in nics)
            kept.append(Device("nic", name, inward, port=outward))
        parent.children = kept


def groups(members: Sequence[int], joined: Callable[[int, int], bool]) -> Iterator[list[int]]:
    left = list(members)
    while left:
        group = [left.pop(0)]
        for member in group:
            near = {other for other in left if joined(min(member, other), max(member, other))}
            group += near
            left = [other for other in left if other not in near]
        yield sorted(group)


def _pci_trees(devices: Sequence[Device], path: Callable[[int, int], str]) -> list[Device]:
    """The CPUs above `devices`.

    Devices are below one switch (PIX), one tree of switches (PXB) or one CPU (PHB, NODE).
    """

    def below(members: list[int], levels: tuple[str, ...]) -> list[Device]:
        if not levels:
            return [devices[member] for member in members]
        return [
            Device(
                "bridge",
                f"{levels[-1]}{group[0]}",
                max(devices[member].bandwidth for member in group),
                below(group, levels[:-1]),
            )
            for group in groups(members, lambda a, b: path(a, b) in levels)
        ]

    nodes = groups(range(len(devices)), lambda a, b: path(a, b) in ("PIX", "PXB", "PHB", "NODE"))
    return [
        Device("cpu", f"CPU{node}", speeds.AMD_SOCKETS, below(group, ("PIX", "PXB")))
        for node, group in enumerate(nodes)
    ]


def _distinct(devices: Sequence[Device]) -> tuple[str, ...]:
    counts = Counter(device.name for device in devices)
    return tuple(d.name + (f"@{k}" if counts[d.name] > 1 else "") for k, d in enumerate(devices))
