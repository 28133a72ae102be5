"""Start-up after the rendezvous: find the topology, and a transport for each pair of ranks."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from plait import _native
from plait._util import memfd
from plait.bootstrap import schema
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exchange import Rendezvous
from plait.bootstrap.exit_stack import owned
from plait.bootstrap.transports import fabric, local_peers, sharing, tcp, tuning
from plait.bootstrap.transports.endpoints import PeerEndpoint, Startup
from plait.bootstrap.transports.segment import size_segment
from plait.bootstrap.transports.sharing import Offers, Shared
from plait.errors import PlaitError, disagreement, name_ranks
from plait.planner.buffers import packet_bytes
from plait.settings import Settings
from plait.topology import Network, Topology, discovery
from plait.topology.transports import NETWORK_TRANSPORTS

# Raised by any change to what ranks send each other or lay out in shared memory.
_WIRE_VERSION = 9

_has_agreed = schema.record(
    {"agreed": lambda value: isinstance(value, dict) and all(map(schema.is_text, value.values()))}
)
_is_peer_info = schema.record(
    {
        "name": schema.is_name,
        "process": schema.is_text,
        "machine": schema.is_text,
        "host_id": schema.is_text,
        "user": schema.whole(0, 1 << 32),
        "container": schema.whole(0, 1 << 64),
        "cores": schema.matches("[1-9a-f][0-9a-f]{0,4095}"),
        "quota": schema.number(0, math.inf),
        "node": schema.whole(-1, 1 << 31),
        "cache": schema.optional(schema.whole(0, 1 << 40)),
        "no_rdma": schema.optional(schema.is_text),
        "crowding": schema.number(0, 1 << 32),
        "pools": sharing.is_offer,
    }
)

# A communicator over some of a job's ranks still competes with the others for cores.
_ranks_per_core_seen = 0.0


class Connections(NamedTuple):
    endpoints: list[PeerEndpoint]
    topology: Topology
    neighbours: list[int]  # The ranks of this host, whatever the transport.
    host: str = "localhost"  # The rendezvous's.
    secret: bytes = b""  # The job's.
    key: bytes = b""  # This pool's, for data sockets.
    tcp_setup: tcp.TcpSetup | None = None
    fabric: _native.Fabric | None = None
    table: Mapping[str, Any] = {}  # See `tuning.offer`.
    processes: tuple[str, ...] = ("",)  # Each is the same in all pools of a process.


def connect(
    rendezvous: Rendezvous | None,
    rank: int,
    size: int,
    settings: Settings,
    deadline: Deadline,
    stack: ExitStack,
    pools: Offers | None = None,
) -> Connections | Shared:
    """Connect the ranks, unless all are in one of `pools`. One rank needs no rendezvous.

    The descriptors in the result are open until `stack` closes.
    """
    if rendezvous is None and (shared := sharing.find_shared([pools or {}])):
        return shared
    endpoints = [PeerEndpoint() for _ in range(size)]
    endpoints[rank].memory = owned(memfd.create("plait"), stack)
    endpoints[rank].doorbell = owned(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), stack)
    if rendezvous is not None:
        startup = Startup(rendezvous, rank, endpoints, settings, deadline, stack)
        return _shake_hands(startup, pools or {})
    own = discovery.ranks_per_core([discovery.allowed_cores()], discovery.core_quota())
    topology = _with_cores(Topology((0,)), max(own, _ranks_per_core_seen))
    _size_segment(endpoints[rank], rank, topology)
    return Connections(endpoints, topology, [0], key=os.urandom(16))


def _shake_hands(startup: Startup, pools: Offers) -> Connections | Shared:
    rank, endpoints, exchange = startup.rank, startup.endpoints, startup.rendezvous.exchange
    forced, name = startup.settings.transport, os.urandom(16).hex()
    local = local_peers.LocalPeers(startup, name)
    table = {} if rank else {"table": tuning.offer(startup.settings, startup.size)}
    peer_infos = startup.peer_infos = exchange(_peer_info(name, startup.settings, pools) | table)
    schema.check(peer_infos, _has_agreed)
    _check_agreement(peer_infos)  # First, since another version's peer info may have any shape.
    schema.check(peer_infos, _is_peer_info)
    schema.check(peer_infos[:1], schema.record({"table": tuning.is_offer}))
    if shared := sharing.find_shared([peer_info["pools"] for peer_info in peer_infos]):
        return shared

    answers = exchange([local.reach(), local.shares_network_with_first()])
    local_peers.check_reached(answers)
    reached, on_first_network = map(list, zip(*answers, strict=True))
    hosts = local_peers.find_hosts(reached)
    neighbours = [peer for peer, host in enumerate(hosts) if host == hosts[rank]]
    if forced == "shm" and (apart := [peer for peer, host in enumerate(hosts) if host]):
        raise PlaitError(
            f"PLAIT_TRANSPORT is shm, but {name_ranks(apart)} cannot share memory with rank 0: "
            + local.why_apart(0 if hosts[rank] else apart[0], reached)
        )
    local.accept(reached)
    if forced in NETWORK_TRANSPORTS:
        hosts = tuple(range(startup.size))

    inter_node = [peer for peer, host in enumerate(hosts) if host != hosts[rank]]
    for peer in inter_node:
        endpoints[peer].transport = "tcp"
        why = (
            f"PLAIT_TRANSPORT is {forced}" if peer in neighbours else local.why_apart(peer, reached)
        )
        endpoints[peer].passed_over = {"shm": why}
    if inter_node:
        tcp_setup, between = tcp.connect_inter_node(startup, inter_node, all(on_first_network))
    else:
        tcp_setup, between = None, Network()

    nodes = tuple(peer_info["node"] for peer_info in peer_infos)
    caches = [peer_info["cache"] for peer_info in peer_infos if peer_info["cache"]]
    topology = Topology(
        hosts,
        network=between,
        nodes=nodes if len(set(nodes)) > 1 else (),
        cache_bytes=min(caches, default=Topology.cache_bytes),
    )
    topology = _with_cores(topology, _ranks_per_core(peer_infos))
    own_fabric = None
    if inter_node and (why_not := fabric.why_not_try(startup, topology)):
        for peer in inter_node:
            if why_not not in endpoints[peer].passed_over.values():  # A setting is named once.
                endpoints[peer].passed_over["fabric"] = why_not
    elif inter_node:
        longest = packet_bytes(topology)
        own_fabric, between = fabric.join(startup, topology, longest)
        topology = replace(topology, network=between, max_message=longest)
    _size_segment(endpoints[rank], rank, topology)
    for peer in neighbours:  # Every rank goes in rising order, so no two wait for different thirds.
        if peer != rank and topology.shares_memory(rank, peer):
            local.share_memory(peer)
    return Connections(
        endpoints,
        topology,
        neighbours,
        startup.rendezvous.host,
        startup.rendezvous.secret,
        startup.key("lines", 0),
        tcp_setup,
        own_fabric,
        peer_infos[0]["table"],
        tuple(peer_info["process"] for peer_info in peer_infos),
    )


def _size_segment(own: PeerEndpoint, rank: int, topology: Topology) -> None:
    assert own.memory is not None
    size_segment(own.memory, rank, topology)


def _peer_info(name: str, settings: Settings, pools: Offers) -> dict[str, object]:
    return {
        "name": name,
        "process": _process_name(os.getpid()),
        "machine": discovery.machine_id(),
        "host_id": settings.host_id,
        "user": os.geteuid(),
        "container": _container(),
        "cores": f"{sum(1 << core for core in discovery.allowed_cores()):x}",
        "quota": discovery.core_quota(),
        "node": discovery.numa_node(),
        "cache": discovery.cache_bytes(level=2),
        "no_rdma": fabric.why_unavailable(),
        "crowding": _ranks_per_core_seen,
        "pools": pools,
        "agreed": {"wire version": str(_WIRE_VERSION)} | settings.agreed(),
    }


@cache
def _process_name(pid: int) -> str:
    return f"{pid}-{os.urandom(8).hex()}"


def _container() -> int:
    try:
        return os.stat("/proc/self/ns/mnt").st_ino
    except OSError:
        return 0


def _check_agreement(peer_infos: list[Any]) -> None:
    for name in sorted({name for peer_info in peer_infos for name in peer_info["agreed"]}):
        values = {
            rank: peer_info["agreed"].get(name, "not set")
            for rank, peer_info in enumerate(peer_infos)
        }
        if len(set(values.values())) > 1:
            remedy = "Every rank must have the same version of Plait, and the same value."
            raise disagreement(f"ranks disagree on {name}", values, remedy)


def _with_cores(topology: Topology, ranks_per_core: float) -> Topology:
    whole_cores = max(int(round(1 / ranks_per_core, 6)), 1)
    return replace(topology, crowding=max(ranks_per_core, 1.0), cores_per_rank=whole_cores)


def _ranks_per_core(peer_infos: list[Any]) -> float:
    """Ranks compete for the cores of their machine, and for the quota of their container."""
    global _ranks_per_core_seen
    machines, containers = defaultdict(list), defaultdict(list)
    for peer_info in peer_infos:
        mask = int(peer_info["cores"], 16)
        machines[peer_info["machine"]].append(
            [c for c in range(mask.bit_length()) if mask >> c & 1]
        )
        containers[peer_info["machine"], peer_info["container"]].append(peer_info["quota"])
    _ranks_per_core_seen = max(
        *(peer_info["crowding"] for peer_info in peer_infos),
        *(discovery.ranks_per_core(cores, float("inf")) for cores in machines.values()),
        *(len(quotas) / max(min(quotas), 1.0) for quotas in containers.values()),
    )
    return float(_ranks_per_core_seen)
