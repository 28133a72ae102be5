"""`plait simulate`, `plait show` and `plait synthesize`."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.multiprocess.cli.test_compile import output
from tests.support.shell import without_progress

ROOT = Path(__file__).parents[3]
SMI = "\tGPU0\tGPU1\nGPU0\t X \tNV2\nGPU1\tNV2\t X \n"


def plait(shell, command, status=0):
    done = shell.run(*command.split())
    return output(done, status), without_progress(done.stderr.decode())


def test_from_a_topology_to_a_schedule_that_is_checked_simulated_drawn_and_run(shell):
    shape = "--topology ring:4,slow=0-1:1GB/s"
    xml, said = plait(shell, f"synthesize all_reduce {shape} --chunks 8")
    (shell.folder / "found.xml").write_text(xml)
    assert "lower bound" in said and "is right" in plait(shell, f"check found.xml {shape}")[0]
    report, _ = plait(shell, f"simulate found.xml {shape} --links")
    assert "critical path" in report and "1 GB/s" in report
    both = json.loads(plait(shell, f"simulate found.xml ring {shape} --bytes 64M --json")[0])
    found, ring = both["runs"]
    assert found["lower_bound"]["seconds"] <= found["seconds"] < ring["seconds"] / 5
    assert len(ring["links"]) == 8 and ring["critical_path"]["queueing"] > 0
    assert "<script" in plait(shell, f"show found.xml {shape}")[0]
    plait(shell, "show found.xml -o found.SVG")
    assert ElementTree.parse(shell.folder / "found.SVG").getroot().tag.endswith("svg")
    assert "0 OK" in plait(shell, "bench all_reduce --ranks 4 -e 1K --algorithm found.xml")[0]


def test_all_algorithms_of_a_collective_in_a_table_and_a_plot(shell):
    pytest.importorskip("matplotlib")
    (shell.folder / "a$b$.txt").write_text(SMI)
    table, said = plait(shell, "simulate all_gather --topology a$b$.txt --plot times.svg")
    rows = [line.split("  ")[0] for line in table.splitlines()[2:-1]]
    built_in = ["direct", "ring", "two_way_ring", "recursive_doubling", "bruck", "star"]
    assert rows == [*built_in, "synthesized", "lower bound"]
    assert "1 GiB" in table and said.startswith("assumed: ")
    assert "a$b$.txt" in (shell.folder / "times.svg").read_text()


def test_a_bare_name_goes_with_the_first_source(shell):
    table, _ = plait(shell, "simulate all_gather=direct ring --topology ring:4 --bytes 1M")
    assert "all_reduce" not in table and "\nring " in table


def test_the_frontier_and_its_points(shell):
    pytest.importorskip("ortools")
    found = json.loads(plait(shell, "synthesize all_gather --topology ring:4 --frontier --json")[0])
    assert (
        found["complete"] and found["points"][-1]["rounds"] / found["points"][-1]["chunks"] == 1.5
    )
    xml, said = plait(shell, "synthesize all_gather --topology ring:4 --exact --dialect rccl")
    assert 'name="synthesized_2_3_2"' in xml and "The frontier is complete" in said


def test_a_schedule_beyond_the_loaders_limits_is_not_lost(shell):
    request = "synthesize broadcast --topology ring:2 --chunks 9000"
    xml, said = plait(shell, request)
    assert xml.endswith("</algo>\n") and "warning: MSCCL would refuse" in said
    assert plait(shell, f"{request} --dialect msccl", 1)[0] == ""


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("synthesize all_gather --topology line:4,fail=1-2", 1, "it is disconnected"),
        ("synthesize all_gather --topology dgx1 --steps 2 --rounds 4 --chunks 3", 1, "impossible"),
        ("synthesize all_gather --topology mesh:32x32 --time-limit 0.01", 1, "the time was up"),
        ("synthesize all_gather --topology mesh:16x16 --exact", 2, "fast search"),
        ("synthesize all_gather --topology ring:4 --json", 2, "--json is for --frontier"),
        ("simulate ring --topology ring:4 --plot times.txt", 2, "cannot plot to times.txt"),
        ("simulate ring --topology ring:4 --bytes 1X", 2, "'1X' is not a size"),
        ("simulate - --topology -", 2, "only one input"),
        ("simulate all_reduce --topology line:4,fail=1-2", 1, "is disconnected"),
        ("show all_gather --topology ring:4", 2, "as in all_gather=direct"),
        ("show ring", 2, "needs --topology"),
        ("show ring --topology ring:4 -o ring.png", 2, "must end in .html or .svg"),
    ],
)
def test_a_request_that_cannot_be_met(shell, command, status, message):
    if "--steps" in command:
        pytest.importorskip("ortools")
    printed, said = plait(shell, command, status)
    assert printed == "" and message in said


def test_the_page_of_claims_is_what_its_command_writes(shell):
    script = ROOT / "benchmarks" / "claims.py"
    output(shell.run(script, "--side", 4, "--output", "claims.md", program=[sys.executable]))
    page = (ROOT / "docs/reference/claims.md").read_text("utf-8").splitlines()
    assert set((shell.folder / "claims.md").read_text("utf-8").splitlines()) <= set(page)
