"""Writes a topology in Plait's own format."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache

from plait._util.text import printable
from plait._util.units import exact_bandwidth, exact_seconds
from plait.formats.topologies.reading import FIRST_LINE, PLACEMENT
from plait.topology import Link, Topology


def to_toml(topology: Topology) -> str:
    """The text of a file from which `load_topology` reads an equal topology."""
    names = Counter(printable(topology.vertex_name(v)) for v in range(topology.vertices))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"{topology} has two ranks or switches named {repeated[0]!r}")
    lines = [FIRST_LINE, _pair("name", topology.name)]
    lines.append(_pair("ranks", topology.labels or topology.ranks))
    usual = Topology(tuple(range(topology.ranks)))
    for field in ("switches", "hosts", "nodes", "sides", "crowding", "cache_bytes"):
        if (value := getattr(topology, field)) != getattr(usual, field):
            lines.append(_pair(field.replace("_", "-"), value))
    if (network := topology.network) != usual.network:
        speed = network.speed and exact_bandwidth(network.speed / 8)
        fields = network._asdict() | {"speed": speed, "encrypted": network.encrypted or None}
        zero_copy = fields.pop("zero_copy") or None
        lines.append(_pair("network", fields | {"zero-copy": zero_copy}))
    if topology.assumptions:
        lines += _list("assumptions", topology.assumptions)
    if topology.nics:
        nics = (
            {"at": _end(topology, v), "bandwidth": exact_bandwidth(b)} for v, b in topology.nics
        )
        lines += _list("nics", nics)
    if topology.links is None:
        lines.append(_pair("links", PLACEMENT))
    else:
        lines += _links(topology, topology.links)
    return "\n".join(lines) + "\n"


def _links(topology: Topology, links: tuple[Link, ...]) -> Iterator[str]:
    @cache
    def texts(latency: float, bandwidth: float, transport: str) -> dict[str, str]:
        speed = {"latency": exact_seconds(latency), "bandwidth": exact_bandwidth(bandwidth)}
        return speed | {"transport": transport}

    # The reader sorts links, and their order settles ties between routes.
    if keep_order := list(links) != sorted(links):
        yield _pair("keep-order", True)
    commonest = Counter(link[2:] for link in links).most_common(1)
    default = texts(*commonest[0][0]) if commonest else {}
    yield from (_pair(key, text) for key, text in default.items() if text)
    entries: list[dict[str, object]] = []
    present = set() if keep_order else set(links)
    for link in links:
        a, b = _end(topology, link.source), _end(topology, link.target)
        own = {key: text for key, text in texts(*link[2:]).items() if text != default[key]}
        if Link(link.target, link.source, *link[2:]) not in present:
            entries.append({"from": a, "to": b, **own})
        elif link.source < link.target:
            entries.append({"between": (a, b), **own})
    yield from _list("links", entries)


def _end(topology: Topology, vertex: int) -> int | str:
    return topology.vertex_name(vertex) if topology.labels or vertex >= topology.ranks else vertex


def _list(key: str, values: Iterable[object]) -> list[str]:
    return [f"{key} = [", *(f"  {_value(value)}," for value in values), "]"]


def _pair(key: str, value: object) -> str:
    return f"{key} = {_value(value)}"


def _value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pair(k, v) for k, v in value.items() if v is not None)} }}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        return json.dumps(printable(value), ensure_ascii=False)
    return str(value).lower()
