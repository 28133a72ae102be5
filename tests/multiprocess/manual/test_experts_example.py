"""examples/mixture_of_experts.py gives what one process gives, and says so if it does not."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "mixture_of_experts.py"


def outcome(done):
    """The error, and the rows that each rank got from each, in no order."""
    assert done.returncode == 0, done.stderr
    output = done.stdout.decode()
    rows = [json.loads(each) for each in re.findall(r"got (\[.*\]) rows", output)]
    return float(re.search(r"error (\S+)", output)[1]), rows


def test_one_rank_needs_no_launcher(shell):
    error, rows = outcome(shell.run(EXAMPLE, program=[sys.executable]))
    assert error < 1e-6 and rows == [[64]]


@pytest.mark.parametrize(("precision", "least", "most"), [("exact", 0, 1e-6), ("fp8", 0.01, 0.04)])
def test_three_ranks_share_eight_experts(shell, precision, least, most):
    error, rows = outcome(shell.run("run", "-n", 3, EXAMPLE, "--precision", precision))
    assert least <= error < most
    assert all(64 < sent < 2 * 64 for sent in np.sum(rows, axis=0))


def test_a_rank_may_get_no_rows(shell):
    error, rows = outcome(shell.run("run", "-n", 3, EXAMPLE, "--experts", 2, "--tokens", 1))
    assert error < 1e-6 and sorted(rows) == [[0, 0, 0], [1, 1, 1], [1, 1, 1]]


def test_an_error_beyond_the_bound_fails_the_run(shell):
    (shell.folder / "strict.py").write_text(EXAMPLE.read_text().replace('"fp8": 0.05', '"fp8": 0'))
    done = shell.run("run", "-n", 2, "strict.py", "--precision", "fp8")
    assert done.returncode == 1 and b"fp8: error" in done.stdout, done.stderr


def test_the_gates_are_a_softmax_over_the_best_two():
    gates = runpy.run_path(str(EXAMPLE))["route"](np.log([[2, 9, 1, 3], [4, 1, 4, 2]]), np.eye(4))
    assert np.allclose(gates, [[0, 0.75, 0, 0.25], [0.5, 0, 0.5, 0]])
