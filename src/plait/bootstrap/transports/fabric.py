"""Finds the pairs of ranks that libfabric can join, and why it cannot join the others."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from plait import _native
from plait.bootstrap import schema
from plait.bootstrap.transports import providers
from plait.bootstrap.transports.endpoints import Startup
from plait.errors import PlaitError, name_ranks
from plait.topology import Network, Topology, rdma

# A working fabric connects in milliseconds. One without a route may never report an error.
_HELLO_SECONDS = 10.0

_is_endpoint = schema.record(
    {
        "provider": schema.is_text,
        "device": schema.is_text,
        "name": schema.matches("(?:[0-9a-f]{2}){1,1024}"),
        "speed": schema.is_speed,
        "why_copied": schema.optional(schema.is_text),
    }
)

_Site = tuple[int, str]  # A host, and one of its devices.

# Whether any peer has ever answered this process. None until some peer should have.
_has_worked: bool | None = None


def _is_offer(offer: object) -> object:
    failed = isinstance(offer, dict) and "error" in offer
    return schema.is_error(offer) if failed else _is_endpoint(offer)


@cache
def has_device() -> bool:
    return bool(rdma.find_devices())


def why_unavailable() -> str | None:
    """Why this rank will not try unless it is forced to. A reason, once there, stays."""
    if _has_worked is False:  # Or each of a program's communicators would wait for greetings.
        return "no peer answered in an earlier start-up"
    return None if has_device() else "there is no RDMA device"


def why_not_try(startup: Startup, topology: Topology) -> str | None:
    """All ranks agree on this, and none has to load libfabric for it."""
    if forced := startup.settings.transport:
        return None if forced == "fabric" else f"PLAIT_TRANSPORT is {forced}"
    if startup.settings.encrypt:
        return "PLAIT_ENCRYPT is 1, and only TCP can be encrypted"
    reasons = [peer_info["no_rdma"] for peer_info in startup.peer_infos]
    if len({host for host, why in zip(topology.hosts, reasons, strict=True) if not why}) < 2:
        return next(iter(_with_ranks(reasons).values()))
    if topology.network.virtual:
        return "all ranks are on one machine, so none listens on an RDMA device"
    return None


def join(
    startup: Startup, topology: Topology, longest_message: int
) -> tuple[_native.Fabric | None, Network]:
    """Move to the fabric every peer that can go there. TCP must be ready for the others.

    Returns this rank's endpoint if it needs one, and what now joins the hosts.
    """
    inter_node = [
        peer for peer in range(startup.size) if not topology.shares_memory(startup.rank, peer)
    ]
    trial = _Trial(startup, topology)
    trial.run(inter_node, longest_message)
    trouble = next(trial.troubles(), None)
    if trouble and startup.settings.transport == "fabric":
        raise PlaitError(f"PLAIT_TRANSPORT is fabric, but {trouble}")
    needed = False
    for peer in inter_node:
        if why := trial.why_not(peer):
            startup.endpoints[peer].passed_over["fabric"] = why
            if trial.endpoint:
                trial.endpoint.forget(peer)
        else:
            startup.endpoints[peer].transport, needed = "fabric", True
    if needed:
        own, offer = startup.endpoints[startup.rank], trial.offers[startup.rank]
        own.device, own.why_copied = offer["device"], offer["why_copied"]
    # A plan must suit the slowest pair.
    return trial.endpoint if needed else None, topology.network if trouble else trial.network()


def _with_ranks(reasons: list[str | None]) -> dict[str, str]:
    """A sentence for each reason that names all its ranks, so that a report has few of them."""
    ranks = defaultdict(list)
    for rank, why in enumerate(reasons):
        if why:
            ranks[why].append(rank)
    return {why: f"{name_ranks(ranks[why])} cannot use it: {why}" for why in ranks}


@dataclass
class _Trial:
    """Every rank opens an endpoint, and greets one or a few ranks on each device of other hosts.

    A connection can pin megabytes, so not every pair is tried. What a rank finds of one rank on a
    device stands for all of them.
    """

    startup: Startup
    topology: Topology
    endpoint: _native.Fabric | None = None
    offers: list[Any] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    # For a rank and a device, why they cannot use the fabric.
    failures: dict[tuple[int, _Site], str] = field(default_factory=dict)

    def run(self, inter_node: Collection[int], longest_message: int) -> None:
        exchange, site = self.startup.rendezvous.exchange, self._site
        self.offers = exchange(self._open(longest_message))
        schema.check(self.offers, _is_offer)
        self.errors = _with_ranks([offer.get("error") for offer in self.offers])
        reports = exchange(self._greet(inter_node))
        schema.check(reports, lambda missed: schema.are_ranks(missed, self.startup.size))
        for rank, missed in enumerate(reports):
            if missed and "error" in self.offers[rank]:
                raise schema.malformed(rank)
            for peer in missed:
                provider = self.offers[rank]["provider"]
                why = f"rank {peer} did not get through to rank {rank} over {provider}"
                self.failures[rank, site(peer)] = self.failures[peer, site(rank)] = why

    def why_not(self, peer: int) -> str | None:
        rank = self.startup.rank
        return (
            self._misfit(rank, peer)
            or self.failures.get((rank, self._site(peer)))
            or self.failures.get((peer, self._site(rank)))
        )

    def troubles(self) -> Iterator[str]:
        """Everything that keeps some pair off the fabric, in the same order on all ranks."""
        yield from filter(None, (self._misfit(0, rank) for rank in range(self.startup.size)))
        yield from self.failures.values()

    def network(self) -> Network:
        speeds = [offer["speed"] for offer in self.offers if offer["speed"]]
        zero_copy = not any(offer["why_copied"] for offer in self.offers)
        return self.topology.network._replace(
            kind="fabric", speed=min(speeds, default=None), interfaces=1, zero_copy=zero_copy
        )

    def _open(self, longest_message: int) -> dict[str, object]:
        startup, tcp = self.startup, self.topology.network
        try:
            offer = providers.choose(startup, tcp.virtual, longest_message)
            key = startup.key("fabric", 0)
            endpoint = _native.Fabric(offer, startup.rank, startup.size, key, longest_message)
            startup.stack.callback(endpoint.close)
            name = endpoint.name()
        except (RuntimeError, OSError) as error:
            return {"error": str(error) or repr(error)}
        self.endpoint = endpoint
        beside_tcp = offer.host == startup.endpoints[startup.rank].ports[0][0]
        speed = offer.speed or (tcp.speed if beside_tcp else None)
        return {
            "provider": offer.provider,
            "device": providers.device_name(offer),
            "name": name.hex(),
            "speed": speed,
            "why_copied": providers.enable_zero_copy(endpoint, offer),
        }

    def _site(self, rank: int) -> _Site:
        return self.topology.hosts[rank], self.offers[rank].get("device", "")

    def _misfit(self, *pair: int) -> str | None:
        low, high = sorted(pair)
        for rank in (low, high):
            if error := self.offers[rank].get("error"):
                return self.errors[error]
        ours, theirs = self.offers[low]["provider"], self.offers[high]["provider"]
        return None if ours == theirs else f"rank {low} has {ours}, and rank {high} has {theirs}"

    def _greet(self, inter_node: Collection[int]) -> list[int]:
        """Returns the peers whose addresses are of no use, or whose greetings do not come."""
        global _has_worked
        if not (endpoint := self.endpoint) or "error" in self.offers[self.startup.rank]:
            return []
        fitting = [peer for peer in inter_node if not self._misfit(self.startup.rank, peer)]
        partners, missed = self._partners(), set(fitting)
        for peer in fitting:
            with suppress(RuntimeError, OSError):
                endpoint.meet(peer, bytes.fromhex(self.offers[peer]["name"]))
                if peer in partners:
                    endpoint.greet(peer)
                missed.remove(peer)
        end = time.monotonic() + min(_HELLO_SECONDS, self.startup.deadline.left() / 2)
        silent = partners
        while silent and time.monotonic() < end:
            self.startup.deadline.check()
            time.sleep(0.002)
            silent = {peer for peer in silent if not endpoint.has_heard(peer)}
        if partners:
            _has_worked = _has_worked or silent != partners
        return sorted(missed | silent)

    def _partners(self) -> set[int]:
        """Each is this rank's partner if this rank is theirs."""
        rank, hosts = self.startup.rank, self.topology.hosts
        groups = defaultdict(list)
        for peer in range(self.startup.size):
            if not self._misfit(rank, peer):
                groups[self._site(peer)].append(peer)
        own = groups[self._site(rank)]
        place = own.index(rank)
        return {
            peer
            for (host, _), group in groups.items()
            if host != hosts[rank]
            for index, peer in enumerate(group)
            if index == place % len(group) or place == index % len(own)
        }
