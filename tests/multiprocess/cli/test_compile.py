"""`plait compile` and `plait check`."""

import json
import subprocess
import sys

import pytest

from tests.unit.formats import files

SCRIPT = """\
import argparse
from msccl.language import *
from msccl.topologies import *
from msccl.topologies.nvidia import *
from msccl.collectives import *
from msccl.language.collectives import AllGather
from beside import SIZE

parser = argparse.ArgumentParser()
parser.add_argument("ranks", type=int)
parser.add_argument("--protocol", default="Simple")
args = parser.parse_args()
n = args.ranks
with MSCCLProgram("mine", ring(n), AllGather(n, SIZE, True), 1, protocol=args.protocol):
    print("tracing")
    for r in range(n):
        c = chunk(r, Buffer.input, 0)
        for hop in range(1, n):
            c = c.copy((r + hop) % n, Buffer.output, r)
    XML()
    Check()
"""


@pytest.fixture
def script(shell):
    def save(*change):
        (shell.folder / "my folder").mkdir(exist_ok=True)
        (shell.folder / "my folder" / "beside.py").write_text("SIZE = 1\n")
        text = SCRIPT.replace(*change) if change else SCRIPT
        (shell.folder / "my folder" / "ring.py").write_text(text, "utf-8-sig", newline="\r\n")
        return "my folder/ring.py"

    return save


def output(done, status=0):
    assert done.returncode == status and b"Traceback" not in done.stderr, done.stderr.decode()
    return done.stdout.decode()


def test_a_script_for_msccl_tools_compiles_unedited(shell, script):
    done = shell.run("compile", script(), 4, "--protocol", "LL")
    assert output(done).startswith('<algo name="mine" proto="LL"') and done.stderr == b"tracing\n"
    checking = shell.start("check", "-", "--topology", "ring:4", stdin=subprocess.PIPE)
    assert "mine is right: all_gather on 4 ranks" in output(shell.finish(checking, done.stdout))

    # Under plain Python, only its imports change.
    edited = script("from msccl", "from plait.msccl")
    plain = shell.run(edited, 4, "--protocol", "LL", program=[sys.executable])
    assert output(plain) == "tracing\n" + output(done)


def test_options_before_a_script_are_plaits_and_the_rest_its_own(shell, script):
    assert 'type="rcs"' not in output(shell.run("compile", "--dialect", "rccl", script(), 4))
    assert output(shell.run("compile", script(), "--help")).startswith("usage: ring.py")
    done = shell.run("compile", script(), 4, "--dialect", "rccl")
    assert output(done, 2) == "" and b"--dialect goes to the script" in done.stderr
    printing = script("    XML()", "    print(len(sys.argv)) if (sys := __import__('sys')) else 0")
    assert output(shell.run("compile", printing, 4)) == "tracing\n2\n"


def test_a_script_may_save_its_xml_itself(shell, script):
    saving = (
        "import contextlib\n    with open('own', 'w') as f, contextlib.redirect_stdout(f): XML()"
    )
    assert output(shell.run("compile", script("XML()", saving), 4)) == "tracing\n"
    assert 'outofplace="0"' in output(shell.run("compile", "own", "--dialect", "azure"))


@pytest.mark.parametrize(
    ("change", "line", "message"),
    [
        (("Buffer.output, r)", "Buffer.output, r ^ 1)"), 19, "is overwritten in"),
        (("(r + hop) % n", "(r + 2 * hop) % n"), 19, "no link from rank 0 to rank 2"),
        (("range(1, n)", "range(1, n - 1)"), 19, "no step writes output[1]"),
        (("chunk(r, Buffer.input, 0)", "chunk(r, Buffer.output, 3)"), 19, "holds nothing"),
        (("hop in", "step in"), 19, "NameError: name 'hop'"),
        (("in range(n):", "in range(n)"), 16, "SyntaxError"),
        (("topologies.nvidia", "autosynth"), 4, "Plait has msccl.language"),
        (
            (
                "    XML()\n    Check()",
                "    chunk(0, Buffer.output, 0).copy(1, Buffer.output, 1)\n    Check()",
            ),
            20,
            "is for rank 1's",
        ),
        (
            (
                "    Check()",
                "    chunk(0, Buffer.output, 0).copy(1, Buffer.output, 1)\n    assert Check()",
            ),
            21,
            "is for rank 1's",
        ),
        (('    print("tracing")', "    Check()"), 14, "no step writes"),
        (("True), 1,", "True), 40,"), 20, "the limit on channels is 32"),
    ],
)
def test_a_faulty_script_exits_with_1_and_shows_its_line(shell, script, change, line, message):
    done = shell.run("compile", script(*change), 4)
    text = SCRIPT.replace(*change).splitlines()[line - 1].strip()
    assert output(done, 1) == "" and message in done.stderr.decode()
    assert f"ring.py:{line}: " in done.stderr.decode() and text in done.stderr.decode()


@pytest.mark.parametrize(
    ("command", "heading"),
    [
        ("ring --ranks 3", 'ngpus="3" coll="allreduce" inplace="1"'),
        ("--ranks 3 --out-of-place all_gather=ring", 'coll="allgather" inplace="0"'),
        ("mesh_ring --topology mesh:2x3 --dialect rccl", 'inplace="1" outofplace="1"'),
        ("broadcast=hierarchical --ranks 3 --root 2 --instances 2", 'coll="broadcast"'),
        ("old.xml --dialect azure --protocol ll --max-bytes 1K", 'minBytes="0" maxBytes="1024"'),
        ("ring --ranks 2 --instances 40 --no-limits", 'nchannels="40"'),
    ],
)
def test_a_built_in_algorithm_or_a_file(shell, command, heading):
    (shell.folder / "old.xml").write_text(files.there_and_back())
    assert heading in output(shell.run("compile", *command.split())).splitlines()[0]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("compile rign --ranks 3", 2, "neither a file nor a built-in algorithm"),
        ("compile direct --ranks 3", 2, "say which is meant: reduce=direct"),
        ("compile ring --ranks 2 --root 1", 2, "all_reduce has no root"),
        ("compile ring", 2, "needs --ranks or --topology"),
        ("compile ring 4", 2, "takes options such as --ranks"),
        ("compile ring --ranks 9999", 2, "from 1 to 4096"),
        ("compile mesh_ring --ranks 4", 2, "such as --topology mesh:4x4"),
        ("compile mesh_ring --topology mesh:3x3", 2, "both sides odd"),
        ("compile ring --topology line:4", 1, "no link from rank 3 to rank 0"),
        ("compile ring --ranks 2 --instances 40", 1, "the limit on channels is 32"),
        ("compile none.py", 2, "none.py: No such file"),
        ("compile --ranks 4 none.py", 2, "--ranks is not for a script"),
        ("check none.xml", 2, "none.xml: No such file"),
        ("check .", 2, "Is a directory"),
        ("check - --topology cube", 2, "unknown topology"),
        ("check -", 2, "<stdin> is empty"),
    ],
)
def test_a_wrong_call(shell, command, status, message):
    done = shell.run(*command.split())
    assert output(done, status) == "" and message in done.stderr.decode()


def test_check_reports_in_text_and_json(shell):
    (shell.folder / "right.xml").write_text(files.long_step(72))
    (shell.folder / "wrong.xml").write_text(files.one_by_one(3))
    done = shell.run("check", "right.xml")
    assert "mine is right" in output(done) and done.stderr.startswith(
        b"warning: MSCCL would refuse"
    )
    assert output(shell.run("check", "wrong.xml"), 1).startswith("wrong.xml:6: mine is wrong")
    right = json.loads(output(shell.run("check", "right.xml", "--json")))
    assert right["right"] and right["same_bits"] and len(right["warnings"]) == 1
    wrong = json.loads(output(shell.run("check", "wrong.xml", "--json"), 1))
    assert [wrong[key] for key in ("right", "fault", "rank", "step")] == [False, "deadlock", 0, 2]


def test_check_exits_with_1_for_a_hazard(shell):
    (shell.folder / "blocks.xml").write_text(files.exchange(3))
    done = shell.run("check", "blocks.xml")
    assert "unsafe" in output(done, 1) and done.stderr.startswith(b"hazard: for long arrays")
    found = json.loads(output(shell.run("check", "blocks.xml", "--json"), 1))
    assert found["right"] and not found["safe"] and len(found["hazards"]) == 1


def test_compile_says_that_no_loader_picks_a_rooted_file(shell):
    done = shell.run("compile", "broadcast=direct", "--ranks", 3, "--root", 1)
    assert 'minBytes="2" maxBytes="2"' in output(done)
    assert b"If every call has root 1, add --min-bytes 0" in done.stderr


def test_bench_and_explain_take_a_file(shell):
    (shell.folder / "mine.xml").write_text(files.exchange(3))
    bench = ["bench", "all_reduce", "--algorithm", "mine.xml", "-e", "1K", "--ranks"]
    assert "algorithm mine.xml" in output(shell.run(*bench, 2))
    done = shell.run(*bench, 3)
    assert output(done, 2) == "" and done.stderr.count(b"but the call is all_reduce on 3") == 1
    explain = "explain all_reduce --ranks 2 --bytes 1M --stages --algorithm mine.xml"
    assert "send input[0:3]" in output(shell.run(*explain.split()))
