"""NVLink, NVSwitch and PCIe, from NVML."""

import ctypes
from collections.abc import Sequence
from importlib import import_module
from itertools import permutations
from typing import Any

from plait._util.units import bandwidth_text
from plait.topology import speeds
from plait.topology.gpus.facts import Assume, Gpu, Library, address

LIBRARY, LINK = "NVML", "NVLink"

# From nvml.h, since older packages lack some of their names.
_MEMORY_CLOCK = 2
_REMOTE_SWITCH, _REMOTE_UNKNOWN = 2, 0xFF
_COMMON_SPEED, _LINK_SPEED, _LINK_STATE = 90, 164, 165
_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}

_PAYLOAD = speeds.USUAL_NVLINK / 25e9  # NCCL's figure, for a link whose line rate is 25 GB/s.


def has_driver() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def read(buses: Sequence[str] | None, assume: Assume) -> dict[str, Gpu]:
    """Those of `buses` that it sees, or with None all GPUs."""
    nvml = Library(import_module("pynvml"))
    nvml.module.nvmlInit()
    try:
        handles = _handles(nvml, buses)
        gpus = {bus: _gpu(nvml, handle, assume) for bus, handle in handles.items()}
        for a, b in permutations(handles, 2):
            level = nvml.ask("nvmlDeviceGetTopologyCommonAncestor", handles[a], handles[b])
            if level in _PATHS:
                gpus[a].paths[b] = _PATHS[level]
        return gpus
    finally:
        nvml.ask("nvmlShutdown")  # NVML counts its users, so others in this process keep it.


def _handles(nvml: Library, buses: Sequence[str] | None) -> dict[str, Any]:
    if buses is not None:
        found = {bus: nvml.ask("nvmlDeviceGetHandleByPciBusId", bus) for bus in buses}
        return {bus: handle for bus, handle in found.items() if handle is not None}
    indices = range(nvml.ask("nvmlDeviceGetCount") or 0)
    handles = (nvml.ask("nvmlDeviceGetHandleByIndex", index) for index in indices)
    return {
        bus: handle
        for handle in handles
        if handle is not None and (bus := _address(nvml.ask("nvmlDeviceGetPciInfo", handle)))
    }


def _address(pci: Any) -> str:
    try:
        return "" if pci is None else address(pci.busId)
    except UnicodeDecodeError:  # For a device that it cannot see, NVML may leave any bytes.
        return ""


def _gpu(nvml: Library, handle: Any, assume: Assume) -> Gpu:
    def number(function: str, *arguments: int) -> int:
        return nvml.ask(function, handle, *arguments) or 0

    # The highest and not the current, since an idle GPU slows its link and its memory down.
    generation = number("nvmlDeviceGetMaxPcieLinkGeneration")
    megahertz = number("nvmlDeviceGetMaxClockInfo", _MEMORY_CLOCK)
    gpu = Gpu(
        model=nvml.ask("nvmlDeviceGetName", handle) or "",
        pcie=speeds.pcie(generation, number("nvmlDeviceGetMaxPcieLinkWidth")),
        # Memory transfers on both edges of its clock.
        memory=2e6 * megahertz * number("nvmlDeviceGetMemoryBusWidth") / 8,
    )
    for link in range(nvml.module.NVML_NVLINK_MAX_LINKS):
        if number("nvmlDeviceGetNvLinkState", link) or _field(nvml, handle, _LINK_STATE, link) == 1:
            _add_nvlink(nvml, handle, link, gpu, assume)
    return gpu


def _add_nvlink(nvml: Library, handle: Any, link: int, gpu: Gpu, assume: Assume) -> None:
    kind = nvml.ask("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
    pci = nvml.ask("nvmlDeviceGetNvLinkRemotePciInfo", handle, link)
    peer = _address(pci)
    if kind in (None, _REMOTE_UNKNOWN) and pci is not None and not peer:
        # NCCL does the same: a virtual machine is given the GPUs of a board without its switches.
        assume("An NVLink to a device that has no PCI address leads to an NVSwitch.")
        kind = _REMOTE_SWITCH
    if kind == _REMOTE_SWITCH:
        gpu.switched += _nvlink_speed(nvml, handle, link, assume)
    elif peer:
        gpu.peers[peer] = gpu.peers.get(peer, 0.0) + _nvlink_speed(nvml, handle, link, assume)
    else:
        assume("NVML does not say where some NVLinks lead, so they are left out.")


def _nvlink_speed(nvml: Library, handle: Any, link: int, assume: Assume) -> float:
    megabytes = _field(nvml, handle, _LINK_SPEED, link) or _field(nvml, handle, _COMMON_SPEED, 0)
    if megabytes:
        assume(f"An NVLink carries {_PAYLOAD:.0%} of its line rate.")
        return megabytes * 1e6 * _PAYLOAD
    major, minor = nvml.ask("nvmlDeviceGetCudaComputeCapability", handle) or (0, 0)
    rate = speeds.nvlink(10 * major + minor)
    assume(f"NVML gives no speed for an NVLink, so one carries {bandwidth_text(rate)} each way.")
    return rate


def _field(nvml: Library, handle: Any, field: int, link: int) -> int:
    values = nvml.ask("nvmlDeviceGetFieldValues", handle, [(field, link)])
    # The call succeeds even if the field is not supported, and the value is then undefined.
    return int(values[0].value.uiVal) if values and values[0].nvmlReturn == 0 else 0
