"""Only members of a job get in, and nobody else can disturb it."""

import os
import resource
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import plait
from plait.bootstrap import sockets
from plait.bootstrap.auth import challenge
from plait.bootstrap.auth.credentials import Credentials
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.rendezvous import connector as calling
from plait.bootstrap.rendezvous import direct
from plait.bootstrap.rendezvous.framing import Frame, FramedConnection
from plait.bootstrap.root_address import RootAddress
from plait.runtime.launcher.environment import free_port, job_environment
from plait.settings import Settings
from tests.multiprocess.bootstrap.test_startup import FolderStore
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until

TOKEN = "a token that must never travel"
LABEL = challenge.label_of("")


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def over_tcp(monkeypatch):
    """As if the ranks were on two hosts."""
    monkeypatch.setattr(calling, "unix_addresses", lambda *_: [])


def member(rank, size, token=TOKEN):
    return challenge.Member(rank, size, Credentials(Settings(token=token)), {})


def star(port, rank, size, stack, token=TOKEN, seconds=20):
    root, settings = (
        RootAddress(["127.0.0.1"], [port], "the test's port"),
        Settings(heartbeat_timeout=60),
    )
    return direct.meet_at(root, member(rank, size, token), settings, Deadline(seconds), stack)


def dial(port, stack):
    caller = stack.enter_context(socket.socket())
    wait_until(lambda: not caller.connect_ex(("127.0.0.1", port)))
    caller.settimeout(20)
    return caller


def until_closed(caller):
    heard = b""
    with suppress(ConnectionResetError):
        while more := caller.recv(4096):
            heard += more
    return heard


def overheard_start_up(threads, alter=lambda data: data):
    """What rank 1 and rank 0 each send, and the secret that they end with."""
    port, said = free_port(), [b"", b""]

    def relay(index, source, target):
        with suppress(OSError):
            while more := source.recv(4096):
                said[index] += more
                target.sendall(alter(more))

    with ExitStack() as wires, socket.create_server(("127.0.0.1", 0)) as tap:
        with ExitStack() as stack:
            ports = (port, tap.getsockname()[1])
            ranks = [threads.submit(star, ports[rank], rank, 2, stack) for rank in (0, 1)]
            ends = wires.enter_context(tap.accept()[0]), dial(port, wires)
            relays = [threads.submit(relay, 0, *ends), threads.submit(relay, 1, *ends[::-1])]
            (secret,) = {rank.result().secret for rank in ranks}
        for each in relays:
            each.result()
    return *said, secret


def test_neither_token_nor_secret_travels_and_secrets_are_fresh(threads, over_tcp):
    *said, secret = overheard_start_up(threads)
    assert len(secret) == 32 and secret != overheard_start_up(threads)[2]
    for text in (TOKEN.encode(), secret, secret.hex().encode()):
        assert text not in b"".join(said)


def test_replayed_bytes_let_no_caller_in(threads, stack, over_tcp):
    recording, port = overheard_start_up(threads)[0], free_port()
    first = threads.submit(star, port, 0, 2, stack)
    (stranger := dial(port, stack)).sendall(recording)
    with suppress(OSError):  # Rank 0 may have refused it, and hung up, already.
        stranger.shutdown(socket.SHUT_WR)
    assert until_closed(stranger).endswith(b"{}]\0\0")  # The greeting, and a refusal.
    assert star(port, 1, 2, stack).secret == first.result().secret


def test_replayed_bytes_make_no_rank_0(threads, stack, over_tcp):
    recording = overheard_start_up(threads)[1]
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        caller = threads.submit(star, impostor.getsockname()[1], 1, 2, stack)
        stack.enter_context(impostor.accept()[0]).sendall(recording)
        with pytest.raises(plait.PlaitError, match="cannot prove to rank 1"):
            caller.result()


@pytest.mark.parametrize("token", ["another", ""])
def test_a_wrong_token_is_named_and_takes_nobodys_place(threads, stack, token):
    port = free_port()
    first = threads.submit(star, port, 0, 2, stack)
    with pytest.raises(plait.MismatchError, match=r"no secret in common with rank 1.*\n.*TOKEN="):
        star(port, 1, 2, stack, token)
    assert star(port, 1, 2, stack).secret == first.result().secret


def amid_strangers(rank, descriptors):
    if not rank:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    oversized = LABEL + bytes(16) + b"\xff" * 4096
    greetings = [b""] * 6 + [b"GET / HTTP/1.1\r\n\r\n", os.urandom(5000), LABEL, oversized]
    with ExitStack() as stack:
        for greeting in greetings * (descriptors // 6) * rank:
            dial(int(os.environ["MASTER_PORT"]), stack).sendall(greeting)
        return plait.init().all_reduce(1)


@pytest.mark.parametrize("descriptors", [64, 300])
def test_more_strangers_than_descriptors_disturb_nothing(descriptors):
    assert job.run(2, amid_strangers, descriptors, init=False, env={"PLAIT_TOKEN": TOKEN}) == [2, 2]


def test_silent_strangers_hold_a_bounded_number_of_descriptors(threads, stack):
    port = free_port()
    first = threads.submit(star, port, 0, 2, stack)
    callers = [dial(port, stack) for _ in range(200)]
    assert [until_closed(caller) for caller in callers[:71]] == [b""] * 71
    assert star(port, 1, 2, stack).secret == first.result().secret


def test_another_program_on_the_port_is_named(stack, threads, monkeypatch):
    monkeypatch.setattr(calling, "_MAX_HANG_UPS", 2)
    with socket.create_server(("127.0.0.1", 0)) as other:
        caller = threads.submit(star, other.getsockname()[1], 1, 2, stack)
        for _ in range(3):
            other.accept()[0].close()
        with pytest.raises(plait.PlaitError, match="what listens there is not this job's rank 0"):
            caller.result()


@pytest.mark.parametrize("word", [b'"value"', b'"values"'])
def test_a_relay_can_alter_no_message(threads, over_tcp, word):
    def alter(data):
        return data.replace(b"127.0.0.1", b"127.0.0.2") if word in data else data

    with pytest.raises(plait.MismatchError, match="was altered on its way"):
        overheard_start_up(threads, alter)


MALFORMED = {
    "oversized": Frame(b"\xff" * 8, b""),
    "not-json": Frame.of(b"\x80\x04K\x01."),
    "too-deep": Frame.of(b"[" * 100_000),
}
MISSHAPEN = {
    "short": Frame.of(b'["values", [1]]'),
    "no-verdict": Frame.of(b'["verdict", ["KeyError", "", []]]'),
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_members_malformed_message_is_an_error(threads, stack, kind):
    port = free_port()
    first = threads.submit(lambda: star(port, 0, 2, stack).exchange(0))
    line = dial(port, stack)
    key, _ = challenge.enter(line, member(1, 2), challenge.request_hello(line, LABEL, list), list)
    FramedConnection(0, line, key, 0, 60).send(MALFORMED[kind])
    with pytest.raises(plait.MismatchError, match="rank 1 sent a malformed"):
        first.result()


@pytest.mark.parametrize("kind", MALFORMED | MISSHAPEN)
def test_a_malformed_answer_is_an_error(threads, stack, kind):
    port = free_port()
    second = threads.submit(lambda: star(port, 1, 2, stack).exchange(1))
    star(port, 0, 2, stack).framed_connections[0].send((MALFORMED | MISSHAPEN)[kind])
    with pytest.raises(plait.MismatchError, match="rank 0 sent a malformed"):
        second.result()


def test_a_hello_counts_once_and_only_under_its_key(stack):
    listener, key = stack.enter_context(sockets.listen("127.0.0.1")), os.urandom(64)
    callers = []
    for hello in [
        (b"wrong", 1, 3),
        (key, 1, 4),
        (key, 0, 3),
        (key, 1, 3),
        (key, 1, 3),
        (key, 2, 3),
    ]:
        callers.append(dial(listener.getsockname()[1], stack))
        sockets.say_hello(callers[-1], *hello)
    greeted = list(sockets.accept_peers(listener, key, 3, [1, 2], Deadline(20), stack))
    assert [(rank, link.getpeername()) for rank, link in greeted] == [
        (1, callers[3].getsockname()),
        (2, callers[5].getsockname()),
    ]


def through_a_folder(rank, folder):
    try:
        return plait.init(store=FolderStore(folder)).all_reduce(1)
    except plait.MismatchError as error:
        return error


def test_a_store_never_holds_the_token(tmp_path):
    assert job.run(2, through_a_folder, tmp_path, init=False, env={"PLAIT_TOKEN": TOKEN}) == [2, 2]
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert stored and TOKEN.encode() not in stored and TOKEN.encode().hex().encode() not in stored


@pytest.mark.parametrize("text", [b"\x80", b"{}", b'["a", "b", "c", [1]]'])
def test_a_malformed_root_info_in_a_store_is_an_error(tmp_path, text):
    (store := FolderStore(tmp_path)).set("plait/root_info/1", text)
    with pytest.raises(plait.MismatchError, match="rank 0 sent a malformed"):
        plait.init(rank=1, size=2, store=store)


def test_plait_run_makes_a_token_unless_it_has_one():
    made = {job_environment(base, 2, 1)["PLAIT_TOKEN"] for base in ({}, {"PLAIT_TOKEN": " "})}
    assert len(made) == 2 and min(map(len, made)) >= 32
    assert job_environment({"PLAIT_TOKEN": TOKEN}, 2, 1)["PLAIT_TOKEN"] == TOKEN


def test_plait_run_takes_a_port_that_the_kernel_does_not_hand_out(monkeypatch):
    port = free_port()
    assert port in sockets.QUIET_PORTS
    monkeypatch.setattr("plait.runtime.launcher.environment.QUIET_PORTS", [port])
    with sockets.listen("127.0.0.1", port):
        assert free_port() not in (0, port)


def many_ranks(process, size):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard if process else 1024, hard))
    port, right = int(os.environ["MASTER_PORT"]), []

    def meet(rank):
        with ExitStack() as stack:
            right.append(star(port, rank, size, stack, seconds=50).exchange(rank) == [*range(size)])

    sys.setswitchinterval(1)  # Or a thousand threads would all keep asking for the GIL.
    patch(calling, "unix_addresses", lambda *_: [])  # So many ranks are on many hosts.
    time.sleep(0.5 * process)
    ranks = [threading.Thread(target=meet, args=[r]) for r in (range(1, size) if process else [0])]
    for step in (threading.Thread.start, threading.Thread.join):
        for rank in ranks:
            step(rank)
    return sum(right)


@pytest.mark.slow
@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="few descriptors")
def test_1024_ranks_meet_under_the_usual_limit_on_descriptors():
    assert job.run(2, many_ranks, 1024, init=False) == [1, 1023]
