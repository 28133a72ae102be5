"""What this process can find out about its machine."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from plait.topology import containers, interfaces, sysfs

_CGROUPS = Path("/sys/fs/cgroup")
_SYSTEM = Path("/sys/devices/system")


class Cache(NamedTuple):
    level: int
    bytes: int
    cores: list[int]  # Those that share it.


def machine_id() -> str:
    """The same for all processes under one kernel, whatever their container or host name."""
    return sysfs.read(Path("/proc/sys/kernel/random/boot_id")) or os.uname().nodename


def network_id() -> str:
    """On one machine, the same for processes that share a loopback interface."""
    try:
        return os.readlink("/proc/self/ns/net")
    except OSError:
        return os.uname().nodename


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def core_quota(root: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that control groups grant: the tightest limit above the process."""
    quota = math.inf
    for line in sysfs.read(membership).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            # A missing file, "max" and a quota of -1 all mean that this level sets no limit.
            with suppress(OSError, ValueError, ZeroDivisionError):
                if controllers:
                    folder = root / "cpu" / level
                    time = (folder / "cpu.cfs_quota_us").read_text()
                    period = (folder / "cpu.cfs_period_us").read_text()
                else:
                    time, period = (root / level / "cpu.max").read_text().split()
                if int(time) > 0:
                    quota = min(quota, int(time) / int(period))
    return quota


def ranks_per_core(cores: list[list[int]], quota: float) -> float:
    """Ranks for each usable core, given the allowed cores of every rank on one machine."""
    masks = [frozenset(allowed) for allowed in cores]
    worst = len(masks) / max(quota, 1.0)
    # Two ranks bound to one core are crowded however many cores the other ranks have.
    for pool in {*masks, frozenset[int]().union(*masks)}:
        worst = max(worst, sum(mask <= pool for mask in masks) / len(pool))
    return worst


def numa_nodes(system: Path = _SYSTEM) -> dict[int, list[int]]:
    """The cores of each node. A kernel without NUMA has the one node 0."""
    folders = sysfs.numbered(system / "node", "node")
    nodes = {node: sysfs.cpu_list(folder / "cpulist") for node, folder in folders.items()}
    return nodes or {0: sysfs.cpu_list(system / "cpu/online") or allowed_cores()}


def numa_node(system: Path = _SYSTEM) -> int:
    """The node that all of this process's allowed cores are on, or -1."""
    allowed = set(allowed_cores())
    return next((node for node, cores in numa_nodes(system).items() if allowed <= set(cores)), -1)


def caches(system: Path = _SYSTEM) -> list[Cache]:
    """The data caches of this process's first core, from the nearest."""
    found = []
    for folder in sysfs.numbered(system / f"cpu/cpu{allowed_cores()[0]}/cache", "index").values():
        level, size = sysfs.size(folder / "level"), sysfs.size(folder / "size")
        if level and size and sysfs.read(folder / "type") != "Instruction":
            found.append(Cache(level, size, sysfs.cpu_list(folder / "shared_cpu_list")))
    return sorted(found)


def cache_bytes(level: int, system: Path = _SYSTEM) -> int | None:
    return next((cache.bytes for cache in caches(system) if cache.level == level), None)


def processor(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """The model's name. Arm's kernel gives none, only the numbers of the maker and the design."""
    fields = {}
    # The kernel writes this file as it is read, so stop after the first of perhaps 256 cores.
    with suppress(OSError), cpuinfo.open(errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    numbers = [fields[name] for name in ("CPU implementer", "CPU part") if name in fields]
    return fields.get("model name") or " ".join([os.uname().machine, *numbers])


def describe() -> dict[str, Any]:
    """All of the above, as JSON can hold it. Speeds are in bits a second, and a quota in cores."""
    container, quota = containers.find(), core_quota()
    return {
        "host_name": os.uname().nodename,
        "machine": machine_id(),
        "processor": processor(),
        "container": container._asdict() if container else None,
        "namespaces": containers.namespaces(),
        "numa_nodes": [{"node": node, "cores": cores} for node, cores in numa_nodes().items()],
        "numa_node": numa_node(),
        "caches": [cache._asdict() for cache in caches()],
        "cores": allowed_cores(),
        "quota": quota if math.isfinite(quota) else None,
        "interfaces": [interface._asdict() for interface in interfaces.find_all()],
    }
