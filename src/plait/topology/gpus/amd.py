"""xGMI and PCIe, from AMD SMI."""

import io
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from itertools import permutations
from typing import Any

from plait._util.units import bandwidth_text
from plait.topology import speeds
from plait.topology.gpus.facts import Assume, Gpu, Library, address

LIBRARY, LINK = "AMD SMI", "xGMI"

# By number, since in ROCm 6 AmdSmiLinkType has other values than amdsmi_topo_get_link_type gives.
_XGMI = 2
_PAYLOAD = speeds.xgmi("gfx942") / 64e9  # RCCL's figure, for a link whose line rate is 64 GB/s.


def has_driver() -> bool:
    return os.path.exists("/dev/kfd")


def read(buses: Sequence[str] | None, assume: Assume) -> dict[str, Gpu]:
    """Those of `buses` that it sees, or with None all GPUs."""
    with redirect_stdout(io.StringIO()):  # Without its C library, the package prints advice.
        smi = Library(import_module("amdsmi"))
    # AMD SMI does not count its users, so shutting it down would end another's use, like PyTorch's.
    if smi.ask("amdsmi_get_processor_handles"):
        return _read(smi, buses, assume)
    smi.module.amdsmi_init()
    try:
        return _read(smi, buses, assume)
    finally:
        smi.ask("amdsmi_shut_down")


def _read(smi: Library, buses: Sequence[str] | None, assume: Assume) -> dict[str, Gpu]:
    handles: dict[str, Any] = {}
    for handle in smi.module.amdsmi_get_processor_handles():
        if bus := address(smi.ask("amdsmi_get_gpu_device_bdf", handle) or ""):
            handles.setdefault(bus, handle)  # The partitions of a GPU may share its address.
    wanted = [bus for bus in handles if buses is None or bus in buses]
    gpus = {bus: _gpu(smi, bus, handles, wanted, assume) for bus in wanted}
    nodes = {bus: smi.ask("amdsmi_topo_get_numa_node_number", handles[bus]) for bus in wanted}
    for a, b in permutations(wanted, 2):
        if nodes[a] is not None and nodes[b] is not None:
            assume("AMD SMI does not show PCI switches, so each GPU has its own link to a CPU.")
            gpus[a].paths[b] = "NODE" if nodes[a] == nodes[b] else "SYS"
    return gpus


def _number(answer: Any, key: str) -> int:
    """AMD SMI writes "N/A" for a number that it lacks, and older versions lack the key."""
    value = (answer or {}).get(key)
    return value if isinstance(value, int) else 0


def _gpu(
    smi: Library, bus: str, handles: dict[str, Any], wanted: Sequence[str], assume: Assume
) -> Gpu:
    handle = handles[bus]
    asic = smi.ask("amdsmi_get_gpu_asic_info", handle) or {}
    pcie = (smi.ask("amdsmi_get_pcie_info", handle) or {}).get("pcie_static")
    gpu = Gpu(
        model=asic.get("market_name", "").removeprefix("N/A"),
        pcie=speeds.pcie(_number(pcie, "pcie_interface_version"), _number(pcie, "max_pcie_width")),
        memory=1e9 * _number(smi.ask("amdsmi_get_gpu_vram_info", handle), "vram_max_bandwidth"),
    )
    one_link = speeds.xgmi(str(asic.get("target_graphics_version")))
    rates = {peer: _xgmi_rate(smi, handle, handles[peer]) for peer in handles if peer != bus}
    for peer in wanted:
        if (rate := rates.get(peer)) is None:
            continue
        if rate:
            assume(f"xGMI carries {_PAYLOAD:.0%} of its line rate, or RCCL's figure for one link.")
            # Older kernels state 50 GB/s for a link, however fast it is.
            gpu.peers[peer] = max(rate * _PAYLOAD, one_link)
        elif any(rates.values()):
            assume("GPUs that xGMI joins only through others are as far apart as over PCIe.")
        else:
            assume(f"AMD SMI gives no speed for xGMI, so a pair has {bandwidth_text(one_link)}.")
            gpu.peers[peer] = one_link
    return gpu


def _xgmi_rate(smi: Library, source: Any, target: Any) -> float | None:
    """The line rate of a pair's links, each way, or None without xGMI.

    The kernel gives 0 for GPUs that are not adjacent, and for all of them before gfx90a.
    """
    if _number(smi.ask("amdsmi_topo_get_link_type", source, target), "type") != _XGMI:
        return None
    megabytes = smi.ask("amdsmi_get_minmax_bandwidth_between_processors", source, target)
    return 1e6 * _number(megabytes, "max_bandwidth")
