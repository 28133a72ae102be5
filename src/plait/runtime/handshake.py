"""Finds out which ranks can share memory, and joins each rank to every other."""

import os
import socket
import struct
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from plait import _native
from plait.errors import PeerLostError, PlaitError, name_ranks
from plait.planner.choice import buffer_bytes
from plait.runtime import sockets
from plait.runtime.diagnostics import disagreement
from plait.runtime.rendezvous import Rendezvous
from plait.runtime.settings import Settings
from plait.runtime.sockets import Deadline
from plait.topology import Topology, discovery

# Every start-up makes exactly this many, so that the groups of a split can share them.
EXCHANGES = 3

_WIRE_VERSION = 1
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_ADDRESS = struct.Struct("<Q")

# A communicator over some of a job's ranks still competes with the others for cores.
_crowding_seen = 1.0


@dataclass
class Route:
    """How the engine reaches one rank. The numbers are descriptors, which it duplicates."""

    link: int | None = None
    memory: int | None = None
    doorbell: int | None = None
    pid: int = 0
    pulls: bool = False  # That rank reads long loans from this one's private memory.
    host: str = ""
    port: int = 0
    key: bytes = field(default=b"", repr=False)


class Wiring(NamedTuple):
    routes: list[Route]
    listener: int | None
    topology: Topology
    neighbours: list[int]  # The ranks of this host, whatever the transport.
    host: str  # The rendezvous's.


def connect(
    rendezvous: Rendezvous | None,
    rank: int,
    size: int,
    settings: Settings,
    deadline: Deadline,
    stack: ExitStack,
) -> Wiring:
    """The descriptors in the result are open until `stack` closes. One rank needs no rendezvous."""
    routes = [Route() for _ in range(size)]
    own = routes[rank]
    own.memory = _owned(os.memfd_create("plait"), stack)
    os.ftruncate(own.memory, _native.segment_bytes(size, buffer_bytes(size)))
    own.doorbell = _owned(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), stack)
    if rendezvous is None:
        return Wiring(routes, None, Topology((0,), _crowding_seen), [0], "localhost")
    return _Handshake(rendezvous, rank, routes, settings, deadline, stack).run()


def _owned(descriptor: int, stack: ExitStack) -> int:
    stack.callback(os.close, descriptor)
    return descriptor


@dataclass
class _Handshake:
    rendezvous: Rendezvous
    rank: int
    routes: list[Route]
    settings: Settings
    deadline: Deadline
    stack: ExitStack

    def run(self) -> Wiring:
        size = len(self.routes)
        name, self.routes[self.rank].key = os.urandom(16).hex(), os.urandom(16)
        # An abstract name is gone with its socket, and is seen only within one network namespace.
        listener = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"\0plait-{name}")
        listener.listen(socket.SOMAXCONN)
        cards = self.rendezvous.exchange(self._card(name))
        _check_agreement(cards)
        for route, card in zip(self.routes, cards, strict=True):
            route.key = bytes.fromhex(card["key"])

        neighbours = [r for r in range(size) if cards[r]["host"] == cards[self.rank]["host"]]
        below = [r for r in neighbours if r < self.rank and self.settings.transport != "tcp"]
        links = {r: link for r in below if (link := self._reach(r, cards[r]["name"]))}
        reached = self.rendezvous.exchange(list(links))
        links |= self._greet(listener, [r for r in range(size) if self.rank in reached[r]])
        topology = Topology(_hosts(reached), _crowding(cards))
        if self.settings.transport == "shm" and (far := _apart_from_first(topology)):
            raise PlaitError(
                f"PLAIT_TRANSPORT is shm, but {name_ranks(far)} cannot share memory with rank 0"
            )

        near = [r for r in sorted(links) if topology.shares_memory(r, self.rank)]
        one_network = len({card["network"] for card in cards}) == 1
        data_listener = self._join_far([r for r in range(size) if r not in near], one_network)
        for peer in near:  # Every rank goes in rising order, so no two wait for different thirds.
            self._join_near(peer, links[peer])
        return Wiring(self.routes, data_listener, topology, neighbours, self.rendezvous.host)

    def _card(self, name: str) -> dict[str, object]:
        machine = discovery.machine_id()
        return {
            "name": name,
            "key": self.routes[self.rank].key.hex(),
            "machine": machine,
            "host": [machine, self.settings.host_id],
            "network": f"{machine} {discovery.network_id()}",
            "cores": discovery.allowed_cores(),
            "quota": discovery.core_quota(),
            "crowding": _crowding_seen,
            "agreed": {"wire version": str(_WIRE_VERSION)} | self.settings.agreed(),
        }

    def _reach(self, peer: int, name: str) -> socket.socket | None:
        """Locality is proved by getting through to a process of the same user."""
        link = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(self.deadline.left())
        try:
            link.connect(f"\0plait-{name}")
            if _credentials(link)[1] != os.geteuid():
                return None
            sockets.say_hello(link, self.routes[peer].key, self.rank, len(self.routes))
        except OSError:
            return None
        return link

    def _greet(self, listener: socket.socket, peers: Collection[int]) -> dict[int, socket.socket]:
        key, size = self.routes[self.rank].key, len(self.routes)
        return dict(sockets.greet(listener, key, size, peers, self.deadline, self.stack))

    def _join_near(self, peer: int, link: socket.socket) -> None:
        own, route = self.routes[self.rank], self.routes[peer]
        assert own.memory is not None and own.doorbell is not None
        sample = np.frombuffer(own.key, np.uint8)
        with sockets.talking_to(peer, link, self.deadline):
            where = _ADDRESS.pack(sample.__array_interface__["data"][0])
            socket.send_fds(link, [where], [own.memory, own.doorbell])
            where, descriptors, _, _ = socket.recv_fds(link, _ADDRESS.size, 2)
            for descriptor in descriptors:
                os.set_inheritable(_owned(descriptor, self.stack), False)
            if not where:
                raise EOFError
            if len(descriptors) < 2:
                raise PlaitError(f"rank {self.rank} has too many open files: raise `ulimit -n`")
            route.link = link.fileno()
            route.memory, route.doorbell = descriptors
            route.pid = _credentials(link)[0]
            seen = _native.read_memory(route.pid, _ADDRESS.unpack(where)[0], len(route.key))
            link.sendall(bytes([seen == route.key and _native.pulling_pays()]))
            route.pulls = bool(sockets.receive_exactly(link, 1)[0])

    def _join_far(self, others: list[int], one_network: bool) -> int | None:
        far = [peer for peer in others if peer != self.rank]
        if not far:
            self.rendezvous.exchange(None)
            return None
        host = "127.0.0.1" if one_network else sockets.address_towards(self.rendezvous.host)
        # Peers that are quick may send data while this rank still waits for links.
        for_links, for_data = (self.stack.enter_context(sockets.listen(host)) for _ in range(2))
        for_data.setblocking(False)
        ports = [listener.getsockname()[1] for listener in (for_links, for_data)]
        addresses = self.rendezvous.exchange([host, *ports])
        links = {}
        for peer in far:
            route = self.routes[peer]
            route.host, port, route.port = addresses[peer]
            if peer < self.rank:
                links[peer] = self._dial(peer, port)
        links |= self._greet(for_links, [peer for peer in far if peer > self.rank])
        for peer, link in links.items():
            self.routes[peer].link = link.fileno()
        return for_data.fileno()

    def _dial(self, peer: int, port: int) -> socket.socket:
        route = self.routes[peer]
        try:
            link = socket.create_connection((route.host, port), self.deadline.left())
            self.stack.enter_context(link)
            sockets.say_hello(link, route.key, self.rank, len(self.routes))
        except OSError as error:
            problem = f"rank {self.rank} cannot reach rank {peer} at {route.host}:{port}: {error}"
            raise PeerLostError(problem, [peer]) from None
        return link


def _credentials(link: socket.socket) -> tuple[int, ...]:
    packed = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(packed)


def _check_agreement(cards: list[Any]) -> None:
    for name in sorted({name for card in cards for name in card["agreed"]}):
        values = {rank: card["agreed"].get(name, "not set") for rank, card in enumerate(cards)}
        if len(set(values.values())) > 1:
            remedy = "Every rank must have the same version of Plait, and the same value."
            raise disagreement(f"ranks disagree on {name}", values, remedy)


def _hosts(reached: list[list[int]]) -> tuple[int, ...]:
    """Ranks are on one host if they reach exactly the same ranks, and so each other."""
    circles = [{rank, *below} for rank, below in enumerate(reached)]
    for rank, below in enumerate(reached):
        for peer in below:
            circles[peer].add(rank)
    numbers: dict[frozenset[int], int] = {}
    return tuple(numbers.setdefault(frozenset(circle), len(numbers)) for circle in circles)


def _apart_from_first(topology: Topology) -> list[int]:
    return [rank for rank in range(topology.ranks) if not topology.shares_memory(0, rank)]


def _crowding(cards: list[Any]) -> float:
    global _crowding_seen
    worst = max(card["crowding"] for card in cards)
    for machine in {card["machine"] for card in cards}:
        here = [card for card in cards if card["machine"] == machine]
        quota = min(card["quota"] for card in here)
        worst = max(worst, discovery.crowding([card["cores"] for card in here], quota))
    _crowding_seen = worst
    return float(worst)
