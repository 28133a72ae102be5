"""What each kind of link costs, for the planner and the simulator. Times are in nanoseconds."""

import math
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from plait.compiler.plan import Protocol
from plait.topology import Link, Network, Topology


class LinkCost(NamedTuple):
    latency: float  # From the end of a send until its receive can start.
    post: float  # A core's time for a message, at the sender.
    take: float  # The same at the receiver.
    write: float  # A core's time for a byte, at the sender.
    read: float  # The same at the receiver.
    hand: float = 0.0  # The same as `write`, for a payload that is handed over and not copied.
    wire: float = 0.0  # One interface's time for a byte, each way.
    batches: bool = False  # Short messages that follow each other pay `post` and `take` once.


# Set from all-reduces with each algorithm and protocol forced, on two cores of an AMD EPYC.
SHARED_MEMORY = {
    Protocol.ll: LinkCost(latency=170, post=20, take=20, write=0.11, read=0.11),
    Protocol.simple: LinkCost(latency=200, post=20, take=20, write=0.1, read=0.035),
}
_TCP = LinkCost(latency=1000, post=7000, take=1200, write=0.3, read=0.15, hand=0.1, batches=True)

# These are typical of a data centre, and have not been measured.
_FABRIC = LinkCost(latency=0, post=400, take=400, write=0.05, read=0.05)
_FLIGHT = {"tcp": 20_000, "fabric": 2000}
_USUAL_SPEED = {"tcp": 10e9, "fabric": 100e9}

STEP = 45.0
LOCAL_BYTE = 0.015  # To read or write a rank's own memory.

# What a link loses each time its flows double. On links of 1 Gbit/s, a ring reached 95% of the
# limit, and with the same bytes to three peers at once, two_shot reached 70% to 90%.
_RIVALRY = 0.08
_FRAMING = 1514 / 1448  # An Ethernet frame, and the TCP payload in it.

LINK_COSTS = {"shm": SHARED_MEMORY[Protocol.simple], "tcp": _TCP, "fabric": _FABRIC}


def slowdown(flows: int) -> float:
    """A network link's time for a payload, over that at its nominal speed, with so many pairs."""
    return _FRAMING * (1 + _RIVALRY * math.log2(flows))


def network_cost(network: Network) -> LinkCost:
    # Without a wire there is no RDMA device either, and libfabric has only sockets to use.
    link = _TCP if network.kind == "tcp" or network.virtual else _FABRIC
    return link._replace(
        latency=link.latency + (0 if network.virtual else _FLIGHT[network.kind]),
        wire=8e9 / (network.speed or _USUAL_SPEED[network.kind]),
        batches=network.kind == "tcp",
    )


def with_links(job: Topology) -> Topology:
    """A job's placement as the planner sees it: one interface for each host, and one switch."""
    if job.links is not None:
        return job
    cost, near = network_cost(job.network), SHARED_MEMORY[Protocol.simple]
    transport = "tcp" if cost.post == _TCP.post else "fabric"
    links = [
        Link(a, b, near.latency * 1e-9, math.inf, "shm")
        for members in job.members
        for a, b in permutations(members, 2)
    ]
    hosts = job.members if len(job.members) > 1 else ()
    bandwidth = job.network.interfaces * 1e9 / cost.wire if cost.wire else math.inf
    for host, members in enumerate(hosts, job.ranks + 1):
        wires = [(rank, host, near.latency * 1e-9, math.inf) for rank in members]
        wires.append((host, job.ranks, (cost.latency / 2 - near.latency) * 1e-9, bandwidth))
        for a, b, *rest in wires:
            links += [
                Link(a, b, rest[0], rest[1], transport),
                Link(b, a, rest[0], rest[1], transport),
            ]
    switches = ("switch", *(f"host {k}" for k in range(len(hosts)))) if hosts else ()
    return replace(job, links=tuple(links), switches=switches)
