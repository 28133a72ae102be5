"""PLAIT_THREADS: several threads work on one long call."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.bench.tuner import tune
from plait.compiler.plan import Protocol
from plait.planner.candidates import Choice
from plait.planner.tuning import read_table
from plait.topology import discovery
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until

LONG = 1 << 22


def on_cores(rank, cores, function, *arguments):
    patch(discovery, "allowed_cores", lambda: list(cores[rank] if cores else range(64)))
    patch(discovery, "core_quota", lambda: 64.0)
    with plait.init() as comm:
        return function(comm, *arguments)


def run(size, function, *arguments, threads=4, cores=None, **options):
    env = {"PLAIT_THREADS": str(threads)}
    return job.run(size, on_cores, cores, function, *arguments, init=False, env=env, **options)


def workers():
    found = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_text() == "plait-worker\n":
                found.append(task)
    return found


def are_asleep():
    return all((task / "stat").read_text().split()[2] == "S" for task in workers())


def page_faults():
    """Of the workers. Whoever first writes to a page of an output has one."""
    return sum(int((task / "stat").read_text().split()[9]) for task in workers())


def same_bits(comm):
    values = np.random.default_rng(comm.rank).normal(size=(comm.size * 997, 53)).astype(np.float32)
    shared = comm.empty(values.shape, values.dtype)
    cases = {
        "all_reduce": ["one_shot", "two_shot", "ring", "double_tree"],
        "reduce": ["binomial"],
        "broadcast": ["chain"],
        "all_gather": ["direct", "bruck"],
        "reduce_scatter": ["direct", "ring"],
        "all_to_all": ["direct"],
    }
    for collective, names in cases.items():
        for name in names:
            for x in (np.empty_like(values), shared, np.empty((len(values), 60), "f4")[:, :53]):
                results = []
                for threads in (1, 2, 3):
                    x[...] = values
                    choice = Choice(name, Protocol.simple, 3, threads)
                    result = getattr(comm, collective)(x, algorithm=choice)
                    results.append(None if result is None else result.tobytes())
                assert len(set(results)) == 1, (collective, name)
    assert len(workers()) == 2


@pytest.mark.parametrize("size", [2, 3])
def test_threads_change_no_bits(size):
    run(size, same_bits)


def life_of_workers(comm):
    comm.all_reduce(np.ones(20_000))
    assert not workers()
    x = np.arange(LONG)
    assert np.array_equal(comm.all_gather(x), x)
    assert len(workers()) == 3
    wait_until(are_asleep)
    before = page_faults()
    wait_until(lambda: comm.all_gather(x) is not None and page_faults() > before + 2)
    if not (child := os.fork()):
        comm.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    comm.close()
    wait_until(lambda: not workers())


def test_workers_start_for_a_long_call_and_end_with_their_communicator():
    run(1, life_of_workers)


def count_workers(comm):
    comm.all_gather(np.ones(LONG))
    return len(workers())


@pytest.mark.parametrize(
    ("cores", "threads"),
    [([range(3)], 3), ([range(7)] * 2, 3), ([range(2), range(2, 9)], 2), ([[0], range(1, 9)], 1)],
)
def test_threads_are_limited_by_the_rank_with_the_fewest_cores(cores, threads):
    assert set(run(len(cores), count_workers, cores=cores)) == {threads - 1}


def two_communicators(comm):
    with comm.split(0) as other:
        for _ in range(3):
            works = [each.all_reduce(np.arange(LONG), async_op=True) for each in (comm, other)]
            turned = comm.all_reduce(np.arange(LONG).reshape(-1, 1024).T)
            assert np.array_equal(turned.T.ravel(), 2 * np.arange(LONG))
            assert all(np.array_equal(work.wait(), turned.T.ravel()) for work in works)
    assert len(workers()) == 3


def test_communicators_share_the_workers():
    run(2, two_communicators)


def ended_midway(comm, number):
    x = comm.empty(LONG, np.int64)
    comm.all_reduce(x)
    assert workers()
    if comm.rank == 1:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.05, os.kill, (os.getpid(), number)).start()
    with pytest.raises(KeyboardInterrupt if comm.rank else plait.PlaitError) as caught:
        while True:
            comm.all_reduce(x)
    wait_until(are_asleep)
    comm.abort()
    return caught.type


def test_a_killed_peer_ends_the_call():
    assert run(2, ended_midway, signal.SIGKILL, may_die=[1])[0] is plait.PeerLostError


def test_ctrl_c_ends_the_call():
    run(2, ended_midway, signal.SIGINT)


def other_length(comm):
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(np.ones(LONG - comm.rank))


def test_threads_notice_a_mismatch():
    run(2, other_length)


def test_the_tuner_times_threads(tmp_path):
    run(2, tuned, tmp_path / "table.json", threads=2)
    times = read_table(tmp_path / "table.json")[0]["collectives"]["gather"]["microseconds"]
    assert times["direct simple 2 on 2 threads"][0] and times["direct simple 2"][0]


def tuned(comm, path):
    tune(comm, ["gather"], max_bytes=32, path=path)
