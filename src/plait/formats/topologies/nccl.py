"""What NCCL's and RCCL's topology XML means: CPUs, the PCI trees below them, NVLinks and xGMI."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, NoReturn

from plait._util.text import printable
from plait._util.units import bandwidth_text
from plait.formats.topologies.xml import Element
from plait.topology import Topology, speeds
from plait.topology.machines import Device, Machine

# The starts of PCI class codes. AMD's MI300 is a "processing accelerator".
_GPU, _NIC, _CPU = ("0x03", "0x1200"), "0x02", "0x068001"
_PARENTS = {
    "cpu": ("system",),
    "pci": ("cpu", "pci"),
    "gpu": ("pci",),
    "nic": ("cpu", "pci"),
    "net": ("nic",),
    "nvlink": ("gpu",),
    "xgmi": ("gpu",),
    "c2c": ("gpu",),
}


class _Gpu(NamedTuple):
    host: int
    bus: str
    device: Device
    cpu: Device
    element: Element  # Its <gpu>, or without one its <pci>.


def read(root: Element, source: str) -> Topology:
    return _Reader(root, source).topology()


class _Reader:
    def __init__(self, root: Element, source: str) -> None:
        self._root, self._source, self._machine = root, source, Machine()
        self._gpus: dict[tuple[int, str], _Gpu] = {}
        self._nics = 0
        elements = list(self._walk(root))
        gpus = [element for element in elements if element.tag == "gpu"]
        pcis = [element for element in elements if element.tag == "pci"]
        self._lists_gpus, self._lists_ranks = bool(gpus), any(gpu.get("rank") for gpu in gpus)
        self._omits_gpus = not gpus and not any(_class(pci).startswith(_GPU) for pci in pcis)
        self._fastest = max(map(self._stated_pcie, pcis), default=0) or 16 * speeds.PCIE_LANE[8]

    def topology(self) -> Topology:
        machine, hosts = self._machine, dict[str, int]()
        machine.assume("Bandwidths are those that NCCL and RCCL plan with, not measurements.")
        for element in self._root.all("cpu"):
            host = hosts.setdefault(element.get("host_hash"), len(hosts))
            if host == len(machine.hosts):
                machine.hosts.append([])
            model = (self._number(element, name, 0) for name in ("familyid", "modelid"))
            rate = speeds.between_cpus(
                element.get("arch").lower(), element.get("vendor").lower(), *model
            )
            cpu = Device(
                "cpu", f"CPU{self._number(element, 'numaid', len(machine.hosts[host]))}", rate
            )
            machine.hosts[host].append(cpu)
            cpu.children = self._children(element, host, cpu)
            if len(machine.hosts[host]) > 1:
                machine.assume(f"Each pair of NUMA nodes has a link of {bandwidth_text(rate)}.")
        if not self._gpus:
            self._fail(self._root, "this <system> has no GPU, nor a PCI switch that could hold one")
        gpus = self._in_order()
        self._add_fast_links(gpus)
        return machine.topology(self._source, [gpu.device for gpu in gpus])

    def _walk(self, parent: Element) -> Iterator[Element]:
        for child in parent.children:
            if child.tag not in _PARENTS:
                self._machine.assume(f"Each <{printable(child.tag[:40])}> is left out.")
                continue
            if parent.tag not in _PARENTS[child.tag]:
                places = " or ".join(f"<{tag}>" for tag in _PARENTS[child.tag])
                self._fail(child, f"a <{child.tag}> belongs directly inside a {places}")
            yield child
            yield from self._walk(child)

    def _children(self, parent: Element, host: int, cpu: Device) -> list[Device]:
        devices = [self._device(pci, host, cpu) for pci in parent.all("pci")]
        return [*filter(None, devices), *(self._nic([nic], 0.0) for nic in parent.all("nic"))]

    def _device(self, pci: Element, host: int, cpu: Device) -> Device | None:
        kind, gpus, below = _class(pci), pci.all("gpu"), pci.all("pci")
        if len(gpus) > 1:
            self._fail(gpus[1], "a second <gpu> in one <pci>: partitioned GPUs are not supported")
        if gpus or kind.startswith(_GPU):
            if self._lists_gpus and not (gpus and (gpus[0].get("rank") or not self._lists_ranks)):
                self._machine.assume("GPUs without a rank are left out.")
                return None
            return self._gpu(pci, host, cpu, self._pcie(pci))
        if pci.all("nic") or kind.startswith(_NIC):
            return self._nic(pci.all("nic"), self._pcie(pci))
        if not kind and not below:
            self._machine.assume("Devices without a class are NICs.")
            return self._nic([], self._pcie(pci))
        children = self._children(pci, host, cpu)
        if self._omits_gpus and any(not child.all("pci") for child in below):
            self._machine.assume(
                "The file lists no GPUs, so each PCI switch with devices holds one, "
                f"on a link of {bandwidth_text(self._fastest)}."
            )
            children.append(self._gpu(pci, host, cpu, self._fastest))
        name = f"PCI{printable(_bus(pci.get('busid'))[:20]).replace(':', '.')}"
        return Device("bridge", name, self._pcie(pci), children)

    def _gpu(self, pci: Element, host: int, cpu: Device, bandwidth: float) -> Device:
        if not (bus := _bus(pci.get("busid"))):
            self._fail(pci, "this <pci> lacks the attribute busid")
        if (host, bus) in self._gpus:
            self._fail(pci, f"a second GPU has the busid {bus[:40]!r}")
        device = Device("gpu", "", bandwidth)
        self._gpus[host, bus] = _Gpu(host, bus, device, cpu, (*pci.all("gpu"), pci)[0])
        return device

    def _nic(self, nics: list[Element], pcie: float) -> Device:
        """One that hangs on a CPU has no PCIe link."""
        nets = [net for nic in nics for net in nic.all("net")]
        ports = [self._number(net, "speed", 0) * 1e6 / 8 for net in nets]
        if any(port <= 0 for port in ports) or not (ports or pcie):
            self._machine.assume("A port without a speed carries 10 Gbit/s, as in NCCL.")
        port = sum(port if port > 0 else speeds.USUAL_PORT for port in ports)
        if pcie and not 0 < port <= pcie:
            which = "carries no more than" if port else "without a listed port is as fast as"
            self._machine.assume(f"A NIC {which} its PCIe link.")
            port = pcie
        name = printable(nets[0].get("name")[:40]) if nets else ""
        self._nics += 1
        port = port or speeds.USUAL_PORT
        return Device("nic", name or f"NIC{self._nics - 1}", pcie or port, port=port)

    def _in_order(self) -> list[_Gpu]:
        gpus = sorted(self._gpus.values(), key=lambda gpu: gpu[:2])
        if self._lists_ranks:
            ranks = {gpu.device: self._number(gpu.element, "rank") for gpu in gpus}
            gpus.sort(key=lambda gpu: ranks[gpu.device])
            for a, b in pairwise(gpus):
                if ranks[a.device] == ranks[b.device]:
                    self._fail(b.element, f"line {a.element.line} has rank {ranks[a.device]} too")
            if sorted(ranks.values()) != list(range(len(gpus))):
                self._machine.assume("The file's ranks keep their order, but count from 0.")
        else:
            self._machine.assume("No ranks are given, so they follow the order of PCI addresses.")
        for rank, gpu in enumerate(gpus):
            gpu.device.name = f"GPU{self._number(gpu.element, 'dev', rank)}"
        return gpus

    def _add_fast_links(self, gpus: list[_Gpu]) -> None:
        machine, nvswitch = self._machine, Device("nvswitch", "NVSwitch")
        links = [(gpu, link) for gpu in gpus for link in gpu.element.all("nvlink", "xgmi", "c2c")]
        for gpu, link in links:
            if (count := self._number(link, "count")) < 0:
                self._fail(link, f"count must not be negative, but is {count}")
            if link.tag == "c2c":
                what, rate = "C2C", self._number(link, "bw") * 1e6
            elif link.tag == "xgmi":
                what, rate = "xGMI", speeds.xgmi(gpu.element.get("gcn"))
            else:
                what, rate = "NVLink", speeds.nvlink(self._number(gpu.element, "sm", 0))
            kind, peer = (
                _class(link, "tclass"),
                self._gpus.get((gpu.host, _bus(link.get("target")))),
            )
            if link.tag == "c2c" or kind.startswith(_CPU):
                target = gpu.cpu
            elif kind and not kind.startswith(_GPU):
                machine.assume("All NVSwitches act as one, which never blocks.")
                target = nvswitch
            elif peer and peer is not gpu:
                target = peer.device
            else:
                end = "itself" if peer else "one that is not listed"
                machine.assume(f"{what} connections from a GPU to {end} are left out.")
                continue
            if count and rate > 0:
                machine.assume(f"One {what} connection carries {bandwidth_text(rate)} each way.")
                machine.link(gpu.device, target, count * rate)
        if not links and len(gpus) > 1:
            machine.assume(
                "The file lists no NVLink or xGMI, so the GPUs talk over PCIe alone. If the "
                "machine has such links, use the file that NCCL_TOPO_DUMP_FILE writes on it."
            )

    def _stated_pcie(self, pci: Element) -> float:
        rate = re.match(r"([0-9]{1,3}(?:\.[0-9])?)\s*GT/s", pci.get("link_speed"), re.IGNORECASE)
        if (width := self._number(pci, "link_width", 0)) < 0:
            self._fail(pci, f"link_width must not be negative, but is {width}")
        if rate and not width:
            self._machine.assume("A PCIe link without a width has 16 lanes, as in NCCL.")
        return speeds.PCIE_LANE.get(float(rate[1]), 0.0) * (width or 16) if rate else 0.0

    def _pcie(self, pci: Element) -> float:
        if not (rate := self._stated_pcie(pci)):
            rate = self._fastest
            self._machine.assume(f"A PCIe link of no known speed carries {bandwidth_text(rate)}.")
        return rate

    def _number(self, element: Element, name: str, default: int | None = None) -> int:
        if not (text := element.get(name)):
            if default is None:
                self._fail(element, f"this <{element.tag}> lacks the attribute {name}")
            return default
        if not re.fullmatch(r"(?i)[-+]?[0-9]{1,18}|0x[0-9a-f]{1,15}", text):
            self._fail(element, f"{name} must be a whole number, not {text[:40]!r}")
        return int(text, 16 if "x" in text.lower() else 10)

    def _fail(self, element: Element, problem: str) -> NoReturn:
        raise ValueError(f"{self._source}:{element.line}: {problem}")


def _class(element: Element, name: str = "class") -> str:
    return element.get(name).lower()


def _bus(text: str) -> str:
    """NVIDIA's tools write the domain with eight digits, and the kernel with four."""
    return re.sub("^0000(?=[0-9a-f]{4}:)", "", text.lower())
