"""Copies of a topology with other links. Each adds its option to the name."""

from dataclasses import replace

from plait._util.units import exact_bandwidth, exact_seconds
from plait.topology.links import Link, check_speed
from plait.topology.placement import Topology
from plait.topology.transports import NETWORK_TRANSPORTS, check_transport


def with_failed_link(topology: Topology, a: int, b: int, *, one_way: bool = False) -> Topology:
    """Without the link between two vertices, or with `one_way` just its direction from a to b."""
    chosen, ends = _chosen(topology, a, b, one_way)
    links = [link for link in links_of(topology) if link not in chosen]
    return _changed(topology, f"fail={ends}", links)


def with_slow_link(
    topology: Topology,
    a: int,
    b: int,
    *,
    bandwidth: float | None = None,
    latency: float | None = None,
    one_way: bool = False,
) -> Topology:
    """With another bandwidth, latency or both on one link."""
    if bandwidth is None and latency is None:
        raise ValueError("a slow link needs a bandwidth, a latency or both")
    check_speed(latency, bandwidth)
    chosen, ends = _chosen(topology, a, b, one_way)
    links = [_at(k, latency, bandwidth) if k in chosen else k for k in links_of(topology)]
    return _changed(
        topology, ":".join([f"slow={ends}", *_texts(latency, bandwidth).values()]), links
    )


def with_speed(
    topology: Topology, latency: float | None = None, bandwidth: float | None = None
) -> Topology:
    """With one speed on all links. One that ends at a switch takes half of the latency."""
    if bandwidth is None and latency is None:
        return topology
    check_speed(latency, bandwidth)
    links = [
        _at(link, latency and latency / (1 + (max(link[:2]) >= topology.ranks)), bandwidth)
        for link in links_of(topology)
    ]
    texts = _texts(latency, bandwidth)
    note = f"Every link's {' and '.join(texts)} came from an option, whatever is said above."
    if topology.assumptions:
        topology = replace(topology, assumptions=(*topology.assumptions, note))
    return _changed(topology, ",".join(map("=".join, texts.items())), links)


def with_transport(topology: Topology, transport: str) -> Topology:
    """With one of Plait's transports on each link that has none yet."""
    check_transport(transport)
    old = links_of(topology)
    if old and all(link.transport for link in old):
        raise ValueError(f"every link of {topology} already has a transport")
    links = [link._replace(transport=link.transport or transport) for link in old]
    if transport in NETWORK_TRANSPORTS:
        topology = replace(topology, network=topology.network._replace(kind=transport))
    elif all(link.transport == transport for link in links):
        topology = replace(topology, hosts=(0,) * topology.ranks)
    return _changed(topology, f"transport={transport}", links)


def links_of(topology: Topology) -> tuple[Link, ...]:
    if topology.links is None:
        raise ValueError(f"a job's placement ({topology}) lists no links: use a shape or a file")
    return topology.links


def _chosen(topology: Topology, a: int, b: int, one_way: bool) -> tuple[list[Link], str]:
    """The links meant, and how an option writes their ends."""
    links, name = links_of(topology), topology.vertex_name
    for vertex in (a, b):
        if not 0 <= vertex < topology.vertices:
            raise ValueError(f"{topology} has no rank or switch {vertex}")
    wanted = [(a, b)] if one_way else [(a, b), (b, a)]
    if chosen := [link for link in links if link[:2] in wanted]:
        return chosen, f"{a}{'to' if one_way else '-'}{b}"
    near = [name(link.target) for link in links if link.source == a]
    listed = ", ".join(near[:12]) + (", ..." if len(near) > 12 else "")
    hint = f"{name(a)} is linked to {listed}" if near else f"no link leaves {name(a)}"
    raise ValueError(f"{topology} has no link from {name(a)} to {name(b)}: {hint}")


def _at(link: Link, latency: float | None, bandwidth: float | None) -> Link:
    return link._replace(
        latency=link.latency if latency is None else latency, bandwidth=bandwidth or link.bandwidth
    )


def _texts(latency: float | None, bandwidth: float | None) -> dict[str, str]:
    texts = {} if bandwidth is None else {"bandwidth": exact_bandwidth(bandwidth)}
    return texts if latency is None else texts | {"latency": exact_seconds(latency)}


def _changed(topology: Topology, option: str, links: list[Link]) -> Topology:
    name = topology.name and f"{topology.name},{option}"
    return replace(topology, name=name, links=tuple(links))
