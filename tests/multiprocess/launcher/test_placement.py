"""Which CPUs the launcher gives each rank."""

import math

import pytest

from plait.runtime.launcher import Binding
from plait.runtime.launcher.placement import Core, find_cores, place, threads_per_rank


def machine(folder, nodes, cores):
    """A sysfs tree numbered as on x86-64: all first hyperthreads, then all second ones."""
    for cpu in range(2 * cores):
        core = cpu % cores
        node = core * nodes // cores
        topology = folder / f"cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{core},{core + cores}\n")
        (topology / "physical_package_id").write_text(f"{node}\n")
        (topology.parent / f"node{node}").mkdir()
    return folder


@pytest.mark.parametrize(
    ("usable", "ranks", "bind", "expected"),
    [
        (range(8), 2, None, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (range(8), 3, None, [[0, 4], [1, 5], [2, 3, 6, 7]]),
        (range(8), 8, None, [[0], [4], [1], [5], [2], [6], [3], [7]]),
        (range(8), 9, None, None),
        (range(8), 2, Binding.NONE, None),
        ([1, 2, 5], 2, None, [[1, 5], [2]]),
        ([0, 1], 4, Binding.CORE, [[0], [0], [1], [1]]),
        (range(4), 4, Binding.NUMA, [[0, 1], [0, 1], [2, 3], [2, 3]]),
        (range(4), 1, Binding.NUMA, [[0, 1, 2, 3]]),
    ],
)
def test_placement_on_two_nodes_with_hyperthreads(tmp_path, usable, ranks, bind, expected):
    assert place(find_cores(usable, machine(tmp_path, 2, 4)), ranks, bind) == expected


def test_placement_without_sysfs(tmp_path):
    assert place(find_cores([3, 10, 2], tmp_path), 3, None) == [[2], [3], [10]]


@pytest.mark.parametrize(
    ("ranks", "quota", "threads"), [(3, math.inf, 2), (9, math.inf, 1), (2, 4.5, 2), (1, 0.5, 1)]
)
def test_threads_follow_physical_cores_and_the_quota(ranks, quota, threads):
    cores = [Core(0, 0, (cpu, cpu + 8)) for cpu in range(8)]
    assert threads_per_rank(cores, ranks, quota) == threads
