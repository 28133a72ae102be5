"""Heartbeats find a silent host, and take no busy or suspended rank for one."""

import os
import signal
import time

import numpy as np
import pytest

import plait
from tests.multiprocess import libfabric
from tests.support import job
from tests.support.shell import wait_until

QUICK = job.SHORT_HEARTBEAT
TOO_LONG = job.HEARTBEAT_SECONDS + 1


def poll(work):
    wait_until(work.done)
    work.wait()


WAITS = {
    "ring": lambda comm: comm.all_reduce(np.ones(1 << 20), algorithm="ring"),
    "barrier": lambda comm: comm.barrier(),
    "receive": lambda comm: comm.recv(np.ones(1), 3 - comm.rank),
    "polled receive": lambda comm: poll(comm.recv(np.ones(1), 3 - comm.rank, async_op=True)),
    "send": lambda comm: comm.send(np.ones(1 << 20), 3 - comm.rank),
}


def cut_off(comm, wait, ready, cut):
    comm.barrier()
    ready.wait()
    if comm.rank == 0:
        time.sleep(0.1)
        cut()
    with pytest.raises(plait.PeerLostError) as caught:
        while True:
            WAITS[wait](comm)
    return set(caught.value.ranks)


@pytest.mark.parametrize("wait", WAITS)
def test_each_side_of_a_cut_names_the_other(cluster, wait):
    here, there = cluster.host(), cluster.host()
    places = [here, here, there, there]
    cut = cluster.unplugging(there)
    named = job.run(4, cut_off, wait, job.muster(4), cut, env=QUICK, places=places)
    assert all(named) and named[0] | named[1] <= {2, 3} and named[2] | named[3] <= {0, 1}


def far_rank_freezes(comm, source):
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(
        plait.PeerLostError, match=rf"rank 1 fell silent.* {job.HEARTBEAT_SECONDS} s"
    ) as caught:
        comm.barrier() if source == "all" else comm.recv(np.ones(1))
    assert caught.value.ranks == [1]


@pytest.mark.parametrize("source", ["all", "any"])
@pytest.mark.parametrize("kind", ["tcp", "fabric"])
def test_a_frozen_rank_on_another_host_is_silent(kind, source):
    if kind == "fabric":
        libfabric.require()
    job.run(2, far_rank_freezes, source, env=job.TRANSPORTS[kind] | QUICK, may_die=[1])


def held_up(comm):
    pids = comm.all_gather(os.getpid())
    if comm.rank == 0:
        job.hold_the_gil(TOO_LONG + 1)
    assert comm.all_reduce(1) == 3
    if comm.rank == 2:  # The others wait for it, and all are suspended together.
        job.until_waiting(comm, 0)
        job.until_waiting(comm, 1)
        if not (child := os.fork()):
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for pid in pids:
                    os.kill(pid, number)
                    time.sleep(0.2)
                time.sleep(TOO_LONG * (number == signal.SIGSTOP))
            os._exit(0)
        os.waitpid(child, 0)
    assert comm.all_reduce(1) == 3


def test_neither_a_busy_rank_nor_a_suspended_job_is_lost():
    job.run(3, held_up, env=job.TCP | QUICK)


def frozen_for_a_while(comm):
    pids = comm.all_gather(os.getpid())
    comm.barrier()
    if comm.rank:
        os.kill(os.getpid(), signal.SIGSTOP)
        return comm.barrier()
    job.until_stopped(pids[1])
    work = comm.barrier(async_op=True)
    time.sleep(TOO_LONG)
    assert not work.done()
    os.kill(pids[1], signal.SIGCONT)
    return work.wait()


def test_a_frozen_rank_on_this_host_may_go_on():
    job.run(2, frozen_for_a_while, env=QUICK)


def outage(comm, ready, cut, mend):
    comm.barrier()
    ready.wait()
    time.sleep(0.3)
    if comm.rank == 0:
        cut()
    time.sleep(TOO_LONG)
    if comm.rank == 0:
        mend()
    ready.wait()
    time.sleep(1 + comm.rank)
    assert comm.all_reduce(1) == 2


def test_an_outage_between_calls_does_no_harm(cluster):
    places = [cluster.host(), cluster.host()]
    steps = cluster.unplugging(places[1]), cluster.unplugging(places[1], "up")
    job.run(2, outage, job.muster(2), *steps, env=QUICK, places=places)


def one_interface_cut(comm, ready, cut):
    x = np.ones(1 << 20)
    comm.all_reduce(x, "max")
    ready.wait()
    if comm.rank == 0:
        cut()
    with pytest.raises(plait.PeerLostError, match="is cut"):
        while True:
            comm.all_reduce(x, "max")


def test_a_cut_line_is_found_although_heartbeats_get_through(cluster):
    places = [cluster.host(interfaces=2) for _ in range(2)]
    env = QUICK | {"PLAIT_INTERFACE": "eth0,eth1", "PLAIT_CHANNELS": "2"}
    cut = cluster.unplugging(places[1], interface=1)
    job.run(2, one_interface_cut, job.muster(2), cut, env=env, places=places)


def most_have_finished(comm):
    if comm.rank == 1:
        time.sleep(10)  # For a rank never heard from, heartbeats allow 8 s.
    return comm.reduce(np.ones(1), algorithm="binomial")


def test_ranks_that_have_done_their_part_and_left_are_not_silent():
    assert job.run(8, most_have_finished, env=job.TCP)[0] == 8


def silent_elsewhere(comm):
    pair = comm.split("pair" if comm.rank else None)
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(plait.PeerLostError, match="fell silent") as caught:
        pair.barrier() if pair else job.until_left(comm, 2) or comm.recv(np.ones(1), 2)
    return caught.value.ranks


def test_a_rank_that_another_found_silent_is_not_said_to_have_left():
    assert job.run(3, silent_elsewhere, env=job.TCP | QUICK, may_die=[1])[0] == [1]
