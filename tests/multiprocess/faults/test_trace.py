"""PLAIT_TRACE."""

import json
import os
import resource
import signal
import time
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_concurrency import holdings, until_holdings_are
from tests.support import job
from tests.support.shell import wait_until

ODD_NAME = 'a "b"\\\n}\n]é'


def tracks(path):
    """The calls and the instants, by the names of their process and track."""
    events = json.loads(path.read_text())
    names = {
        (e["name"], e["pid"], e.get("tid")): e["args"].get("name") for e in events if e["ph"] == "M"
    }
    ranks = {pid: name for (what, pid, _), name in names.items() if what == "process_name"}
    found, spans = defaultdict(list), defaultdict(list)
    for event in (each for each in events if each["ph"] != "M"):
        found[ranks[event["pid"]], names["thread_name", event["pid"], event["tid"]]].append(event)
        if event["ph"] == "X":
            spans[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert all(a[1] <= b[0] + 1e-3 for each in spans.values() for a, b in pairwise(each))
    return found


def traced(rank):
    before = holdings()
    with plait.init() as comm, comm.split(ODD_NAME, -rank) as other:
        if rank:
            job.until_waiting(other, 1)
        other.all_reduce(np.ones(1000, np.float32), algorithm="ring")
        works = [other.barrier(async_op=True) for _ in range(3)]
        works += [comm.recv(np.ones(2), 1 - rank, tag, async_op=True) for tag in range(3)]
        works += [comm.send(np.ones(2), 1 - rank, tag, async_op=True) for tag in range(3)]
        for work in works:
            work.wait()
    with plait.init() as comm:  # The same job goes on in the same file.
        comm.broadcast(np.ones(5))
    until_holdings_are(before)


def test_one_file_has_every_ranks_calls_and_only_this_jobs(tmp_path):
    (path := tmp_path / "trace.json").write_text("left over")
    for _ in range(2):
        job.run(2, traced, init=False, env={"PLAIT_TRACE": str(path)})
    found = tracks(path)
    for rank in ("rank 0", "rank 1"):
        calls = [event for event in found[rank, f"world/{ODD_NAME}"] if event["ph"] == "X"]
        assert [event["name"] for event in calls] == ["all_reduce"] + ["barrier"] * 3
        facts = calls[0]["args"]
        assert (facts["number"], facts["bytes"]) == (1, 4000) and "ring" in facts["algorithm"]
        assert facts["call"] == "all_reduce(float32[1000], sum)"
        messages = sorted(event["name"] for event in found[rank, "world: messages"])
        assert messages == ["recv"] * 3 + ["send"] * 3
        assert found[rank, "world"][-1]["name"] == "broadcast"
    waiting, early, late = (
        next(event for event in found[rank, f"world/{ODD_NAME}"] if event["ph"] == phase)
        for rank, phase in [("rank 0", "i"), ("rank 0", "X"), ("rank 1", "X")]
    )
    assert (waiting["name"], waiting["args"]["for"]) == ("waiting", "0")
    assert early["ts"] < waiting["ts"] < late["ts"] < early["ts"] + early["dur"]


def until_written(path, calls, mark=b""):
    def is_written():
        text = path.read_bytes()
        return text.count(b'"ph":"X"') >= calls and mark in text and text.endswith(b"\n]\n")

    wait_until(is_written)


def killed(comm, path):
    comm.barrier()
    if comm.rank:
        until_written(path, 2, b"all_reduce")  # Both barriers, and that rank 0 waits.
        with path.open("r+b") as file:  # As if the signal came in the middle of a write.
            file.seek(-2, os.SEEK_END)
            file.write(b',{"ph":"X","pid":2,"args":{"call":"}')
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(plait.PeerLostError):
        comm.all_reduce(np.ones(1))


def test_the_trace_of_a_killed_job_is_whole(tmp_path):
    path = tmp_path / "new" / "plait-trace.json"
    job.run(2, killed, path, env={"PLAIT_TRACE": f"{path.parent}/"}, may_die=[1])
    found = tracks(path)
    assert found["rank 1", "world"][-1]["name"] == "barrier"
    last = found["rank 0", "world"][-1]
    assert last["name"] == "all_reduce" and last["args"]["failed"]


def without_room(comm, path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    assert [comm.all_reduce(np.ones(1))[0] for _ in range(10)] == [2] * 10
    until_written(path, 20)
    assert [comm.all_reduce(np.ones(1))[0] for _ in range(2000)] == [2] * 2000
    time.sleep(0.5)


def test_a_full_disk_ends_the_trace_and_not_the_job(tmp_path):
    path = tmp_path / "plait-trace.json"
    job.run(2, without_room, path, env={"PLAIT_TRACE": str(tmp_path)})
    assert len(tracks(path)["rank 1", "world"]) >= 10


@pytest.mark.parametrize("path", ["/dev/null", "/proc/none/trace.json"])
def test_a_file_that_cannot_be_written_is_an_error(path, no_launcher, monkeypatch):
    monkeypatch.setenv("PLAIT_TRACE", path)
    with pytest.raises(plait.PlaitError, match=f"PLAIT_TRACE: cannot write to {path}"):
        plait.init()
