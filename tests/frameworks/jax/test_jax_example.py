import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples" / "jax_data_parallel.py"


def assert_learnt(output):
    first, last = re.search(r"loss (\S+) -> (\S+);", output).groups()
    assert float(last) < float(first) / 2


def test_on_two_processes(shell):
    done = shell.run("run", "-n", 2, EXAMPLE)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.decode().count("runs on Plait") == 3
    assert_learnt(done.stdout.decode())


def test_on_one(python):
    output = python(EXAMPLE).stdout.decode()
    assert "\n3 removed\n" in output
    assert_learnt(output)
