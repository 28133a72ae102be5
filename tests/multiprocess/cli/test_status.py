import json
import os
import signal

import pytest

from tests.support import job
from tests.support.shell import read_until, wait_until

STUCK = """
import numpy as np, plait
comm = plait.init()
half = comm.split("even\\x1b[2J" if rank % 2 == 0 else None)
comm.broadcast(np.ones(3))
comm.sendrecv(np.ones(1), (rank + 1) % 3, np.ones(1), (rank - 1) % 3, tag=7)
print(f"ready {os.getpid()}", flush=True)
if rank == 1:
    time.sleep(100)
comm.all_reduce(np.ones(4, np.float32), algorithm="ring")
"""


def start(shell, source=STUCK):
    said = shell.start("run", "--keep-going", "-n", 3, shell.script(source)).stdout
    return [int(line.split()[-1]) for line in sorted(read_until(said, b"\n", 3).splitlines())]


def status(shell, *args):
    process = shell.start("status", *args)
    stdout, stderr = process.communicate(timeout=shell.deadline)
    return process.returncode, stdout.decode(), stderr.decode()


def states(shell, pid):
    return [rank["state"] for rank in json.loads(status(shell, pid, "--json")[1])[0]["ranks"]]


def test_it_shows_who_waits_for_whom(shell):
    pids = start(shell)
    wait_until(lambda: states(shell, pids[0]) == ["waiting", "busy", "waiting"])
    world, half = json.loads(status(shell, pids[0], "--json")[1])
    assert (world["name"], world["awaited"], half["awaited"]) == ("world", [1], [])
    assert [rank["pid"] for rank in world["ranks"]] == pids
    assert [rank["pid"] for rank in half["ranks"]] == pids[::2]
    *_, broadcast, send, receive, last = world["ranks"][0]["calls"]
    assert broadcast.endswith(": broadcast(float64[3], root 0)")
    assert send == "send(float64[1], to rank 1, tag 7)"
    assert receive == "recv(float64[1], from rank 2, tag 7)"
    assert last.endswith(": all_reduce(float32[4], sum)")

    code, text, _ = status(shell, "--calls", 2)
    assert code == 0 and 'Communicator "world" of 3 ranks: waiting for rank 1, for ' in text
    assert "not in a collective; its last call was recv(float64[1], from rank 0, tag 7)" in text
    assert "  send(float64[1], to rank 2, tag 7)\n" in text
    assert "\x1b" not in text and r"even\x1b[2J" in text


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_it_shows_a_rank_that_cannot_answer(shell, number):
    pids = start(shell, STUCK.replace("rank == 1", "True"))
    os.kill(pids[1], number)
    (job.until_stopped if number == signal.SIGSTOP else job.until_ended)(pids[1])
    rank = json.loads(status(shell, pids[0], "--json")[1])[0]["ranks"][1]
    assert rank["pid"] == pids[1] and "broadcast(float64[3], root 0)" in rank["description"]
    assert rank["state"] == ("silent" if number == signal.SIGSTOP else "left")
    assert ("stopped by a signal" in rank["description"]) == (number == signal.SIGSTOP)


def test_a_process_must_be_a_rank_or_have_started_one(shell):
    pids = start(shell)
    other = shell.start("100", program=["sleep"]).pid
    code, _, error = status(shell, other)
    assert code == 2 and error.startswith(f"plait: process {other} is no rank")
    assert status(shell, 1 << 23)[::2] == (2, f"plait: there is no process {1 << 23}\n")
    world, *_ = json.loads(status(shell, os.getpid(), "--json")[1])
    assert [rank["pid"] for rank in world["ranks"]] == pids


def test_it_shows_a_job_that_is_stuck_in_start_up(shell):
    source = (
        "print(os.getpid(), flush=True); import plait; time.sleep(100 * (rank == 1)); plait.init()"
    )
    pids = start(shell, source)
    wait_until(lambda: not status(shell, pids[0])[0])
    wait_until(lambda: states(shell, pids[0]) == ["starting", "absent", "starting"])
    assert "A start-up of 3 ranks" in status(shell, pids[2])[1]
