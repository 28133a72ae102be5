"""A stage that fails or hangs costs no more than its limit, and leaves its log and no process."""

import signal
import sys

import pytest

from tests.long.hardware.__main__ import DEFAULT, LIMITS
from tests.long.hardware.conftest import ROOT
from tests.long.hardware.runner import GRACE
from tests.support.shell import wait_until

# It has a child, and both ignore SIGTERM.
HANGS = "trap '' TERM; sleep 600 & echo so far; sleep 600"


def start(python, *stages):
    """Each is a name, a limit, a shell command, and optionally whether it is a prerequisite."""
    source = f"""if True:
        import os, pathlib, sys
        from tests.long.hardware.runner import Stage, run_stages
        stages = [Stage(a, b, ["sh", "-c", c], *d) for a, b, c, *d in {stages!r}]
        sys.exit(run_stages(stages, pathlib.Path("results"), os.environ))
    """
    return python.start("-c", source)


def finish(python, process):
    output = process.communicate(timeout=python.deadline)[0].decode()
    wait_until(lambda: not python.running())
    table = (python.folder / "results" / "summary.txt").read_text()
    assert table in output
    return process.returncode, {
        row.split()[0]: row[11:21].strip() for row in table.splitlines()[1:]
    }


def test_later_stages_run_after_a_failure_and_a_hang(python):
    stages = ("a", 60, "exit 3"), ("b", 1.5, HANGS), ("c", 60, "kill -9 $$"), ("d", 60, "echo fine")
    statuses = {"a": "FAILED", "b": "TIMED OUT", "c": "FAILED", "d": "passed"}
    assert finish(python, start(python, *stages)) == (1, statuses)
    assert (python.folder / "results" / "b.log").read_text() == "so far\n"
    assert (python.folder / "results" / "summary.txt").read_text().endswith("fine\n")


def test_a_hang_alone_is_a_failure(python):
    exits_well = "trap 'exit 0' TERM; sleep 600 & wait"
    assert finish(python, start(python, ("a", 0.5, exits_well))) == (1, {"a": "TIMED OUT"})


def test_a_skipped_stage_is_none_and_a_stray_child_is_ended(python):
    process = start(python, ("a", 60, "sleep 600 &"), ("b", 60, "exit 77"))
    assert finish(python, process) == (0, {"a": "passed", "b": "skipped"})


def test_nothing_runs_after_a_failed_build(python):
    process = start(python, ("build", 60, "false", True), ("a", 60, "true"))
    assert finish(python, process) == (1, {"build": "FAILED", "a": "not run"})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_stage_too(python, number):
    process = start(python, ("a", 60, f"kill -{number:d} $PPID; sleep 600"), ("b", 60, "true"))
    assert finish(python, process) == (128 + number, {"a": "STOPPED", "b": "not run"})


def test_the_limits_add_up_to_nine_minutes():
    for names in DEFAULT, ["suite"], ["cores"]:
        assert sum(LIMITS[name] + 2 * GRACE for name in ["build", *names]) < 9 * 60


def test_missing_packages_are_named_before_anything_runs(python):
    """Without `site`, this interpreter has none."""
    options = f"GPU_PYTHON={sys.executable} -S", f"RESULTS={python.folder}/results"
    done = python.run("-C", ROOT, "test-gpu", *options, program=["make"])
    assert done.returncode and not (python.folder / "results").exists()
    assert b"lacks torch, triton, pytest, pytest-timeout, pip, scikit-build-core" in done.stderr
