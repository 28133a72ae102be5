"""From what a library says about each GPU, with all its gaps, to a topology."""

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import Any, Protocol

from plait._util.text import counted
from plait._util.units import bandwidth_text
from plait.topology import speeds
from plait.topology.gpus import amd, nvidia
from plait.topology.gpus.facts import Assume, Gpu, address
from plait.topology.machines import Device, Machine
from plait.topology.placement import Topology

_USUAL_MEMORY = 1e12  # Between a graphics card's GDDR and a data centre's HBM.


class _Vendor(Protocol):
    LIBRARY: str
    LINK: str

    def has_driver(self) -> bool: ...
    def read(self, buses: Sequence[str] | None, assume: Assume) -> dict[str, Gpu]: ...


_VENDORS: dict[str, _Vendor] = {"nvidia": nvidia, "amd": amd}


def discover_gpus(vendor: str, buses: Sequence[str]) -> Topology:
    """What joins the ranks of one host, where rank r has the GPU at the PCI address `buses[r]`.

    `vendor` is "nvidia" or "amd". Ranks may share a GPU, and each can reach every other directly.
    It does not fail: what the library cannot tell is typical PCIe, and listed in `assumptions`.
    Processes may see different GPUs, so ranks that must agree should share one rank's answer.
    """
    machine, buses = Machine(), [address(bus) or bus for bus in buses]
    seen = _read(vendor, list(dict.fromkeys(buses)), machine)
    return _topology(vendor, buses, seen, machine)


def describe() -> list[dict[str, Any]]:
    """Each vendor's GPUs, if it has any here, as JSON can hold them. Speeds are bits a second."""
    found = []
    for vendor, library in _VENDORS.items():
        machine = Machine()
        # Looking for the driver spares a host without GPUs the import of a large package.
        if not library.has_driver() or not (seen := _read(vendor, None, machine)):
            continue
        topology = _topology(vendor, list(seen), seen, machine)
        name = topology.vertex_name
        devices = [
            {"name": name(rank), "bus": bus, "model": gpu.model}
            for rank, (bus, gpu) in enumerate(seen.items())
        ]
        links = [
            {"between": [name(link.source), name(link.target)], "speed": 8 * link.bandwidth}
            for link in topology.links or ()
            if link.source < link.target
        ]
        found.append(
            {
                "vendor": vendor,
                "summary": topology.name,
                "devices": devices,
                "links": links,
                "assumptions": list(topology.assumptions),
            }
        )
    return found


def _read(vendor: str, buses: list[str] | None, machine: Machine) -> dict[str, Gpu]:
    if not (library := _VENDORS.get(vendor)):
        machine.assume(f"Plait knows no library for {vendor!r}, so the GPUs are on PCIe.")
        return {}
    try:
        seen = library.read(buses, machine.assume)
    except Exception as error:  # Even the import fails in many ways, such as with a KeyError.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        machine.assume(f"{library.LIBRARY} cannot be used ({cause}), so the GPUs are on PCIe.")
        return {}
    if unseen := [bus for bus in buses or () if bus not in seen]:
        machine.assume(
            f"{library.LIBRARY} does not see {', '.join(unseen)}. Such a GPU is on PCIe, "
            "unless another reports a link to it."
        )
    return seen


def _topology(vendor: str, buses: list[str], seen: dict[str, Gpu], machine: Machine) -> Topology:
    gpus = {bus: seen.get(bus, Gpu()) for bus in buses}
    names = {bus: f"GPU{number}" for number, bus in enumerate(gpus)}
    ranks = [Device("gpu", names[bus], gpus[bus].pcie or speeds.USUAL_PCIE) for bus in buses]
    _add_pcie(machine, ranks, buses, gpus)

    nvswitch = Device("nvswitch", "NVSwitch")
    for rank, bus in zip(ranks, buses, strict=True):
        if gpus[bus].switched:
            machine.assume("All NVSwitches act as one that never blocks.")
            machine.link(rank, nvswitch, gpus[bus].switched)
    for (source, a), (target, b) in permutations(zip(ranks, buses, strict=True), 2):
        if a == b:
            machine.assume("Ranks that share a GPU each have all of its links, at full speed.")
            if not gpus[a].memory:
                machine.assume(f"A GPU's memory carries {bandwidth_text(_USUAL_MEMORY)}.")
            machine.link(source, target, gpus[a].memory or _USUAL_MEMORY)
        elif bandwidth := _direct(gpus, a, b):
            machine.link(source, target, bandwidth)
    return machine.topology(_name(vendor, gpus), ranks)


def _direct(gpus: dict[str, Gpu], a: str, b: str) -> float:
    """Either end may be the only one that the library sees."""
    return max(gpus[a].peers.get(b, 0.0), gpus[b].peers.get(a, 0.0))


def _add_pcie(
    machine: Machine, ranks: list[Device], buses: list[str], gpus: dict[str, Gpu]
) -> None:
    if not all(gpu.pcie for gpu in gpus.values()):
        rate = bandwidth_text(speeds.USUAL_PCIE)
        machine.assume(f"A PCIe link of unknown speed carries {rate}: 16 lanes of PCIe 4.0.")
    # A GPU whose place is unknown would otherwise join all the CPUs that are known to be apart.
    anchor = next((bus for bus, gpu in gpus.items() if gpu.paths), "")
    if any(b not in gpus[a].paths for a, b in combinations(gpus, 2)):
        machine.assume("A GPU whose place in the PCI tree is unknown is below the first CPU.")

    def path(first: int, second: int) -> str:
        a, b = (bus if gpus[bus].paths else anchor for bus in (buses[first], buses[second]))
        if a == b:
            return "NODE"
        known = gpus[a].paths.get(b, "NODE")
        return known if known == "SYS" or (a, b) == (buses[first], buses[second]) else "NODE"

    machine.add_host(ranks, path)


def _name(vendor: str, gpus: dict[str, Gpu]) -> str:
    def kind(a: str, b: str) -> str:
        if gpus[a].switched and gpus[b].switched:
            return "NVSwitch"
        return _VENDORS[vendor].LINK if _direct(gpus, a, b) else "PCIe"

    kinds = {kind(a, b) for a, b in combinations(gpus, 2)}
    joined = " and ".join(sorted(kinds, key=lambda each: (each == "PCIe", each)))
    return counted(len(gpus), "GPU") + (f" on {joined}" if kinds else "")
