"""`plait tune`, and the jobs that come after it."""

import json
import warnings

import numpy as np
import pytest

import plait
from plait.planner.spec import PlanKey
from tests.support import job


def first_choice(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        comm = plait.init()
    assert (comm.all_reduce(np.ones(2, np.float32)) == 2).all()
    (_, plan), *_ = comm.internal.planning.plans(PlanKey("all_reduce"))
    return plan.name, [str(warning.message) for warning in caught]


def test_later_jobs_use_the_first_ranks_table(shell, tmp_path):
    path = tmp_path / "new folder" / "table.json"
    done = shell.run(
        "tune",
        "all_reduce",
        "gather",
        "--ranks",
        2,
        "-e",
        256,
        "-o",
        path,
        "--json",
        text=True,
        env={"PLAIT_ALGORITHM": "ring"},
    )
    assert done.returncode == 0, done.stderr
    assert "all_reduce" in done.stderr and "100%" in done.stderr
    findings = json.loads(done.stdout)["findings"]
    sizes = [f["nbytes"] for f in findings if f["collective"] == "gather"]
    assert sizes == [32, 64, 128, 256] and all(f["seconds"] > 0 for f in findings)

    document = json.loads(path.read_text())
    times = document["entries"][0]["collectives"]["all_reduce"]["microseconds"]
    assert all(times["one_shot ll 1"])
    times["double_tree ll 2"] = [0.001] * 5  # What no model and no measurement would choose.
    path.write_text(json.dumps(document))
    on_first = job.run(
        2, first_choice, init=False, env=lambda r: {"PLAIT_TUNING": [str(path), "off"][r]}
    )
    assert on_first == [("double_tree (ll)", [])] * 2
    on_second = job.run(
        2, first_choice, init=False, env=lambda r: {"PLAIT_TUNING": ["off", str(path)][r]}
    )
    assert on_second[0] == on_second[1] != on_first[0]


@pytest.mark.parametrize("contents", [None, "{"])
def test_a_job_without_its_table_warns_and_runs(tmp_path, contents):
    path = tmp_path / "table.json"
    if contents:
        path.write_text(contents)
    (_, (warning,)), (_, others) = job.run(
        2, first_choice, init=False, env={"PLAIT_TUNING": str(path)}
    )
    assert str(path) in warning and "untuned" in warning and not others


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["allreduce", "--ranks", 2], "unknown collective 'allreduce'"),
        (["--ranks", 1], "one rank has nothing to tune"),
        ([], "one rank has nothing to tune"),
        (["--ranks", 4, "-e", 16], "at least 64 bytes"),
        (["--ranks", 2], "notes.txt is no tuning table"),
    ],
)
def test_a_wrong_call_is_refused_at_once(shell, tmp_path, arguments, complaint):
    (path := tmp_path / "notes.txt").write_text("mine")
    done = shell.run("tune", *arguments, "-o", path, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and complaint in done.stderr
    assert path.read_text() == "mine"
