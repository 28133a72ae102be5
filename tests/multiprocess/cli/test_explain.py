"""`plait explain`. It starts no ranks, so most of these call it in the test's own process."""

import json
import os

import pytest
from typer.testing import CliRunner

import plait
from plait.bench.dtypes import DTYPES, find_dtype
from plait.cli import app
from plait.language.collectives import COLLECTIVES


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PLAIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PLAIT_TUNING", "off")


def explain(collective, *options):
    arguments = ["explain", collective, "--ranks", "4", "--bytes", "256KiB", *map(str, options)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def explained(collective, *options):
    result = explain(collective, *options, "--json")
    assert result.exit_code == 0
    return json.loads(result.stdout)


def test_the_operator_decides_whether_partial_results_may_travel():
    call = ("all_reduce", "--ranks", 16, "--hosts", 2, "--bytes", "64M", "--dtype", "float16")
    assert explained(*call, "--op", "prod")["verdict"]["rounds_once"]
    assert explained(*call, "--op", "max")["chosen"]["algorithm"] == "hierarchical"


def test_counts_plan_for_the_longest_block():
    uneven = explained("all_gather", "--bytes", "64K", "--counts", "1,0,0,0")
    assert uneven["chosen"] == explained("all_gather", "--bytes", "256K")["chosen"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_counts_need_an_element_for_each_row(capfd, dtype):
    call = "gather", "--counts", "2,1,0,1", "--dtype", dtype
    least = 4 * find_dtype(dtype).itemsize
    assert explain(*call, "--bytes", least).exit_code == 0
    assert explain(*call, "--bytes", least - 1).exit_code == 2
    assert f"{least - 1} bytes cannot have 4 rows" in capfd.readouterr().err


def test_an_all_to_all_with_counts_has_one_choice_for_all_lengths():
    short = explained("all_to_all", "--bytes", 16, "--counts", "1,1,1,1")["chosen"]
    assert (short["protocol"], explained("all_to_all", "--bytes", 16)["chosen"]["protocol"]) == (
        "simple",
        "ll",
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("all_reduce --op band", "there is no band of float32"),
        ("all_reduce --op max --precision fp8", "a precision is for sum and avg, not max"),
        ("all_reduce --counts 1,1,1,1", "all_reduce takes no counts"),
        ("gather --counts 1,1", "one number for each of 4 ranks, not 2"),
        ("gather --counts 1,1,1,-1", "a count cannot be -1"),
        ("gather --counts 0,0,0,0", "cannot have 0 rows"),
        ("allreduce --op max", "unknown collective"),
        ("gather --op max", "--op is for reductions"),
        ("gather --counts 1,x", "--counts takes whole numbers"),
    ],
)
def test_a_call_that_could_not_be_made_is_refused(capfd, arguments, cause):
    assert explain(*arguments.split()).exit_code == 2
    assert cause in capfd.readouterr().err


def test_the_text_has_the_choice_and_the_runners_up(shell):
    result = shell.run("explain", "all_reduce", "--ranks", 2, "--bytes", "4M")
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.decode().startswith(str(plait.explain("all_reduce", 2, 4 << 20)))
    assert b"runner-up" in result.stdout
    assert b"no deadlock" in result.stdout


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_it_says_what_python_says(collective):
    report = explained(collective, "--root", 2, "--dtype", "half", "--schedule", "--stages")
    expected = plait.explain(collective, 4, 256 << 10, root=2, dtype="float16")
    options = [option._asdict() for option in expected.options]
    assert report["chosen"] == options[0] | {"slice_bytes": expected.slice_bytes}
    assert report["runners_up"] == options[1:]
    assert (report["schedule"], report["stages"]) == (str(expected.schedule), expected.stages())


def test_the_schedule_and_the_stages_are_printed_on_request():
    expected = plait.explain("all_reduce", 4, 256 << 10)
    assert str(expected.schedule) not in explain("all_reduce").stdout
    assert str(expected.schedule) in explain("all_reduce", "--schedule").stdout
    printed = explain("all_reduce", "--stages").stdout
    assert all(f"== {name} ==\n{text}" in printed for name, text in expected.stages().items())


def test_hosts_and_crowding_cost_time():
    near, far, crowded = (explained("all_reduce", *o) for o in ([], ["--hosts", 2], ["--cores", 1]))
    assert (near["hosts"], far["hosts"]) == ([0, 0, 0, 0], [0, 0, 1, 1])
    assert near["chosen"]["seconds"] < min(far["chosen"]["seconds"], crowded["chosen"]["seconds"])


def test_settings_apply_as_in_a_job(monkeypatch):
    for name, value in {"ALGORITHM": "double_tree", "PROTOCOL": "ll", "CHANNELS": "3"}.items():
        monkeypatch.setenv(f"PLAIT_{name}", value)
    chosen = explained("all_reduce")["chosen"]
    assert (chosen["algorithm"], chosen["protocol"], chosen["channels"]) == ("double_tree", "ll", 3)
    assert explained("all_reduce", "--algorithm", "ring")["chosen"]["algorithm"] == "ring"
    assert "PLAIT_PROTOCOL=ll" in explain("all_reduce").stdout
    monkeypatch.setenv("PLAIT_TRANSPORT", "tcp")
    assert explained("all_reduce")["hosts"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["allreduce"], "choose from all_reduce,"),
        (["reduce", "--bytes", "lots"], "not a size"),
        (["reduce", "--ranks", 0], "at least one rank"),
        (["reduce", "--root", 4], "root 4 is not among"),
        (["all_gather", "--algorithm", "mesh_ring"], "plait compile mesh_ring --topology"),
        (["reduce", "--hosts", 5], "--hosts must be from 1"),
        (["reduce", "--cores", 0], "at least one core"),
        (["reduce", "--dtype", "real"], "unknown type"),
        (["reduce", "--algorithm", "ring"], "has no algorithm 'ring'"),
    ],
)
def test_a_wrong_call_gets_one_line(capfd, args, message):
    result = explain(*args)
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = capfd.readouterr().err.splitlines()
    assert message in line
