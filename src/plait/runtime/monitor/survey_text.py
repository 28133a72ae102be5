"""A survey for people to read. Whatever several ranks have in common is said once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from plait._util.text import counted, numbered, runs, visible
from plait._util.units import bandwidth_text
from plait.topology.transports import TRANSPORTS

Rank = Mapping[str, Any]
Peers = dict[int, frozenset[int]]  # For each rank, those that it reaches in one way.

# From the fastest.
_TRANSPORTS = {
    "pull": "shared memory, and peers' arrays read in place",
    **{name: each.title for name, each in TRANSPORTS.items()},
}


def as_text(report: Mapping[str, Any]) -> str:
    ranks = report["ranks"]
    # Where TCP is forced, every rank counts as a host, and saying so for each would add nothing.
    host = ["host"] if len({rank["host"] for rank in ranks}) < len(ranks) else []
    places = _alike(ranks, *host, "machine", "host_name", "container", "interfaces", "quota")
    sections: list[Iterable[str]] = [[report["summary"]]] if len(ranks) > 1 else []
    sections += map(_place, sorted(places, key=lambda group: group[0]["host"]))
    sections += map(_hardware, _alike(ranks, _model, "numa_nodes"))
    sections += map(_gpus, _alike([rank for rank in ranks if "gpus" in rank], "gpus"))
    if len(ranks) > 1:
        sections.append(_transports(ranks))
    if report["network"]:
        sections.append([_network(report["network"])])
    return "\n\n".join("\n".join(map(visible, section)) for section in sections)


def _alike(ranks: list[Rank], *traits: str | Callable[[Rank], object]) -> list[list[Rank]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[repr([each(rank) if callable(each) else rank[each] for each in traits])].append(rank)
    return list(groups.values())


def _model(rank: Rank) -> list[str]:
    caches = []
    for cache in rank["caches"]:
        unit, scale = ("MiB", 1 << 20) if cache["bytes"] >= 1 << 20 else ("KiB", 1 << 10)
        sharing = f" for {len(cache['cores'])} cores" if len(cache["cores"]) > 1 else ""
        caches.append(f"L{cache['level']} {cache['bytes'] / scale:g} {unit}{sharing}")
    return [rank["processor"], ", ".join(caches) or "unknown"]


def _place(ranks: list[Rank]) -> Iterator[str]:
    first = ranks[0]
    hosts = numbered("Host", {rank["host"] for rank in ranks})
    yield f"{hosts}: {numbered('rank', {rank['rank'] for rank in ranks})}"
    yield _field("name", first["host_name"])
    if container := first["container"]:
        yield _field("container", f"{container['kind']}, {container['identity']}")

    cores = {core for rank in ranks for core in rank["cores"]}
    facts = [runs(cores)]
    if nodes := {node["node"] for node in first["numa_nodes"] if cores.intersection(node["cores"])}:
        facts.append(f"on {numbered('NUMA node', nodes)}")
    if (counts := {len(rank["cores"]) for rank in ranks}) != {len(cores)}:
        facts.append(f"{' to '.join(map(str, sorted({min(counts), max(counts)})))} for each rank")
    if first["quota"]:
        facts.append(f"a quota of {first['quota']:g}")
    yield _field("usable cores", ", ".join(facts))

    # Loopback and link-local addresses lead to no other host.
    outward = [
        each
        for each in first["interfaces"]
        if each["name"] != "lo" and not each["address"].startswith("fe80:")
    ]
    for group in _alike(outward, "name"):
        addresses = " ".join(each["address"] for each in group)
        used = any(each["address"] in rank["in_use"] for each in group for rank in ranks)
        facts = [group[0]["name"], _speed(group[0]["speed"]), *["in use"] * used]
        yield _field("interface", f"{', '.join(facts)}: {addresses}")

    for device in first.get("rdma_devices", ()):
        facts = [device["name"]]
        if device["node"] is not None:
            facts.append(f"on NUMA node {device['node']}")
        if users := {rank["rank"] for rank in ranks if rank.get("rdma_device") == device["name"]}:
            facts.append(f"used by {numbered('rank', users)}")
        yield _field("RDMA device", ", ".join(facts))
    for why in sorted({rank.get("rdma_why_copied") for rank in ranks} - {None}, key=str):
        yield _field("RDMA copies", f"long payloads too, since {why}")


def _hardware(ranks: list[Rank]) -> Iterator[str]:
    yield f"Hardware of {numbered('host', {rank['host'] for rank in ranks})}"
    yield from map(_field, ("processor", "caches"), _model(ranks[0]))
    for node in ranks[0]["numa_nodes"]:
        cores = numbered("core", node["cores"]) if node["cores"] else "no cores"
        yield _field(f"NUMA node {node['node']}", cores)


def _gpus(ranks: list[Rank]) -> Iterator[str]:
    hosts = numbered("host", {rank["host"] for rank in ranks})
    for found in ranks[0]["gpus"]:
        yield f"GPUs of {hosts}: {found['summary']}"
        for gpu in found["devices"]:
            yield _field(gpu["name"], f"{gpu['model'] or 'model unknown'}, {gpu['bus']}")
        ends: dict[str, dict[float, list[str]]] = defaultdict(lambda: defaultdict(list))
        for link in found["links"]:
            first, second = link["between"]
            ends[first][link["speed"]].append(second)
        for first, others in ends.items():
            each = (f"{' '.join(others[bits])} at {bandwidth_text(bits / 8)}" for bits in others)
            yield _field("link", f"{first} to {', '.join(each)}")
        for sentence in found["assumptions"]:
            yield _field("assumed", sentence)


def _transports(ranks: list[Rank]) -> Iterator[str]:
    ways: dict[tuple[str, tuple[tuple[str, str], ...]], Peers] = defaultdict(dict)
    for rank in ranks:
        for route in rank["routes"]:
            way = route["transport"], tuple(route["passed_over"].items())
            ways[way][rank["rank"]] = frozenset(route["peers"])
    yield "Transports"
    for transport, reasons in sorted(ways, key=lambda way: list(_TRANSPORTS).index(way[0])):
        yield f"  {transport}: {_TRANSPORTS[transport]}"
        for pairs in _pairs(ways[transport, reasons], [rank["host"] for rank in ranks]):
            yield f"    {pairs}"
        for faster, reason in reasons:
            yield f"    not {faster}: {reason}"


def _pairs(peers: Peers, hosts: list[int]) -> list[str]:
    near = [sum(hosts[rank] == hosts[peer] for peer in theirs) for rank, theirs in peers.items()]
    within, between = sum(near), sum(map(len, peers.values())) - sum(near)
    all_within = sum(hosts.count(host) - 1 for host in hosts)
    all_between = len(hosts) * (len(hosts) - 1) - all_within
    for words, counts in (
        ("between all ranks", (all_within, all_between)),
        ("within each host", (all_within, 0)),
        ("between hosts", (0, all_between)),
    ):
        if (within, between) == counts:
            return [words]

    # Ranks are named together if they have the same peers, or the same but for each other.
    circles: dict[frozenset[int], set[int]] = defaultdict(set)
    blocks: dict[frozenset[int], set[int]] = defaultdict(set)
    for rank, theirs in peers.items():
        circles[theirs | {rank}].add(rank)
    for circle, members in circles.items():
        blocks[circle if len(members) > 1 else circle - members] |= members
    lines = []
    for targets, sources in blocks.items():
        names = numbered("rank", sources), numbered("rank", targets)
        if sources == targets:
            lines.append(f"among {names[0]}")
        elif blocks.get(frozenset(sources)) != set(targets):
            lines.append(f"from {names[0]} to {names[1]}")
        elif min(sources) < min(targets):
            lines.append(f"between {names[0]} and {names[1]}")
    return lines


def _network(network: Mapping[str, Any]) -> str:
    encrypted = ", encrypted" if network["encrypted"] else ""
    if network["loopback"]:
        return f"Network: loopback{encrypted}"
    count, speed = network["interfaces"], _speed(network["speed"])
    virtual = ", all within one machine" if network["virtual"] else ""
    return f"Network: {counted(count, 'interface')} a host, {speed}{virtual}{encrypted}"


def _speed(bits: float | None) -> str:
    if bits is None:
        return "speed unknown"
    return f"{bits / 1e9:g} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:g} Mbit/s"


def _field(name: str, value: str) -> str:
    return f"  {name:<13} {value}"
