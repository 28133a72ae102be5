"""A handshake's waits end with whatever the deadline's check raises."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import plait
from plait.bootstrap import sockets
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.transports import handshake, local_peers, tcp
from plait.settings import read_settings


class Table:
    """A rendezvous for threads."""

    host, secret = "127.0.0.1", bytes(32)

    def __init__(self, rank, values, barrier):
        self.rank, self.values, self.barrier = rank, values, barrier

    def exchange(self, value):
        self.values[self.rank] = value
        self.barrier.wait(20)
        values = list(self.values)
        self.barrier.wait(20)
        return values


def skip_hello(monkeypatch, stack):
    monkeypatch.setattr(sockets, "say_hello", lambda *_: None)
    return 0


def skip_sharing(monkeypatch, stack):
    share = local_peers.LocalPeers.share_memory
    monkeypatch.setattr(
        local_peers.LocalPeers, "share_memory", lambda near, peer: peer and share(near, peer)
    )
    return 0


def dial_a_full_queue(monkeypatch, stack):
    full, dial = (
        stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0)),
        tcp._connect,
    )
    stack.enter_context(socket.create_connection(full.getsockname()))
    monkeypatch.setattr(tcp, "_connect", lambda *args: dial(*args[:2], full.getsockname()))
    return 1


@pytest.mark.parametrize(
    "reason", [plait.PeerLostError("gone", [5]), ConnectionError(), EOFError()]
)
@pytest.mark.parametrize(
    ("transport", "hold_up"),
    [("shm", skip_hello), ("tcp", skip_hello), ("shm", skip_sharing), ("tcp", dial_a_full_queue)],
)
def test_a_check_ends_the_wait_and_nothing_stays_open(monkeypatch, transport, hold_up, reason):
    settings = read_settings({"PLAIT_TRANSPORT": transport, "PLAIT_TUNING": "off"})
    values, barrier, done, looks = [None] * 2, threading.Barrier(2), threading.Event(), []
    before = os.listdir("/proc/self/fd")

    def check():
        looks.append(None)
        if len(looks) == 5:
            raise reason

    def other(rank):
        def until_done():
            if done.is_set():
                raise threading.BrokenBarrierError

        # The rank that gives up closes its links before `done` is set, and that may be seen first.
        endings = threading.BrokenBarrierError, plait.PeerLostError
        with ExitStack() as stack, suppress(*endings):
            table = Table(rank, values, barrier)
            handshake.connect(table, rank, 2, settings, Deadline(20, until_done), stack)
            done.wait(20)

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        rank = hold_up(monkeypatch, stack)
        peer = pool.submit(other, 1 - rank)
        with pytest.raises(type(reason)) as caught:
            table = Table(rank, values, barrier)
            handshake.connect(table, rank, 2, settings, Deadline(20, check), stack)
        done.set()
        barrier.abort()
        peer.result()
    assert caught.value is reason
    assert set(os.listdir("/proc/self/fd")) <= set(before)  # The collector may close older ones.
