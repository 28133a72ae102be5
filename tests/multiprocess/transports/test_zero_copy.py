"""Long calls over TCP, in which the kernel reads payloads from the caller's own pages."""

import os
import resource
import signal
import time

import numpy as np
import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH
from plait.compiler.passes.recall import recall_loans
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.compiler.verifier.stable import find_stable
from plait.planner import candidates
from plait.planner.spec import PlanKey
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.cases import check_call
from tests.support import job
from tests.support.patching import patch

LONG = 4 << 20


def stable(collective, name, ranks):
    schedule = plait.compile(plait.algorithms.get(collective, name), ranks)
    graph = Graph(recall_loans(schedule, lambda a, b: False))
    places = find_stable(graph, find_order(graph))
    return sorted(str(place) for node, place in places.items() if graph.sites[node].rank == 0)


def test_a_payload_lasts_only_if_nothing_can_overwrite_it_before_it_is_received():
    assert stable("all_reduce", "two_shot", 3) == ["input[1]", "input[2]", "output[0]"]
    assert stable("all_gather", "direct", 2) == ["input[0]"]
    assert stable("all_reduce", "one_shot", 2) == []  # In place, the sum may come first.


def is_zero_copy(comm, collective):
    return comm.internal.planning.plans(PlanKey(collective))[-1][1].closing_barrier is not None


def always_zero_copy(rank, label, rounds):
    patch(candidates, "_CLOSING_OVERHEAD", -1e9)
    comm = plait.init()
    assert is_zero_copy(comm, "gather")
    every_algorithm(comm, label, rounds)
    for seed in range(rounds * 20):
        check_call(comm, seed, "all_reduce", None)


@pytest.mark.parametrize(("size", "transport"), [(2, "tcp"), (3, "tcp"), (4, "mixed")])
def test_zero_copy_calls_are_right(size, transport, soak):
    env = job.TRANSPORTS[transport]
    job.run(size, always_zero_copy, "zero_copy", 2 * soak, init=False, env=env, deadline=120 * soak)


def changing_it_afterwards(comm, descriptors):
    assert is_zero_copy(comm, "broadcast")
    x = np.zeros(LONG // 8)
    comm.broadcast(x[:1])
    comm.barrier()
    if not descriptors:  # Without a pipe, the payload is copied.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (os.dup(0), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )
    for turn in range(1, 4):
        if comm.rank:
            time.sleep(0.1)
            assert (comm.broadcast(x) == turn).all()
        else:
            x[:] = turn
            comm.broadcast(x)
            x[:] = -1


@pytest.mark.parametrize("descriptors", [True, False])
def test_an_array_is_the_callers_again_once_the_call_returns(descriptors):
    env = job.TCP | {"PLAIT_CHANNELS": "1"}
    job.run(2, changing_it_afterwards, descriptors, env=env)


def giving_up(rank, ready):
    patch(candidates, "_CLOSING_OVERHEAD", -1e9)
    comm = plait.init()
    x = np.ones(48 << 7) * (rank == 0)  # It fits the sockets' buffers.
    pids = comm.all_gather(os.getpid())
    comm.broadcast(x.copy())
    ready.wait()
    if rank == 0:
        job.until_waiting(comm, 1)
        with job.frozen(pids[1]):
            job.when_waiting(comm, comm.abort)
            with pytest.raises(plait.PlaitError):
                comm.broadcast(x)
            x[:] = 666
        job.until_ended(pids[1])
    else:
        with pytest.raises(plait.PeerLostError):
            comm.broadcast(x)


def test_a_rank_that_gives_up_cannot_change_what_its_peer_returns():
    job.run(2, giving_up, job.muster(2), init=False, env=job.TCP)


def into_a_closed_socket(comm):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    x, receiver = np.ones(LONG), comm.broadcast(os.getpid(), 1)
    comm.broadcast(x)
    if comm.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    job.until_ended(receiver)
    with pytest.raises(plait.PeerLostError):
        comm.broadcast(x)


def test_a_dead_receiver_raises_no_signal():
    job.run(2, into_a_closed_socket, env=job.TCP, may_die=[1])


@plait.algorithm(plait.AllReduce, chunks=1)
def reusing_its_output(p):
    """Rank 0 sends a partial sum from its output, and then copies its input over it."""
    x, y = ([p.chunk(rank, buffer, 0) for rank in p.ranks] for buffer in (INPUT, OUTPUT))
    far = p.reduce(x[:2], into=y[0]).copy(2, SCRATCH, 0)
    y[0].copy(0, SCRATCH, 0)
    again = p.reduce([x[0].copy(0, OUTPUT, 0), x[1]], into=p.chunk(0, SCRATCH, 1), channel=1)
    again.copy(1, SCRATCH, 0).reduce(x[2]).copy(1, OUTPUT, 0)
    p.reduce([far, x[2]], into=y[2]).copy(0, OUTPUT, 0)


def out_of_place(comm):
    for _ in range(2):
        x = np.full(1 << 17, comm.rank + 1.0)
        time.sleep(0.2 * (comm.rank == 2))
        assert (comm.all_reduce(x, out=np.empty_like(x), algorithm=reusing_its_output) == 6).all()


def test_a_copy_that_is_onto_itself_only_in_place_still_ends_a_payload():
    job.run(3, out_of_place, env=job.TCP)
