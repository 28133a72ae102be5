"""A rehearsal of benchmarks/scaling.py, which is meant for a machine with many cores."""

import json
import os
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "scaling.py"

# Python runs this in every process. In ranks it spoils the job of 2, and hangs that of 3.
FAULTS = """
import os, time
if (size := os.environ.get("WORLD_SIZE")) in ("2", "3"):
    from unittest import mock
    from ranks import every
    call = lambda *_: lambda: time.sleep(60 * (size == "3"))
    mock.patch.object(every.Plait, "call", call).start()
"""

NOTE_TRANSPORT = """
import os, pathlib
if rank := os.environ.get("RANK"):
    pathlib.Path(__file__).with_name(f"transport-{rank}").write_text(os.environ["PLAIT_TRANSPORT"])
"""


def scaling(shell, *options, **variables):
    shell.deadline, folder = 240, shell.folder / "out"
    command = [sys.executable, SCRIPT, "--out", folder, "--oversubscribe"]
    done = shell.run(*options, program=command, env=variables, text=True)
    assert sorted(file.name for file in folder.iterdir()) == ["scaling.json", "scaling.txt"]
    return done, json.loads((folder / "scaling.json").read_text())


def test_every_collective_is_timed_beside_the_peers(shell):
    done, found = scaling(shell, "--ranks", "2", "--sizes", "64K", "--rounds", "2")
    assert done.returncode == 0, done.stderr
    has_mpi = "mpi" in found["machine"]
    assert has_mpi or "MPI is left out" in done.stdout
    assert len(found["cases"]) == 5
    for case in found["cases"]:
        assert [len(rounds) for rounds in case["microseconds"].values()] == [2] * (2 + has_mpi)
        assert case["best peer / plait"] > 0
    assert found["machine"]["processor"] in done.stdout.splitlines()[-1]


def test_threads_are_timed_beside_one_thread(shell):
    options = "--threads 2 --ranks 2 --sizes 1K --collectives gather --rounds 1 --contenders plait"
    done, found = scaling(shell, *options.split())
    assert done.returncode == 0, done.stderr
    assert set(found["cases"][0]["microseconds"]) == {"plait", "plait, 1 thread"}


def test_ranks_can_be_joined_by_tcp(shell):
    options = "--tcp --ranks 2 --sizes 1K --collectives gather --rounds 1 --contenders plait"
    (shell.folder / "sitecustomize.py").write_text(NOTE_TRANSPORT)
    path = os.pathsep.join([str(shell.folder), shell.env["PYTHONPATH"]])
    done, _ = scaling(shell, *options.split(), PYTHONPATH=path)
    assert done.returncode == 0, done.stderr
    assert [file.read_text() for file in shell.folder.glob("transport-*")] == ["tcp", "tcp"]


def test_a_wrong_value_or_a_hang_fails_the_run_but_not_the_next_job(shell, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join([str(tmp_path), shell.env["PYTHONPATH"]])
    options = "--ranks 2,3,4 --sizes 1K --collectives gather --rounds 1 --contenders plait,mpi"
    done, found = scaling(
        shell, *options.split(), "--timeout", "4", PYTHONPATH=path, PATH=str(tmp_path)
    )
    assert done.returncode == 2
    wrong, hung = found["failures"]
    assert "wrong elements" in wrong and "gave no answer" in hung
    assert [case["ranks"] for case in found["cases"] if case["microseconds"]] == [4]
    assert "MPI is left out: neither mpiexec nor mpirun" in done.stdout
