"""Each target gives bytes to one of start-up's parsers, and raises if that misbehaves.

A parser may refuse its input with a PlaitError. Nothing here listens on the network or dials it:
bytes travel over socket pairs, or not at all.
"""

import json
import os
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock
from unittest.mock import patch

from plait import PlaitError
from plait.bootstrap import addresses, sockets
from plait.bootstrap.auth import challenge
from plait.bootstrap.auth.challenge import Authenticator, Member
from plait.bootstrap.auth.credentials import Credentials
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.launchers import mpirun, pmi, slurm
from plait.bootstrap.rendezvous import direct, through_store
from plait.bootstrap.rendezvous.framing import Frame, FramedConnection, encode
from plait.bootstrap.rendezvous.star import RendezvousClient, RendezvousServer
from plait.bootstrap.rendezvous.store import StoreTask
from plait.bootstrap.transports import fabric, handshake, providers, tcp, tuning
from plait.planner.buffers import buffer_bytes
from plait.settings import read_settings
from plait.topology.interfaces import Interface

MEMBER = Member(1, 2, Credentials(read_settings({"PLAIT_TOKEN": "token"})), {"job": "a"})
LABEL, KEY = challenge.label_of(""), bytes(32)
SETTINGS = read_settings({"PLAIT_TUNING": "off"})
NO_THREAD = SimpleNamespace(start=list, join=lambda _: None, is_alive=bool)
NAME = "0123456789abcdef" * 2


@contextmanager
def holding(data):
    """A socket on which `data` and then the end arrive."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield ours


def feed(conversation, data):
    needs = next(conversation)
    try:
        while needs <= len(data):
            assert 0 < needs <= 1024
            needs, data = conversation.send(data[:needs]), data[needs:]
    except StopIteration as end:
        return end.value


def authenticator(data):
    with holding(b"") as connection:
        assert feed(Authenticator(MEMBER, [LABEL], NAME).handshake(connection), data) is None


def caller(data):
    with holding(data) as connection, suppress(EOFError, PlaitError):
        challenge.enter(connection, MEMBER, challenge.request_hello(connection, LABEL, list), list)
        raise AssertionError("an impostor passed for rank 0")


class OneCaller:
    """In place of an acceptor."""

    def __init__(self, data, listeners, members, start):
        self.found = feed(start(None), data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def admit(self, seconds):
        assert self.found is None, "a hello passed without the key"


def hello(data):
    with patch.object(sockets, "Acceptor", partial(OneCaller, data)), suppress(PlaitError):
        list(sockets.accept_peers(None, os.urandom(16), 3, [1, 2], Deadline(0), None))


def converse(star):
    try:
        while True:
            assert len(star.exchange(None)) == star.size
    except PlaitError as error:
        assert all(type(rank) is int for rank in error.ranks)
        str(star.settle(error))


def server(data):
    with holding(data) as connection:
        star = RendezvousServer(2, Deadline(5), 5)
        star.add(1, 2, connection, KEY)
        converse(star)


def client(data):
    with holding(data) as connection:
        converse(RendezvousClient(1, 2, connection, KEY, Deadline(5), 5))


def sent_to(peer, frames):
    """The bytes of a member's frames."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender = FramedConnection(peer, ours, KEY, 0, 5)
        for frame in frames:
            sender.send(frame)
        ours.shutdown(socket.SHUT_WR)
        return theirs.recv(1 << 20, socket.MSG_WAITALL)


def framed(target, data):
    """Each line is a member's message, so that mutations need not keep lengths and MACs right."""
    target(sent_to(int(target is client), map(Frame.of, data.split(b"\n"))))


class Parrot:
    """A store that has one value under every key."""

    def __init__(self, value):
        self.value = value

    def set(self, key, value):
        key.encode()

    def get(self, key):
        return self.value

    def check(self, keys):
        return True


class Inline(StoreTask):
    """Coverage is not followed into threads."""

    __class_getitem__ = StoreTask.__class_getitem__

    def __init__(self, store, rank, work):
        with patch.object(threading, "Thread", lambda *_, **__: NO_THREAD):
            super().__init__(store, rank, work)
        self._run(work)

    def rest(self):
        self._dismissed.set()
        super().rest()


def usable(address):
    """What passes for an address must never need a name server."""
    with suppress(socket.gaierror):  # The interface after a % may not exist here.
        socket.getaddrinfo(address, 1, flags=socket.AI_NUMERICHOST)
    return address


def store_values(data):
    store = Parrot(data)
    with patch.object(through_store, "_network", lambda: "here"):
        store_client = through_store._StoreClient(store, MEMBER, SETTINGS, Deadline(5))
        with suppress(PlaitError):
            found, _ = Inline(store, 1, store_client._fetch).result(None, "")
            found.label(), list(map(usable, found.offered))
        store_server = through_store._StoreServer(
            RendezvousServer(2, Deadline(5), 5), store, MEMBER, SETTINGS, None
        )
    store_client._root_info = store_server._root_info
    with patch.object(through_store, "StoreTask", Inline):
        store_client._last_word()
    with patch.object(store_server, "_open_port") as open_port:
        Inline(store, 0, store_server._answer_join_requests).check()
    assert not open_port.called, "a join request passed without the token"


class Script:
    """A rendezvous in which the others say what they have been given, one line for a round."""

    host, secret, rank, size = "127.0.0.1", bytes(32), 0, 3

    def __init__(self, data):
        self.lines = data.split(b"\n")

    def exchange(self, value):
        try:
            values = json.loads(self.lines.pop(0))
        except (ValueError, IndexError, RecursionError):
            raise PlaitError("the script has ended") from None
        if not isinstance(values, list) or len(values) != self.size:
            raise PlaitError("the star lets no such answer through")
        return values


def introductions(data):
    with suppress(PlaitError):
        usable(direct.agree_on_host(Script(data), None))


class Endpoint:
    """In place of libfabric's, which has parsers of its own."""

    def __init__(self, *_):
        self.close = self.meet = self.greet = self.forget = lambda *_: None
        self.name, self.has_heard = lambda: b"name", lambda _: True


def shake_hands(data):
    """A whole handshake, as rank 0. Its peers' addresses are never dialled."""

    def accept_peers(listener, key, size, expected, deadline, stack):
        return {peer: stack.enter_context(holding(b"")) for peer in expected}

    offer = SimpleNamespace(provider="efa", host="", speed=0)
    with ExitStack() as stack:
        for owner, name, stand_in in [
            (sockets, "accept_peers", accept_peers),
            (tcp, "_listen", lambda *_: SimpleNamespace(port=1, destination=None)),
            (tcp, "_connect", lambda *_: SimpleNamespace(close=list)),
            (tcp, "_interfaces", lambda *_: [Interface("lo", "127.0.0.1", None)]),
            (handshake, "_peer_info", lambda *_: {}),
            (handshake, "_ranks_per_core_seen", 0.0),
            (fabric, "_has_worked", None),
            (providers, "choose", lambda *_: offer),
            (providers, "device_name", lambda _: ""),
            (providers, "enable_zero_copy", lambda *_: None),
            (fabric._native, "Fabric", Endpoint),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        return handshake.connect(Script(data), 0, 3, SETTINGS, Deadline(5), stack)


def peer_infos_and_offers(data):
    with suppress(PlaitError):
        wiring = shake_hands(data)
        str(wiring.topology), buffer_bytes(wiring.topology)
        assert (speed := wiring.topology.network.speed) is None or float(speed) >= 1
        for each in wiring.endpoints:
            assert all(usable(host) and 0 <= port < 1 << 16 for host, port in each.ports)
        for timings in tuning.accept(wiring.table, wiring.topology).values():
            for choice in timings.times:
                timings.time(choice, 1000), timings.time(choice, 1 << 30)


def pmi_reply(data):
    with holding(data) as connection, suppress(PlaitError):
        pmi_server = pmi._Server.__new__(pmi._Server)
        pmi_server._descriptor, pmi_server._deadline = connection.fileno(), Deadline(5)
        pmi_server.ask("get", kvsname=pmi_server.ask("get_my_kvsname").get("kvsname"))


def launchers_value(data):
    @contextmanager
    def share(text, deadline):
        yield lambda rank: data.decode(errors="replace")

    with patch.object(addresses, "choose", lambda offered: offered), suppress(PlaitError):
        found = mpirun._hear(share, Deadline(5))
        challenge.label_of(found.secret), list(map(usable, found.root.hosts))


def node_list(data):
    try:
        names = slurm.expand(os.fsdecode(data))
    except ValueError as error:
        assert "SLURM_STEP_NODELIST" in str(error)
    else:
        assert names and all(names)


def lines(*values):
    return "\n".join(map(json.dumps, values)).encode()


def script(no_rdma=None, reached=()):
    measured = {"block_bytes": [8, 64], "microseconds": {"ring": [1.5, None]}}
    tcp = {"kind": "tcp", "speed": 1e9, "interfaces": 1, "virtual": False}
    layout = {"ranks": 3, "hosts": [0, 1, 2], "nodes": [], "crowding": 1.0, "processor": "x"}
    entry = {"layout": layout | {"network": tcp}, "collectives": {"all_reduce": measured}}
    peer_info = {"name": NAME, "host_id": "", "user": 0, "container": 1, "cores": "f", "quota": 4.0}
    peer_info |= {
        "node": 0,
        "cache": 1 << 20,
        "no_rdma": no_rdma,
        "crowding": 1.0,
        "pools": {},
        "agreed": {"a": "b"},
    }
    peer_info["process"] = "p"
    table = {"table": {"entries": [entry], "processor": "x"}}
    return lines(
        [
            peer_info | {"machine": "a"} | table,
            peer_info | {"machine": "b"},
            peer_info | {"machine": "c"},
        ],
        [[{"abstract": []}, True], [{"abstract": reached}, False], [{"abstract": []}, False]],
        [{"links": 5, "ports": [["127.0.0.1", 6]], "speeds": [1e9]}] * 3,
        [None] * 3,
        [{"provider": "efa", "device": "efa_0", "name": "00ff", "speed": 1e9, "why_copied": None}]
        * 3,
        [[], [2], []],
    )


_VERDICT = ["PeerLostError", "gone", [1]]
_TO_SERVER = [["value", 1], ["here", None], ["who", None], ["verdict", _VERDICT]]
_TO_CLIENT = [["values", [0, 1]], ["roll", None], ["absent", [1]], ["verdict", _VERDICT]]
_KNOCK = LABEL + bytes(16)
_CLAIM, _GREETING = lines([1, 2, "token", "00" * 32]), lines([NAME, NAME, {"job": "a"}])
_STORED = [[NAME, "a", False, 5, ["::1%lo"]], [NAME, ["token", "00"]], _VERDICT]


def _short_frames(*bodies):
    return b"".join(struct.pack("<H", len(body)) + body for body in bodies)


# Each with inputs that are as good as can be had without the job's secret.
TARGETS = {
    "authenticator": (authenticator, [_KNOCK + _short_frames(_CLAIM, _CLAIM)]),
    "caller": (caller, [LABEL + _short_frames(_GREETING, bytes(64))]),
    "hello": (hello, [struct.pack("<24sII16s", LABEL, 1, 3, b"")]),
    "server's frames": (server, [sent_to(0, (encode(*message) for message in _TO_SERVER))]),
    "client's frames": (client, [sent_to(1, (encode(*message) for message in _TO_CLIENT))]),
    "server": (partial(framed, server), [lines(*_TO_SERVER), lines(_TO_SERVER[0])]),
    "client": (partial(framed, client), [lines(*_TO_CLIENT)]),
    "store": (store_values, list(map(lines, _STORED))),
    "introductions": (introductions, [lines([None, "127.0.0.1", "10.0.0.1"])]),
    "handshake": (
        peer_infos_and_offers,
        [script(), script("no device"), script(reached=[0])],
    ),
    "pmi": (pmi_reply, [b"cmd=my_kvsname kvsname=kvs_1 rc=0\n"]),
    "launcher": (launchers_value, [b"0123456789abcdef,secret,5000,10.0.0.1,fe80::1%lo"]),
    "nodes": (node_list, [b"gpu[08-10,15],rack[1-2]-n3"]),
}
