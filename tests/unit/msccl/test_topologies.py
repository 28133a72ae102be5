import subprocess
import sys

import pytest

from plait.msccl import topologies as t


def degrees(topology):
    return [sum(row) for row in topology.links]


def test_links_are_indexed_by_receiver_first():
    path = t.Topology("path", [[0, 0, 0], [3, 0, 0], [0, 2, 0]], [([0, 1], [1, 2], 4, "bus")])
    assert (path.link(0, 1), path.link(1, 0)) == (3, 0)
    assert (path.num_nodes(), path.nodes()) == (3, range(3))
    assert ([*path.sources(1)], [*path.destinations(1)]) == ([0], [2])
    assert [*path.bandwidth_constraints()] == [
        ([0], [1], 3, "0→1"),
        ([1], [2], 2, "1→2"),
        ([0, 1], [1, 2], 4, "bus"),
    ]

    back, plain = t.reverse_topology(path), t.binarize_topology(path)
    assert (back.name, back.link(1, 0), back.link(0, 1)) == ("Reversepath", 3, 0)
    assert back.switches == [([1, 2], [0, 1], 4, "bus_reversed")]
    assert (plain.links, plain.switches) == ([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [])


@pytest.mark.parametrize(
    ("topology", "name", "first_row", "totals"),
    [
        (t.fully_connected(num_nodes=3), "FullyConnected(n=3)", [0, 1, 1], [2] * 3),
        (t.ring(4), "Ring(n=4)", [0, 1, 0, 1], [2] * 4),
        (t.line(3), "Line(n=3)", [0, 1, 0], [1, 2, 1]),
        (t.star(4), "Star(n=4)", [0, 1, 1, 1], [3, 1, 1, 1]),
        (t.hub_and_spoke(3), "HubAndSpoke(n=3)", [0, 1, 1], [2] * 3),
        (t.mesh(3, 2), "Mesh(width=3,height=2)", [0, 1, 0, 1, 0, 0], [2, 3, 2] * 2),
        (t.torus(3, 2), "Torus(width=3,height=2)", [0, 1, 1, 1, 0, 0], [3] * 6),
        (t.dgx1(), "DGX1", [0, 2, 1, 1, 2, 0, 0, 0], [6] * 8),
        (t.dgx_a100(), "DGX_A100", [0] + [12] * 7, [84] * 8),
        (t.amd4(), "AMD4", [0, 1, 1, 0], [2] * 4),
        (t.amd8(), "AMD8", [0, 5, 6, 6, 5, 6, 5, 5], [38] * 8),
    ],
)
def test_standard_topologies(topology, name, first_row, totals):
    assert (topology.name, topology.links[0], degrees(topology)) == (name, first_row, totals)
    assert t.reverse_topology(topology).links == topology.links


def test_switches():
    assert t.star(3).switches == []
    assert t.star(3, non_blocking=False).switches == [
        ([0], [1, 2], 1, "to_points"),
        ([1, 2], [0], 1, "from_points"),
    ]
    assert t.hub_and_spoke(3).switches[2:4] == [
        ([1], [0, 2], 1, "node_1_out"),
        ([0, 2], [1], 1, "node_1_in"),
    ]


def test_copies_of_a_machine():
    local = t.Topology("pair", [[0, 0], [9, 0]], [([0], [1], 5, "bus")])
    wired = t.distributed_fully_connected(local_topology=local, num_copies=2, remote_bw=1)
    hub = t.distributed_hub_and_spoke(local_topology=local, num_copies=2, remote_bw=1)
    assert wired.links == hub.links == [[0, 0, 1, 1], [9, 0, 1, 1], [1, 1, 0, 0], [1, 1, 9, 0]]
    assert wired.switches == [([0], [1], 5, "copy_0_bus_local"), ([2], [3], 5, "copy_1_bus_local")]
    assert hub.switches[:2] == wired.switches
    assert hub.switches[-2:] == [
        ([2, 3], [0, 1], 1, "copy_1_out_remote"),
        ([0, 1], [2, 3], 1, "copy_1_in_remote"),
    ]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: t.Topology("t", [[0, 1], [1]]), "square matrix, but row 1 of 2 has length 1"),
        (lambda: t.Topology("t", [0, 1]), "list of rows"),
        (lambda: t.Topology("t", []), "at least one rank"),
        (lambda: t.Topology("t", [[0, -1], [1, 0]]), "row 0 .* has -1"),
        (lambda: t.Topology("t", [[0, 1], ["1", 0]]), "row 1 .* has '1'"),
        (lambda: t.Topology("t", [[[0]]]), r"row 0 .* has \[0\]"),
        (lambda: t.Topology("t", [[0]], [([0], [0], 0, "s")]), "s needs a positive bandwidth"),
        (lambda: t.Topology("t", [[0]], [([0], [1], 1, "s")]), "s has rank 1"),
        (lambda: t.ring(0), "must be positive"),
        (lambda: t.star(10**9), "too many ranks"),
        (lambda: t.distributed_fully_connected(t.ring(2), 0, 1), "num_copies"),
        (lambda: t.distributed_hub_and_spoke(t.ring(2), 2, 0), "positive bandwidth"),
    ],
)
def test_bad_input(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()


SMI = (
    "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \tNV12\tSYS\tPIX\t0-7\t0\t\tN/A\n"
    "GPU1\tNV12\t X \tNV2\tNODE\t0-7\t0\t\tN/A\n"
    "GPU2\tSYS\tNV2\t X \tSYS\t8-15\t1\t\tN/A\n"
    "NIC0\tPIX\tNODE\tSYS\t X \n"
    "\nLegend:\n\n  X    = Self\n  NV#  = A set of # NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"
)
SMI_LINKS = [[0, 12, 0], [12, 0, 2], [0, 2, 0]]


@pytest.mark.parametrize(
    "text",
    [
        SMI,
        SMI.expandtabs(),
        SMI.replace("\x1b", ""),
        SMI.replace("\n", "\r\n"),
        f"$ nvidia-smi topo -m\n{SMI.strip()}",
    ],
    ids=["tabs", "spaces", "no escapes", "returns", "prompt"],
)
def test_nvidia_smi_text(text):
    assert t.nvlink_only(nvidia_smi_topo=text).links == SMI_LINKS


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "not the output"),
        ("No devices were found", "not the output"),
        (SMI.partition("\n")[2], "not the output"),
        (SMI[: SMI.index("GPU2\tSYS")], "not the output"),
        (SMI[: SMI.index("NV2\t X")], "row GPU2 has nothing under GPU1"),
        (SMI.replace("NV12", "NV#"), "row GPU0 has 'NV#' under GPU1"),
    ],
    ids=range(6),
)
def test_unreadable_nvidia_smi_text(text, reason):
    with pytest.raises(ValueError, match=reason):
        t.nvlink_only(text)


def test_running_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"cannot run .*pass its output"):
        t.nvlink_only()

    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho no driver; exit 9\n")
    program.chmod(0o755)
    with pytest.raises(ValueError, match="no driver"):
        t.nvlink_only()

    program.write_text(f"#!/bin/sh\n[ \"$*\" = 'topo -m' ] && printf %s '{SMI}'\n")
    assert t.nvlink_only().links == SMI_LINKS


def test_the_modules_of_mscclangs_package_import():
    code = """
from plait.msccl.topologies.nvidia import *
from plait.msccl.topologies.topology import Topology
from plait.msccl.topologies import generic, hamiltonian_cycle
import plait.msccl.topologies.amd, plait.msccl.topologies.distributed
import plait.msccl.topologies.transformers as transformers
assert transformers.reverse_topology(plait.msccl.topologies.amd.amd4()).num_nodes() == 4
assert isinstance(dgx1(), Topology) and generic.ring(2)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
