"""Copies of a topology, joined by a network."""

import operator
from dataclasses import replace

from plait._util.units import exact_bandwidth, exact_seconds
from plait.topology import shapes
from plait.topology.changes import links_of
from plait.topology.links import Link, both_ways, check_size, check_speed
from plait.topology.placement import Topology


def cluster(
    inner: Topology,
    count: int,
    *,
    latency: float = shapes.LATENCY,
    bandwidth: float | None = None,
    nics: int | None = None,
    between: str | None = None,
) -> Topology:
    """`count` copies, with consecutive ranks, around one switch. To cross it takes `latency`.

    A copy joins the switch at `inner.nics` if it has some, or else at every rank. With `nics`,
    consecutive ranks share so many new ones instead. `bandwidth` is that of each, by default its
    own or a shape's. `between` names a shape, such as "ring" or "torus:2x2", to take the place of
    the switch: each copy then has a router at one of its ranks.

    A copy is one host, unless `inner` already groups its ranks into hosts.
    """
    if operator.index(count) < 1:
        raise ValueError(f"a cluster needs at least one host, not {count}")
    if nics is not None and not 1 <= operator.index(nics) <= inner.ranks:
        raise ValueError(f"a host of {inner.ranks} ranks has 1 to {inner.ranks} NICs, not {nics}")
    check_speed(latency, bandwidth)
    name = f"{inner.name},hosts={count}"
    check_size(name, inner.ranks * count, len(links_of(inner)) * count)

    speed = bandwidth or shapes.BANDWIDTH
    one = _with_shared_nics(inner, nics, latency / 2, speed) if nics else inner
    ports = one.nics or tuple((rank, speed) for rank in range(one.ranks))
    ranks, size, own = one.ranks * count, one.ranks, len(one.switches)
    hub = ranks + own * count  # The switch, or the first router.
    outer = None if between is None else _outer(between, count, latency, speed)

    def place(vertex: int, copy: int) -> int:
        return copy * size + vertex if vertex < size else ranks + copy * own + vertex - size

    links = []
    for copy in range(count):
        links += [Link(place(k.source, copy), place(k.target, copy), *k[2:]) for k in links_of(one)]
        for port, rate in ports:
            ends = place(port, copy), hub + (copy if outer else 0)
            links += both_ways(*ends, 0.0 if nics else latency / 2, bandwidth or rate)
    if outer:
        links += [k._replace(source=hub + k.source, target=hub + k.target) for k in links_of(outer)]

    grouped = 1 < len(one.members) < size
    hosts, stride = (one.hosts, max(one.hosts) + 1) if grouped else ((0,) * size, 1)
    copies = [f"{'group' if grouped else 'host'}{copy}" for copy in range(count)]
    network = [*(f"{copy}/router" for copy in copies), *outer.switches] if outer else ["network"]
    name += f",network={exact_bandwidth(speed)}" if bandwidth is not None else ""
    name += f",network-latency={exact_seconds(latency)}" if latency != shapes.LATENCY else ""
    name += f",nics={nics}" if nics is not None else ""
    name += f",between={outer.name.partition(',')[0]}" if outer else ""
    return replace(
        one,
        hosts=tuple(copy * stride + host for copy in range(count) for host in hosts),
        nodes=one.nodes * count,
        name=inner.name and name,
        links=tuple(sorted(links)),
        switches=(*(f"{copy}/{each}" for copy in copies for each in one.switches), *network),
        labels=tuple(f"{copy}/{each}" for copy in copies for each in one.labels),
        sides=(),
        nics=() if outer else ((hub, speed),),
    )


def _with_shared_nics(inner: Topology, nics: int, latency: float, bandwidth: float) -> Topology:
    """The latency is on the ranks' side, or a NIC would be a short cut between them."""
    first, ranks = inner.vertices, inner.ranks
    wires = (both_ways(r, first + r * nics // ranks, latency, bandwidth) for r in range(ranks))
    return replace(
        inner,
        links=(*links_of(inner), *(link for wire in wires for link in wire)),
        switches=(*inner.switches, *(f"port{nic}" for nic in range(nics))),
        nics=tuple((first + nic, bandwidth) for nic in range(nics)),
    )


def _outer(text: str, count: int, latency: float, bandwidth: float) -> Topology:
    counted = text.strip().lower() in ("ring", "line", "full", "switch")
    shape = shapes.named(f"{text.strip()}:{count}" if counted else text, latency, bandwidth)
    if shape.ranks != count:
        raise ValueError(f"between={text} has places for {shape.ranks} hosts, not for {count}")
    return shape
