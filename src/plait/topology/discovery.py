"""What this process can find out about its machine."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def machine_id() -> str:
    """The same for all processes under one kernel, whatever their container or host name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return os.uname().nodename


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
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return math.inf
    quota = math.inf
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            # A missing file, "max" and a quota of -1 all mean that this level sets no limit.
            with suppress(OSError, ValueError):
                if controllers:
                    folder = root / "cpu" / level
                    time = (folder / "cpu.cfs_quota_us").read_text()
                    period = (folder / "cpu.cfs_period_us").read_text()
                else:
                    time, period = (root / level / "cpu.max").read_text().split()
                if int(time) > 0:
                    quota = min(quota, int(time) / int(period))
    return quota


def crowding(cores: list[list[int]], quota: float) -> float:
    """Ranks for each usable core, given the allowed cores of every rank on one machine."""
    masks = [frozenset(allowed) for allowed in cores]
    worst = len(masks) / max(quota, 1.0)
    # Two ranks bound to one core are crowded however many cores the other ranks have.
    for pool in {*masks, frozenset[int]().union(*masks)}:
        worst = max(worst, sum(mask <= pool for mask in masks) / len(pool))
    return max(worst, 1.0)
