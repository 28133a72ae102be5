"""PLAIT_PORTS: one port for each rank of a host is enough, where a firewall allows no more."""

import os
import signal
import socket
import time
from contextlib import ExitStack

import numpy as np
import pytest

import plait
from plait.bootstrap import shared_listener
from plait.bootstrap.tokens import token_of
from plait.runtime.launcher.environment import job_environment
from plait.settings import read_settings
from tests.multiprocess.bootstrap.test_startup import CheckedStore
from tests.support import job
from tests.support.network import own_listening_ports, tcp_ports
from tests.support.patching import patch
from tests.support.shell import wait_until

MASTER = {"MASTER_PORT": "29500"}
TWO_PORTS = MASTER | {"PLAIT_PORTS": "20000-20001"}
TIME_WAIT = "06"


@pytest.fixture
def places(cluster):
    """Two ranks on each of two hosts."""
    hosts = [cluster.host(interfaces=2) for _ in range(2)]
    for host in hosts:
        host.firewall("20000-20001, 29500")
    return [hosts[0], hosts[0], hosts[1], hosts[1]]


@pytest.mark.parametrize(
    ("text", "ports", "name"),
    [
        ("20000", (20000,), "20000"),
        ("20000-20002", (20000, 20001, 20002), "20000-20002"),
        (" 7 - 8, 65535 ,8,1", (1, 7, 8, 65535), "1,7-8,65535"),
    ],
)
def test_ranges_and_lists(text, ports, name):
    assert read_settings({"PLAIT_PORTS": text}).ports == ports
    assert shared_listener.name_ports(ports) == name


@pytest.mark.parametrize("text", ["0", "65536", "9-8", "1-2-3", "5,", "-5", "5:9", "1_0", "http"])
def test_a_bad_value_is_named(text):
    with pytest.raises(ValueError, match=f"PLAIT_PORTS is '{text}', but must be a port from 1"):
        read_settings({"PLAIT_PORTS": text})


def exercise(comm):
    x = np.arange(300_000.0)
    assert (comm.all_reduce(x.copy()) == comm.size * x).all()
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm.sendrecv(x + comm.rank, after, out := np.empty_like(x), before)
    assert (out == x + before).all()


def many_at_once(rank, store):
    with ExitStack() as stack:
        comms = [stack.enter_context(plait.init(store=store)) for _ in range(3)]
        comms.append(stack.enter_context(comms[0].split(rank % 2)))
        for comm in comms:
            exercise(comm)
        ports = own_listening_ports()
        comms[0].barrier()
    assert not own_listening_ports()
    return ports


@pytest.mark.parametrize("more", [{}, {"PLAIT_ENCRYPT": "1"}], ids=["clear", "encrypted"])
def test_one_port_serves_all_of_a_rank(places, store, more):
    env = TWO_PORTS | more | {"PLAIT_INTERFACE": "eth0,eth1", "PLAIT_CHANNELS": "2"}
    seen = job.run(4, many_at_once, store, init=False, places=places, env=env)
    for of_host in seen[:2], seen[2:]:
        assert sorted(map(sorted, of_host)) == [[20000], [20001]]


def failing(rank, store=None):
    patch(shared_listener, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(plait.PlaitError) as caught:
        plait.init(store=store)
    return str(caught.value)


def test_the_firewall_stops_a_job_without_the_setting(places):
    for error in job.run(4, failing, init=False, places=places, env=MASTER):
        assert "cannot reach rank" in error and "PLAIT_PORTS" in error


def failing_on_the_second_host(rank):
    if rank >= 2:
        del os.environ["PLAIT_PORTS"]
    return failing(rank)


def test_a_host_without_the_setting_is_found_at_start_up(places):
    for error in job.run(4, failing_on_the_second_host, init=False, places=places, env=TWO_PORTS):
        assert "cannot reach rank" in error and "PLAIT_PORTS, on every rank" in error


def test_all_ranks_learn_that_no_port_is_free(places):
    env = MASTER | {"PLAIT_PORTS": "20000"}
    for error in job.run(4, failing, init=False, places=places, env=env):
        assert "no port of PLAIT_PORTS=20000 is free on 10.77.0." in error


def failing_with_a_port_taken(rank, store):
    with socket.create_server(("", 20000 + rank)):
        return failing(rank, store)


def test_all_ranks_learn_that_rank_0_has_no_port_for_a_store(cluster, tmp_path):
    arguments = failing_with_a_port_taken, CheckedStore(tmp_path)
    places, env = [cluster.host(), cluster.host()], {"PLAIT_PORTS": "20000"}
    for error in job.run(2, *arguments, init=False, places=places, env=env):
        assert "no port of PLAIT_PORTS=20000 is free" in error


def failing_without_privilege(rank):
    os.setuid(65534)
    return failing(rank)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_all_ranks_learn_that_a_port_needs_privilege(cluster):
    places = [cluster.host(), cluster.host()]
    env = MASTER | {"PLAIT_PORTS": "443", "PLAIT_TOKEN": "token"}
    for error in job.run(2, failing_without_privilege, init=False, places=places, env=env):
        assert "may not listen on a port of PLAIT_PORTS=443" in error


@pytest.mark.parametrize("ports", ["20000-28998", "20000-28999"])
def test_plait_run_keeps_its_master_port_out_of_the_ranks_ports(ports):
    chosen = int(job_environment({"PLAIT_PORTS": ports}, 2, 1)["MASTER_PORT"])
    assert chosen not in read_settings({"PLAIT_PORTS": ports}).ports


def beside_another_program(rank):
    with socket.create_server(("", 20000 + rank)), plait.init() as comm:
        exercise(comm)
        return own_listening_ports() - {20000 + rank}


def test_a_taken_port_and_master_port_are_passed_over(cluster):
    env = {"MASTER_PORT": "19999", "PLAIT_PORTS": "19999-20001"}
    places = [cluster.host(), cluster.host()]
    assert job.run(2, beside_another_program, init=False, places=places, env=env) == [
        {20001},
        {20000},
    ]


def leaving_a_connection_behind(comm):
    """Only the end that closes first lingers, and for this caller that is the listener's."""
    exercise(comm)
    with socket.create_connection(comm.internal.endpoints[comm.rank].ports[0], 20) as caller:
        caller.sendall(token_of(b"nobody"))
        while caller.recv(100):
            pass


def test_a_job_can_be_restarted_at_once(places):
    job.run(4, leaving_a_connection_behind, places=places, env=TWO_PORTS)
    lingering = {port for place in places for port, _ in tcp_ports(TIME_WAIT, place.holder)}
    assert lingering >= {20000, 20001}
    job.run(4, exercise, places=places, env=TWO_PORTS)


def loopback_first(rank, store):
    """The first group takes its ports in one order, and rank 0 then needs one on every address."""
    if rank < 2:
        os.environ["PLAIT_TRANSPORT"] = "tcp"
        inner = plait.init(size=2, rank=1 - rank)
        del os.environ["PLAIT_TRANSPORT"]
    with plait.init(store=store) as comm:
        exercise(comm)
        ports = own_listening_ports()
    if rank < 2:
        exercise(inner)
    return len(ports)


def test_a_rank_keeps_its_number_on_further_addresses(places, tmp_path):
    arguments = loopback_first, CheckedStore(tmp_path)
    assert job.run(4, *arguments, init=False, places=places, env=TWO_PORTS) == [1] * 4


def shrinking(comm):
    for victim in (3, 0):
        exercise(comm)
        comm.barrier()
        if comm.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(plait.PeerLostError):
            while True:
                comm.barrier()
        comm = comm.shrink()
    exercise(comm)
    return comm.size, len(own_listening_ports())


def test_shrink_needs_no_further_port(places):
    seen = job.run(4, shrinking, places=places, env=TWO_PORTS, may_die=[0, 3])
    assert seen[1:3] == [(2, 1)] * 2


def forking(comm):
    (port,) = own_listening_ports()
    if not (child := os.fork()):
        time.sleep(60)
        os._exit(0)
    try:
        wait_until(lambda: len(os.listdir(f"/proc/{child}/fd")) < len(os.listdir("/proc/self/fd")))
        comm.close()
        with plait.init() as again:
            exercise(again)
            assert own_listening_ports() == {port}
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_a_forked_child_keeps_no_port(cluster):
    places = [cluster.host(), cluster.host()]
    job.run(2, forking, places=places, env=MASTER | {"PLAIT_PORTS": "20000"})
