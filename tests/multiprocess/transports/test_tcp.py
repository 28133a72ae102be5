"""What is TCP's own: sockets opened on first use, strangers, and links that are not a full mesh."""

import os
import pickle
import signal
import socket
import stat
import struct
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import plait
from plait.runtime.survey import survey
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until


def tcp_sockets():
    """The local addresses of those that listen, and the number of the others."""
    listening, connected = [], 0
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                with socket.socket(fileno=os.dup(fd)) as each:
                    if each.family == socket.AF_UNIX:
                        continue
                    if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        listening.append(each.getsockname()[:2])
                    else:
                        connected += 1
    return listening, connected


def count_sockets(comm, counted):
    before = tcp_sockets()[1]
    counted.wait()
    return before


def test_start_up_opens_no_full_mesh():
    assert job.run(12, count_sockets, job.muster(12), env=job.TCP) == [4] * 12


def both_dial(comm):
    for turn in range(30):
        with comm.split(0) as fresh:
            before = tcp_sockets()[1]
            assert fresh.all_reduce(np.full(3, turn), algorithm="one_shot")[0] == 2 * turn
            fresh.barrier(algorithm="one_shot")
            # The control thread closes the spare one.
            wait_until(lambda before=before: tcp_sockets()[1] <= before + 1, 20, pause=0.001)
            comm.barrier()


def test_ranks_that_dial_each_other_at_once_keep_one_socket():
    job.run(2, both_dial, env=job.TCP | {"PLAIT_CHANNELS": "1"})


def among_strangers(comm):
    (address,), _ = tcp_sockets()
    assert address[0] == "127.0.0.1"
    greetings = [
        b"",
        b"\x00",
        b"GET / HTTP/1.1\r\n\r\n" * 50,
        b"\xff" * 100_000,
        *(struct.pack("<IIQ", 1 - comm.rank, line, 12345) for line in (0, 1, 64, 65, 66, 1 << 31)),
    ]
    with ExitStack() as stack:
        callers = []
        for greeting in greetings * 20:
            callers.append(stack.enter_context(socket.create_connection(address, 10)))
            with suppress(ConnectionError):
                callers[-1].sendall(greeting)
        x = np.arange(100_000.0)
        assert (comm.all_reduce(x.copy()) == 2 * x).all()
        comm.sendrecv(x, 1 - comm.rank, out := np.empty_like(x), 1 - comm.rank)
        assert (out == x).all()
        assert tcp_sockets()[1] < len(callers) + 80
        for caller in callers[2 : len(greetings)]:  # They are told nothing.
            with suppress(ConnectionError):
                assert caller.recv(1) == b""
        comm.barrier()


def test_strangers_are_dropped_and_disturb_nothing():
    job.run(2, among_strangers, env=job.TCP)


def over_ipv6(comm):
    assert [host for host, _ in tcp_sockets()[0]] == ["::1"]
    assert (comm.all_reduce(np.ones(300_000)) == 3).all()


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    job.run(3, over_ipv6, env=job.TCP | {"PLAIT_INTERFACE": "::1"})


def with_unknown_interface(rank):
    with pytest.raises(plait.PlaitError, match=r"rank 1 cannot use the network.*'nowhere0'.* lo "):
        plait.init()


def test_every_rank_learns_of_an_unknown_interface():
    def env(rank):
        return job.TCP | {"PLAIT_INTERFACE": "nowhere0" * (rank == 1)}

    job.run(3, with_unknown_interface, init=False, env=env)


def waiting_without_a_link(comm, delay):
    if comm.rank == 2:
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)
    if comm.rank == 0:
        time.sleep(0.5 - delay)
        with pytest.raises(plait.PeerLostError) as caught:
            comm.recv(np.empty(1), 2)
        return caught.value.ranks


@pytest.mark.parametrize("delay", [0, 0.5], ids=["before the wait", "during it"])
def test_the_loss_of_a_peer_without_a_link_is_noticed(delay):
    assert job.run(4, waiting_without_a_link, delay, env=job.TCP, may_die=[2])[0] == [2]


def second_hand(comm, folder):
    if comm.rank == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    if comm.rank in (0, 2):
        if comm.rank == 0:
            wait_until((folder / "2").exists)
        with pytest.raises(plait.PeerLostError) as caught:
            comm.recv(np.empty(1), 6 if comm.rank else 2)
        comm.close()
        (folder / str(comm.rank)).touch()
        return caught.value.ranks
    wait_until((folder / "0").exists)


def test_news_of_a_loss_reaches_ranks_that_have_no_link_to_its_witness(tmp_path):
    assert job.run(8, second_hand, tmp_path, env=job.TCP, may_die=[6])[0] == [6]


def late_reader(comm):
    x = np.arange(3_000_000) * (comm.rank == 0)
    if comm.rank:
        time.sleep(0.3)
    assert (comm.broadcast(x) == np.arange(3_000_000)).all()
    if comm.rank == 0:
        comm.close()


def test_a_sender_may_leave_while_its_bytes_are_under_way():
    job.run(2, late_reader, env=job.TCP)


def without_pickles(comm):
    def refuse(*_):
        raise AssertionError("something from a peer was unpickled")

    pickle.loads, loads = refuse, pickle.loads
    assert comm.split("all").all_reduce(1) == len(survey(comm)["ranks"]) == 3
    patch(pickle, "loads", loads)


def test_only_the_object_collectives_unpickle():
    job.run(3, without_pickles, env=job.two_hosts)


def spending_credit(comm, folder):
    x = np.zeros(16_000, np.uint8)
    for count, mark in ((5, "received"), (14, "sent")):
        if comm.rank == 0:
            for _ in range(count):
                comm.send(x, 1)
        if comm.rank == 1 and mark == "received":
            time.sleep(0.2)
            for _ in range(count):
                comm.recv(x, 0)
        if comm.rank == (mark == "received"):
            (folder / mark).touch()
        wait_until((folder / mark).exists)
    for _ in range(14 * comm.rank):
        comm.recv(x, 0)


def test_the_first_credit_leaves_although_its_rank_makes_no_further_call(tmp_path):
    job.run(2, spending_credit, tmp_path, env=job.TCP, deadline=20)
