"""Which CPUs each rank may use, and how many threads it should start."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from plait.runtime.pinning import Binding

T = TypeVar("T")


class Core(NamedTuple):
    """A physical core, with those of its hyperthreads that may be used. Sorts by place."""

    node: int
    package: int
    cpus: tuple[int, ...]


def find_cores(cpus: Iterable[int], sysfs: Path = Path("/sys/devices/system/cpu")) -> list[Core]:
    """Group CPUs into cores. Where the kernel doesn't say, each is a core of its own."""
    cores: dict[tuple[int, int, str], list[int]] = {}
    for cpu in sorted(cpus):
        folder = sysfs / f"cpu{cpu}"
        node = min((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        package = int(_read(folder / "topology/physical_package_id") or 0)
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        cores.setdefault((node, package, siblings), []).append(cpu)
    return sorted(Core(node, package, tuple(own)) for (node, package, _), own in cores.items())


def place(cores: Sequence[Core], ranks: int, bind: Binding | None) -> list[list[int]] | None:
    """Each rank's CPUs, or None to leave them to the scheduler."""
    cpus = [cpu for core in cores for cpu in core.cpus]
    if bind is Binding.NONE or (bind is None and ranks > len(cpus)):
        return None
    groups: list[Sequence[int]]
    if bind is Binding.NUMA:
        nodes = sorted({core.node for core in cores})
        groups = [[cpu for core in cores if core.node == n for cpu in core.cpus] for n in nodes]
    elif ranks <= len(cores):
        groups = [core.cpus for core in cores]
    else:
        groups = [[cpu] for cpu in cpus]
    return [sorted(cpu for group in share for cpu in group) for share in _split(groups, ranks)]


def threads_per_rank(cores: Sequence[Core], ranks: int, quota: float) -> int:
    """The same for every rank, because a job runs at the pace of its slowest."""
    return max(int(min(len(cores), quota)) // ranks, 1)


def _split(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Consecutive runs that differ in length by at most one. If too few, neighbours share one."""
    starts = [part * len(items) // parts for part in range(parts + 1)]
    return [items[starts[i] : max(starts[i + 1], starts[i] + 1)] for i in range(parts)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
