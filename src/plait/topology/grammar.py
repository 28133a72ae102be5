"""A topology in one word of a shell: "torus:4x4,bandwidth=100Gbit/s,fail=0-1"."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from plait._util.units import parse_bandwidth, parse_seconds
from plait.topology import shapes
from plait.topology.changes import with_failed_link, with_slow_link, with_transport
from plait.topology.clusters import cluster
from plait.topology.placement import Topology


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,40}", text):
        raise ValueError("it needs a whole number")
    return int(text)


# An option's keyword, and its parser. These two kinds mean the same wherever they stand.
_Keywords = dict[str, tuple[str, Callable[[str], Any]]]
_OF_BASE: _Keywords = {
    "bandwidth": ("bandwidth", parse_bandwidth),
    "latency": ("latency", parse_seconds),
}
_OF_CLUSTER: _Keywords = {
    "network": ("bandwidth", parse_bandwidth),
    "network-latency": ("latency", parse_seconds),
    "nics": ("nics", _count),
    "between": ("between", str),
}
_STEPS = ("hosts", "fail", "slow", "transport")


def parse(text: str) -> Topology:
    """A shape such as "ring:8" or "mesh:4x4", and any options after commas."""
    base, *options = text.split(",")
    return build(lambda **speed: shapes.named(base, **speed), options)


def build(base: Callable[..., Topology], options: list[str]) -> Topology:
    """Call `base` with any `latency` and `bandwidth`, and apply the other options in order."""
    speed: dict[str, Any] = {}
    networks: list[dict[str, Any]] = [{}]  # Options before the first hosts= belong to it too.
    steps: list[tuple[str, str, str]] = []
    for option in options:
        key, _, value = map(str.strip, option.partition("="))
        key = key.lower().replace("_", "-")
        with _blaming(option):
            if key in _STEPS:
                if key == "hosts" and any(step[1] == "hosts" for step in steps):
                    networks.append({})
                steps.append((option, key, value))
            elif key in _OF_BASE or key in _OF_CLUSTER:
                keyword, read = (_OF_BASE | _OF_CLUSTER)[key]
                given = speed if key in _OF_BASE else networks[-1]
                if keyword in given:
                    raise ValueError(f"{key} is given twice")
                given[keyword] = read(value)
            else:
                raise ValueError(f"the options are {', '.join([*_OF_BASE, *_STEPS, *_OF_CLUSTER])}")
    if networks[0] and not any(step[1] == "hosts" for step in steps):
        raise ValueError(f"{', '.join(_OF_CLUSTER)} describe a cluster: add hosts=, as in hosts=4")

    topology = base(**speed)
    for option, key, value in steps:
        with _blaming(option):
            if key == "hosts":
                topology = cluster(topology, _count(value), **networks.pop(0))
            elif key == "transport":
                topology = with_transport(topology, value.lower())
            elif key == "fail":
                a, b, one_way = _ends(topology, value)
                topology = with_failed_link(topology, a, b, one_way=one_way)
            else:
                topology = _slowed(topology, value)
    return topology


@contextmanager
def _blaming(option: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in the topology's option {option[:80]!r}: {error}") from None


def _ends(topology: Topology, text: str) -> tuple[int, int, bool]:
    names = {topology.vertex_name(vertex): vertex for vertex in range(topology.vertices)}
    # A name may hold a separator itself, so each is tried.
    for mark in re.finditer("-|to", text):
        words = text[: mark.start()].strip(), text[mark.end() :].strip()
        a, b = (int(w) if re.fullmatch("[0-9]{1,40}", w) else names.get(w) for w in words)
        if a is not None and b is not None:
            return a, b, mark[0] == "to"
    raise ValueError(
        "write a link like 0-1, or one direction like 0to1. "
        "Each end is the number or the name of a rank or a switch"
    )


def _slowed(topology: Topology, text: str) -> Topology:
    ends, *values = text.split(":")
    a, b, one_way = _ends(topology, ends)
    speed = {}
    for value in values:
        if re.search(r"(?i)[0-9.]\s*[^\W\dbp]?s\s*$", value):
            speed["latency"] = parse_seconds(value)
        else:
            speed["bandwidth"] = parse_bandwidth(value)
    if not values or len(speed) < len(values):
        raise ValueError("give one bandwidth, one latency or both, as in slow=0-1:100Mbit/s:5us")
    return with_slow_link(topology, a, b, one_way=one_way, **speed)
