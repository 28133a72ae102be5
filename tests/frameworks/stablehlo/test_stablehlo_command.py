"""`plait optimize`: the forms that it reads and writes, its report and its refusals."""

import io
import json
import re
from pathlib import Path

import pytest
from jaxlib.mlir.dialects import stablehlo

import plait
from plait.graph.stablehlo.parsing import parse
from tests.frameworks.stablehlo.stablehlo_process import apart
from tests.frameworks.stablehlo.stablehlo_text import collectives_in, outcomes, single
from tests.support.shell import PLAIT, plait_after

IDLE = single("all_reduce", [[0]], (1, 1))
BUSY = single("all_reduce", [[0, 1]], (2, 1))
UNSURE = single("all_reduce", [[0]], channel=1)
REMOVED = "all_reduce removed: each group has one member"
OLD_VERSION = "1.5.0"


def bytecode(text):
    parse(text, "").operation.write_bytecode(written := io.BytesIO())
    return written.getvalue()


def portable(text):
    return stablehlo.serialize_portable_artifact_str(text, OLD_VERSION)


@pytest.fixture
def optimize(shell):
    def run(data, *args, status=0, **options):
        """It starts no backend of JAX: one of that name would fail."""
        path = shell.folder / "in"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        with path.open("rb") as file:
            done = shell.run("optimize", *args, stdin=file, env={"JAX_PLATFORMS": "no"}, **options)
        assert done.returncode == status, done.stderr
        return done.stdout.decode(), done.stderr.decode()

    return run


@pytest.fixture(scope="module")
def artifacts():
    return apart("stablehlo_exports", "make")


def test_text_goes_to_standard_output_and_the_report_to_standard_error(optimize):
    text, report = optimize(IDLE, "in")
    assert re.search(r"@f\(%arg0: .*\{\s*return %arg0", text)
    assert report == f"line 3: {REMOVED}\n1 removed\n"


def test_several_modules_have_their_own_counts_and_the_lines_of_the_file(optimize):
    text, report = optimize("// -----\n".join([IDLE, BUSY, UNSURE]), "-", "--json")
    assert [collectives_in(each).total() for each in text.split("// -----")] == [0, 1, 1]
    findings = json.loads(report)
    assert [each["where"] for each in findings] == ["line 3", "line 11", "line 19"]
    assert findings[1] == {
        "collective": "all_reduce",
        "where": "line 11",
        "outcome": "kept",
        "reason": "it joins 2 devices",
    }


def test_the_flag_gives_a_count_that_the_module_lacks(optimize):
    assert outcomes(plait.optimize(UNSURE)) == ["kept"]
    text, report = optimize(UNSURE, "in", "--devices", 1)
    assert "func.func" in text and not collectives_in(text) and REMOVED in report


def test_the_flag_cannot_overrule_the_module(optimize):
    message = "plait: the number of devices is given as 1, but the module is for 2\n"
    assert optimize(BUSY, "in", "--devices", 1, status=2) == ("", message)


def test_bytecode_is_shown_as_text(optimize):
    assert optimize(bytecode(IDLE), "in")[0] == plait.optimize(IDLE).graph


def test_the_output_may_be_the_input_and_keeps_its_form_and_mode(optimize, shell):
    (path := shell.folder / "in").touch(0o600)
    assert optimize(bytecode(IDLE), "in", "-o", "in")[0] == ""
    assert path.read_bytes().startswith(b"ML\xefR")
    assert str(parse(path.read_bytes(), "")) == plait.optimize(IDLE).graph
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(shell.folder.iterdir()) == [path]


def test_a_portable_artifact_keeps_its_version(optimize, shell):
    assert REMOVED in optimize(portable(IDLE), "in", "-o", "out")[1]
    written = (shell.folder / "out").read_bytes()
    assert f"StableHLO_v{OLD_VERSION}".encode() in written
    assert b"all_reduce" in portable(IDLE) and b"all_reduce" not in written


@pytest.mark.slow
def test_an_export_and_its_derivative_can_still_be_called(optimize, shell, artifacts):
    assert optimize(artifacts[1], "in", "-o", "out")[1].endswith("\n2 removed\n")
    left, value, slope = apart("stablehlo_exports", "call", (shell.folder / "out").read_bytes())
    assert (left, value, slope) == ([{}, {}], [0, 1, 4, 9], [0, 2, 4, 6])


@pytest.mark.slow
def test_an_export_for_two_devices_keeps_what_it_has(optimize, artifacts):
    text, report = optimize(artifacts[2], "in")
    assert collectives_in(text) == {"all_gather": 1} and "sdy.manual_computation" in text
    assert re.fullmatch(r".*exports.py:\d+: all_gather kept: it joins 2 devices\n1 kept\n", report)
    assert "is for 2" in optimize(artifacts[2], "in", "--devices", 1, status=2)[1]


@pytest.mark.slow
def test_an_export_may_have_classes_that_only_its_maker_knows(optimize, shell):
    artifact = apart("stablehlo_exports", "make_with_a_class")
    assert optimize(artifact, "in", "-o", "out")[1].endswith("\n1 removed\n")
    written = (shell.folder / "out").read_bytes()
    assert apart("stablehlo_exports", "call_with_a_class", written) == ({}, [0, 1, 4, 9])
    assert not optimize(artifact[:-40], "in", status=2)[0]


@pytest.mark.slow
def test_a_module_may_outgrow_its_place_in_an_export(artifacts):
    found, expected = apart("stablehlo_exports", "lengthen", artifacts[1])
    assert found == expected


def test_a_program_of_pytorchs_is_told_where_to_go(optimize):
    assert "call plait.optimize" in optimize(b"PK\x03\x04\0\0", "in", status=2)[1]


@pytest.mark.slow
def test_a_truncated_export_is_refused(optimize, artifacts):
    text, message = optimize(artifacts[1][:-200], "in", status=2)
    assert not text and re.fullmatch(r"plait: in\b.*\n", message)


def test_an_unreadable_file_gets_the_parsers_message_and_nothing_is_written(optimize, shell):
    broken = f"{IDLE}// -----\n{BUSY.replace('return %y', 'return %z')}"
    message = "plait: in, line 12: use of undeclared SSA value name\n"
    assert optimize(broken, "in", "-o", "out", status=2) == ("", message)
    assert not (shell.folder / "out").exists()


def test_a_missing_file(optimize):
    assert optimize("", "other", status=2)[1] == "plait: other: No such file or directory\n"


def test_without_jax_it_names_the_extra(optimize):
    program = plait_after("import sys; sys.modules['jax'] = sys.modules['jaxlib'] = None")
    message = "plait: this needs JAX: pip install 'plait[jax]'\n"
    assert optimize(IDLE, "in", status=2, program=program) == ("", message)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_as_other_systems_save_it(encoding, newline):
    text = f"// größer\n{BUSY}// -----\n{IDLE}"
    result = plait.optimize(text.replace("\n", newline).encode(encoding))
    assert result.graph.decode() == plait.optimize(text).graph
    assert result.report.endswith(f"line 12: {REMOVED}\n1 kept, 1 removed")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no operations"),
        (b"// Only this.\n", "has no operations"),
        (b"HloModule step\n", "line 1: custom op 'HloModule' is unknown"),
        (IDLE.replace("(tensor<6xi32>)\n", "(tensor<5xi32>)\n").encode(), r"line \d: .*type"),
        (bytecode(IDLE)[:-40], "the module: "),
        (portable(IDLE)[:-40], "the module: "),
    ],
    ids=["empty", "a comment", "HLO", "a wrong type", "cut bytecode", "a cut artifact"],
)
def test_what_is_not_a_module_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        plait.optimize(data)


@pytest.mark.slow
def test_the_manuals_example(shell):
    page = (Path(__file__).parents[3] / "docs/reference/stablehlo.md").read_text("utf-8")
    (shell.folder / "example.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    done = shell.run("example.py", program=PLAIT[:1], env={"JAX_PLATFORMS": "cpu"})
    assert done.stdout.decode().endswith(f"{REMOVED}\n1 removed\n[0. 1. 2. 3.]\n"), done.stderr


def test_a_name_is_not_taken_for_a_module():
    with pytest.raises(ValueError, match="looks like a file's name"):
        plait.optimize("models/step.mlir")
