"""One listener hands callers to several owners, and tells a probe when an owner has gone."""

import os
import select
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from plait.bootstrap.shared_listener import SharedListener
from plait.bootstrap.tokens import NO_RECEIVER, token_of
from plait.runtime.faults.port_probe import Port, PortProbe
from tests.support import job
from tests.support.shell import wait_until

HOST = "127.0.0.1"
FIRST, SECOND = token_of(b"first"), token_of(b"second")


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


def listen(stack, token, backlog=8, host=HOST):
    listener = stack.enter_context(SharedListener([host], (), backlog))
    listener.expect(token)
    return listener


def call(stack, listener, words):
    caller = stack.enter_context(socket.create_connection((HOST, listener.port), 20))
    caller.sendall(words)
    return caller


def accepted(stack, listener):
    assert select.select([listener], [], [], 20)[0]
    connection = stack.enter_context(listener.accept()[0])
    connection.settimeout(20)
    return connection


def answer(caller):
    with suppress(ConnectionResetError):
        return caller.recv(100, socket.MSG_WAITALL)
    return b""


def test_each_owner_gets_its_callers_without_their_tokens(stack):
    first, second = listen(stack, FIRST), listen(stack, SECOND)
    assert first.port == second.port
    slow = call(stack, first, FIRST[:11])
    call(stack, first, SECOND + b"to the second")
    assert accepted(stack, second).recv(100) == b"to the second"
    with pytest.raises(BlockingIOError):
        first.accept()
    slow.sendall(FIRST[11:] + b"to the first")
    assert accepted(stack, first).recv(100) == b"to the first"


def test_only_an_unknown_token_is_answered(stack):
    listener = listen(stack, FIRST, backlog=1)
    listen(stack, SECOND, host="127.0.0.2")
    assert answer(call(stack, listener, SECOND + b"more")) == NO_RECEIVER
    assert answer(call(stack, listener, b"GET / HTTP/1.1\r\n")) == b""
    call(stack, listener, FIRST)
    assert select.select([listener], [], [], 20)[0]
    assert answer(call(stack, listener, FIRST)) == b""  # Beyond the backlog.


def test_strangers_hold_up_nobody_and_few_descriptors(stack):
    listener, before = listen(stack, FIRST), len(os.listdir("/proc/self/fd"))
    for words in [b"", FIRST[:1], FIRST[:-1]] * 100:
        call(stack, listener, words)
    call(stack, listener, FIRST + b"a member")
    assert accepted(stack, listener).recv(100) == b"a member"
    assert len(os.listdir("/proc/self/fd")) <= before + 300 + 64 + 2


def threads():
    return [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]


def opening_and_closing(rank):
    before = os.listdir("/proc/self/fd")
    with ExitStack() as stack:
        listener = listen(stack, FIRST)
        listen(stack, SECOND)
        call(stack, listener, FIRST)
        assert threads().count("plait-listener") == 1
    assert os.listdir("/proc/self/fd") == before
    wait_until(lambda: "plait-listener" not in threads())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, listener.port))


def test_the_last_owner_leaves_nothing_behind():
    job.run(1, opening_and_closing, init=False)


def busy(rank, folder):
    if not rank:
        with ExitStack() as stack:
            (folder / "draft").write_text(str(listen(stack, FIRST).port))
            job.hold_the_gil(0.01)
            (folder / "draft").rename(folder / "port")
            job.hold_the_gil(3)
        return time.monotonic()
    wait_until((folder / "port").exists)
    with socket.create_connection((HOST, int((folder / "port").read_text())), 20) as caller:
        caller.sendall(SECOND)
        assert answer(caller) == NO_RECEIVER
    return time.monotonic()


def test_the_listener_needs_no_gil(tmp_path):
    released, answered = job.run(2, job.together(2, busy), tmp_path, init=False)
    assert answered < released - 1


def has_gone(port, token, seconds, meanwhile=lambda: None):
    end = time.monotonic() + seconds
    with closing(PortProbe({7: Port(HOST, port, token)})) as probe:
        while time.monotonic() < end:
            if probe.refusals([7]):
                return True
            meanwhile()
            time.sleep(0.005)
    return False


def hang_up(listener):
    with suppress(BlockingIOError):
        listener.accept()[0].close()


def test_a_probe_tells_an_owner_that_has_gone_from_a_port_that_is_open(stack):
    other = listen(stack, SECOND)
    with ExitStack() as briefly:
        owner = listen(briefly, FIRST, backlog=0)  # It drops every caller, as in a flood.
        assert not has_gone(owner.port, FIRST, 0.2)
    assert has_gone(other.port, FIRST, 20)
    assert not has_gone(other.port, SECOND, 0.2, lambda: hang_up(other))
    stack.close()
    assert has_gone(other.port, SECOND, 20)


def test_a_probe_outlasts_silence_and_takes_it_for_no_proof(stack):
    frozen = stack.enter_context(socket.create_server((HOST, 0)))
    port = frozen.getsockname()[1]
    assert not has_gone(port, FIRST, 0.2)

    def lose_one_answer():
        frozen.settimeout(20)
        for _ in range(2):  # The first is the probe above.
            stack.enter_context(frozen.accept()[0])
        frozen.close()

    (thread := threading.Thread(target=lose_one_answer)).start()
    assert has_gone(port, FIRST, 20)
    thread.join()
