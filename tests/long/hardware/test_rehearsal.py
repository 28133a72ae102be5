"""Every stage of `make test-gpu` in Triton's interpreter, and what they do with wrong kernels."""

import csv
import sys

import pytest

from tests.long.hardware import speed, values
from tests.long.hardware.__main__ import DEFAULT
from tests.long.hardware.cases import Case, candidate_of
from tests.long.hardware.group import Group
from tests.long.hardware.streams import ThreadStreams

pytestmark = pytest.mark.slow


def test_all_stages(python):
    python.deadline = 1000  # Beside other tests, the interpreter may get a small share of a core.
    limits = [f"{name}=240" for name in DEFAULT]
    options = "--installed", "--rehearse", "--results", "results", "--limits", *limits
    process = python.start("-m", "tests.long.hardware", *options)
    output = process.communicate(timeout=python.deadline)[0].decode()
    assert process.returncode == 0, output
    results = python.folder / "results"
    summary = (results / "summary.txt").read_text()
    assert "rehearsal" in summary and summary.count(" passed  ") == len(DEFAULT), summary
    assert "0 wrong; 3 of 3 planted faults noticed" in summary
    assert len(list(results.iterdir())) < 8  # With the build's log, there are at most eight.
    with (results / "speed.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["kind"] for row in rows} == {"choice", "runner-up", "channels", "baseline", "floor"}
    assert all(float(row["predicted_us"]) > 0 for row in rows if row["kind"] == "runner-up")


def break_steps(monkeypatch, ranks):
    """Of the next call only, in which these ranks launch nothing."""
    make = Group.step

    def broken(*arguments):
        monkeypatch.setattr(Group, "step", make)
        step = make(*arguments)
        return lambda rank: rank in ranks or step(rank)

    monkeypatch.setattr(Group, "step", broken)


def test_values_go_on_after_a_stall_and_a_wrong_result(monkeypatch, capsys):
    streams, case = ThreadStreams(0), Case("all_reduce", 2, 5)
    checker, streams.timeout = values.Checker(streams, 0), 0.3
    break_steps(monkeypatch, [1])
    checker.check([case])
    assert "stopped after 0.3 s" in capsys.readouterr().out
    del streams.timeout
    break_steps(monkeypatch, [0, 1])
    checker.check([case, case])
    checker.close()
    assert "rank 0's output has 20 wrong bytes" in capsys.readouterr().out
    assert (checker.calls, checker.wrong) == (3, 2)


@pytest.mark.parametrize("stage", [values, speed])
def test_a_wrong_result_fails_the_stage(stage, monkeypatch, capsys, tmp_path):
    options = ["--ranks=2", "--sample=0", "--calls=1"] if stage is values else ["--csv=speed.csv"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["stage", *options])
    monkeypatch.setattr(stage, "require_device", lambda: None)
    monkeypatch.setattr(stage, "precompile", lambda *_: None)
    monkeypatch.setattr(values.planted, "FAULTS", {})
    break_steps(monkeypatch, [0, 1])
    with pytest.raises(SystemExit, match="1"):
        stage.main()
    assert "WRONG" in capsys.readouterr().out


def test_speed_goes_on_without_a_wrong_baseline(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["stage", "--csv=speed.csv"])
    monkeypatch.setattr(speed, "require_device", lambda: None)
    monkeypatch.setattr(speed, "precompile", lambda *_: None)
    monkeypatch.setattr(speed.contenders, "candidates_to_time", only_the_choice)
    monkeypatch.setattr(speed.baseline, "KERNELS", speed.baseline.KERNELS[:1])
    monkeypatch.setattr(speed.baseline.Baseline, "step", lambda *_: lambda rank: None)
    with pytest.raises(SystemExit, match="1"):
        speed.main()
    output = capsys.readouterr().out
    assert "WRONG at 1 KiB: baseline" in output and "rows: 1;" in output


def only_the_choice(case, multiprocessors):
    return [("choice", candidate_of(case, multiprocessors))]
