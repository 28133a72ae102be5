"""Pools of connections, which communicators among the same processes share.

A start-up makes a pool, unless all its ranks are in one already. `split` always uses its parent's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from plait import _native
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exchange import Rendezvous
from plait.bootstrap.macs import mac
from plait.bootstrap.transports import handshake, tuning
from plait.bootstrap.transports.handshake import Connections
from plait.bootstrap.transports.sharing import MAX_OFFERS, Member, Shared
from plait.planner.tuning import Timings
from plait.runtime.monitor.status_sockets import status_socket_name
from plait.settings import Settings
from plait.topology import Topology

_CACHED_PLACEMENTS = 256

_pools: list[Pool] = []  # The latest is last. Some may have closed.


class Placement(NamedTuple):
    """Of some of a pool's processes, numbered as a communicator's ranks."""

    topology: Topology
    local_ranks: list[int]  # Those of this host, whatever the transport.
    timings: Mapping[str, Timings]


class Pool:
    """What Python knows of a pool. Only communicators and reservations keep the pool open."""

    def __init__(
        self, native: _native.Pool, rank: int, connections: Connections, settings: Settings
    ) -> None:
        self.native, self.rank = native, rank
        self.connections = connections  # Its descriptors have been closed since.
        self.name = mac(connections.key, b"pool").hex()[:32]
        self.conditions = _conditions(settings)
        self.placement: Callable[[tuple[int, ...]], Placement] = lru_cache(_CACHED_PLACEMENTS)(
            partial(_place, connections)
        )


class Group(NamedTuple):
    """What a communicator is made on."""

    pool: Pool
    reservation: _native.Reservation
    members: list[Member]  # By rank.


def connect(
    rendezvous: Rendezvous | None,
    rank: int,
    size: int,
    settings: Settings,
    deadline: Deadline,
    stack: ExitStack,
    may_share: bool = True,
) -> Group:
    """The reservation lasts until `stack` closes. One rank needs no rendezvous."""
    reserved = _reserve_in_all(settings, size, stack) if may_share else {}
    offers = {name: list(group.members[0]) for name, group in reserved.items()}
    made = handshake.connect(rendezvous, rank, size, settings, deadline, stack, offers)
    if isinstance(made, Shared):
        return reserved[made.pool]._replace(members=made.members)
    reservation = _native.open_pool(rank, made, status_socket_name(made.key, rank, size))
    stack.callback(reservation.cancel)
    pool = Pool(reservation.pool, rank, made, settings)
    _pools.append(pool)
    return Group(pool, reservation, [(each, *reservation.context) for each in range(size)])


def _reserve_in_all(settings: Settings, size: int, stack: ExitStack) -> dict[str, Group]:
    """A context in each pool that might serve, as a group of this process alone."""
    for pool in list(_pools):
        if not pool.native.is_open and pool in _pools:
            _pools.remove(pool)
    conditions, reserved = _conditions(settings), dict[str, Group]()
    names = [pool.name for pool in _pools]
    for pool in reversed(list(_pools)):
        # Where threads stand for ranks, a process is in a pool more than once.
        if names.count(pool.name) != 1 or pool.conditions != conditions or pool.native.is_suspect:
            continue
        fits = size <= len(pool.connections.endpoints) and len(reserved) < MAX_OFFERS
        if fits and (reservation := pool.native.reserve()):
            stack.callback(reservation.cancel)
            reserved[pool.name] = Group(pool, reservation, [(pool.rank, *reservation.context)])
    return reserved


def _conditions(settings: Settings) -> Settings:
    """Any other setting may bear on how processes are connected."""
    return replace(settings, timeout=0, heartbeat_timeout=0)


def _place(connections: Connections, processes: tuple[int, ...]) -> Placement:
    topology, neighbours = connections.topology.among(processes), set(connections.neighbours)
    local_ranks = [rank for rank, process in enumerate(processes) if process in neighbours]
    return Placement(topology, local_ranks, tuning.accept(connections.table, topology))
