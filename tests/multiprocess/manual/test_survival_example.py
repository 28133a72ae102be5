"""examples/survive_a_failure.py ends with an undisturbed run's loss, whichever ranks die."""

import os
import random
import re
import runpy
import signal
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import read_until

EXAMPLE = Path(__file__).parents[3] / "examples" / "survive_a_failure.py"
STEPS = 300
TRAIN = ["run", "-n", 4, "--keep-going", EXAMPLE, "--steps", STEPS]


@pytest.fixture(scope="module")
def loss():
    """Without Plait. One step more or fewer changes the fourth digit."""
    example = runpy.run_path(str(EXAMPLE))
    x, y = example["make_data"]()
    weights = np.zeros(x.shape[1])
    for step in range(STEPS):
        batch = np.random.default_rng(step).integers(len(x), size=example["BATCH"])
        errors = 1 / (1 + np.exp(-x[batch] @ weights)) - y[batch]
        weights -= example["LEARNING_RATE"] * (errors[:, None] * x[batch]).mean(axis=0)
    chances = 1 / (1 + np.exp(-x @ weights))
    return pytest.approx(-np.log(np.where(y, chances, 1 - chances)).mean(), abs=1e-10)


def endings(output):
    """The size and loss with which each rank finished."""
    found = re.findall(rf"\[(\d)\] +step {STEPS} on (\d) ranks: loss (\S+)", output.decode())
    return {int(rank): (int(size), float(loss)) for rank, size, loss in found}


def test_an_undisturbed_run(shell, loss):
    done = shell.run(*TRAIN)
    assert done.returncode == 0, done.stderr
    assert endings(done.stdout) == dict.fromkeys(range(4), (4, loss))


@pytest.mark.parametrize(("victim", "step"), [(0, 120), (2, STEPS - 1)])
def test_the_survivors_reach_the_same_loss(victim, step, shell, loss):
    done = shell.run(*TRAIN, "--kill", victim, "--at", step)
    assert done.returncode == 128 + signal.SIGKILL and b"Traceback" not in done.stderr, done.stderr
    assert endings(done.stdout) == dict.fromkeys({0, 1, 2, 3} - {victim}, (3, loss))


def test_a_second_rank_may_be_killed_at_any_time(shell, loss):
    dice = random.Random(0)
    for turn in range(10):  # On a busy machine, the training may be over before the signal comes.
        victim, delay = dice.randint(1, 3), dice.uniform(0, 0.04) / 2**turn
        print(f"rank {victim} is killed {delay} s after step 50")
        launcher = shell.start(*TRAIN, "--kill", 0, "--at", 100)
        output = read_until(launcher.stdout, b"step 50 ")
        with suppress(ProcessLookupError):
            for pid in shell.running(f"RANK={victim}"):
                time.sleep(delay)
                os.kill(pid, signal.SIGKILL)
        done = shell.finish(launcher)
        found, survivors = endings(output + done.stdout), {1, 2, 3} - {victim}
        assert b"Traceback" not in done.stderr, done.stderr
        assert all(found[rank][1] == loss for rank in survivors)
        if all(found[rank][0] == 2 for rank in survivors):
            return
    pytest.fail("the second rank was never killed in time")


def one_is_ahead(comm):
    recover = runpy.run_path(str(EXAMPLE))["recover"]
    comm.barrier()
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    ahead = comm.rank == 2
    rest, step, weights = recover(comm, 7 + ahead, np.full(2, float(ahead)))
    return rest.size, step, weights.tolist()


def test_all_follow_a_rank_on_which_the_failed_call_returned():
    assert job.run(4, one_is_ahead, may_die=[0])[1:] == [(3, 8, [1, 1])] * 3


def the_manuals_loop(comm, returned, fatal):
    """In its `fatal` call rank 3 dies. That has returned on rank 0, and fails on the others."""
    manual = (EXAMPLE.parents[1] / "docs/guides/faults.md").read_text()
    (source,) = re.findall(r"```python\n(def train.*?)```", manual, re.DOTALL)
    exec(source, names := {"np": np, "plait": plait})
    first, calls, all_reduce = comm.rank, count(1), plait.Communicator.all_reduce

    def failing(comm, x, out=None):
        total = all_reduce(comm, x, out=out)
        if next(calls) == fatal:
            returned.wait()
            if first == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            if first:
                comm.recv(np.empty(1), 3)
        return total

    patch(plait.Communicator, "all_reduce", failing)
    gradients = [np.full(2, 10.0**step) for step in range(5)]  # A retry gets the same array.
    return names["train"](comm, np.zeros(2), 5, lambda _, step, __: gradients[step]).tolist()


@pytest.mark.parametrize(("fatal", "total"), [(3, -33444), (5, -44444)])
def test_the_manuals_loop_counts_each_step_once(fatal, total):
    assert job.run(4, the_manuals_loop, job.muster(4), fatal, may_die=[3])[:3] == [[total] * 2] * 3


def test_a_rank_to_kill_must_exist(shell):
    result = shell.run("run", "-n", 1, EXAMPLE, "--kill", 1)
    assert result.returncode == 2
    assert b"--kill must be a rank from 0 to 0" in result.stderr
