"""Reads Plait's own format, which is TOML. docs/reference/topologies.md describes it."""

import math
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from plait._util.text import alternatives, printable
from plait._util.units import parse_bandwidth, parse_seconds
from plait.formats.text import line_at
from plait.topology import Link, Network, Topology, shapes
from plait.topology.links import check_size, check_speed
from plait.topology.transports import NETWORK_TRANSPORTS, check_transport

VERSION = 1
FIRST_LINE = f"plait-topology = {VERSION}"
MARK = re.compile(r"(?m)^[ \t]*plait-topology[ \t]*=")
PLACEMENT = "placement"  # In place of the links of a job's topology, which lists none.

_SPEED_KEYS = ("latency", "bandwidth", "transport")
_KEYS = (
    *("plait-topology", "name", "ranks", "switches", "links", *_SPEED_KEYS, "hosts", "nics"),
    *("nodes", "sides", "assumptions", "keep-order", "crowding", "cache-bytes", "network"),
)
_FIRST_KEY = re.compile(r"(?m)^[ \t]*[a-z-]+[ \t]*=")
# Only what is plainly a prompt, a log or a code fence may follow, or a slip would go unnoticed.
_AFTERWARDS = re.compile(
    r"```|[$%>] |\$$|(\(\S+\) )?\[?[\w.-]+@[\w.-]+|PS \w:|\w:\\|\[?[0-9]{4}-[0-9]{2}-[0-9]{2}"
    r"|\[?[0-9]{2}:[0-9]{2}:[0-9]{2}|\[?(DEBUG|INFO|WARN|WARNING|ERROR)\b"
)
_LINK_START = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|(\{|\[\[)""")
_WORDS = {int: "a whole number", str: "a text in quotes", list: "a list", bool: "true or false"}

_T = TypeVar("_T")
_Speed = tuple[float, float, str]


def read(text: str, source: str) -> Topology:
    text = _without_surroundings(text.replace("\N{NO-BREAK SPACE}", " "))  # From web pages.
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        found = re.fullmatch(r"(?s)(.*) \(at line ([0-9]+), (column [0-9]+)\)", str(error))
        line = found[2] if found else line_at(text, len(text.rstrip()))
        cause = f" at {found[3]}: {found[1][:200]}" if found else f": {str(error)[:200]}"
        raise ValueError(f"{source}:{line}: bad TOML{printable(cause)}") from None
    return _Reader(document, text, source).topology()


def _without_surroundings(text: str) -> str:
    """Lines keep their numbers."""
    start = found.start() if (found := _FIRST_KEY.search(text)) else 0
    lines = text[start:].split("\n")
    while lines and (not lines[-1].strip() or _AFTERWARDS.match(lines[-1])):
        lines.pop()
    return "\n" * text.count("\n", 0, start) + "\n".join(lines)


class _Reader:
    def __init__(self, document: dict[str, Any], text: str, source: str) -> None:
        self._document, self._text, self._source = document, text, source
        self._seconds, self._bandwidth = cache(parse_seconds), cache(parse_bandwidth)

    def topology(self) -> Topology:
        self._get("plait-topology", _version)
        for key in self._document:
            with self._blaming(key):
                _table({key: None}, _KEYS)
        ranks, labels = self._get("ranks", _ranks)
        switches: tuple[str, ...] = self._get("switches", _names, ())
        with self._blaming("switches" if switches else "ranks"):
            self._vertices = _numbered([*(labels or map(str, range(ranks))), *switches])
        self._ranks = ranks
        usual = Topology(())
        bare = Topology(
            self._get("hosts", self._for_each_rank, tuple(range(ranks))),
            crowding=self._get("crowding", lambda value: _at_least(1, value), usual.crowding),
            network=self._get("network", _network, usual.network),
            nodes=self._get("nodes", self._for_each_rank, ()),
            cache_bytes=self._get("cache-bytes", _positive, usual.cache_bytes),
            name=self._get("name", _text, self._source),
            switches=switches,
            labels=labels,
            sides=self._get("sides", self._sides, ()),
            assumptions=self._get("assumptions", _names, ()),
            nics=self._get("nics", self._nics, ()),
        )
        return (
            bare if self._document.get("links") == PLACEMENT else replace(bare, links=self._links())
        )

    def _links(self) -> tuple[Link, ...]:
        default: _Speed = shapes.LATENCY, shapes.BANDWIDTH, ""
        for key in _SPEED_KEYS:
            with self._blaming(key):
                given = {key: self._document[key]} if key in self._document else {}
                default = self._speed(given, default)
        entries = self._get("links", lambda value: _of(list, value))
        links: dict[tuple[int, int], Link] = {}
        for number, entry in enumerate(entries):
            with self._blaming("links", number):
                speed = self._speed(_table(entry, ("between", "from", "to", *_SPEED_KEYS)), default)
                for ends in self._ends(entry):
                    if ends in links:
                        raise ValueError(
                            "it is listed twice. Give one link the sum of the bandwidths"
                        )
                    links[ends] = Link._make(ends + speed)
                check_size("this topology", 0, len(links))
        keep_order = self._get("keep-order", lambda value: _of(bool, value), False)
        return tuple(links.values() if keep_order else sorted(links.values()))

    def _ends(self, entry: dict[str, Any]) -> list[tuple[int, int]]:
        keys = {"between", "from", "to"}.intersection(entry)
        one_way = keys == {"from", "to"}
        ends = [entry["from"], entry["to"]] if one_way else entry.get("between")
        if not (one_way or (len(keys) == 1 and isinstance(ends, list) and len(ends) == 2)):
            raise ValueError("write either between = [0, 1], or for one way from = 0, to = 1")
        a, b = map(self._vertex, ends or ())
        if a == b:
            raise ValueError("a link needs two different ends")
        return [(a, b)] if one_way else [(a, b), (b, a)]

    def _vertex(self, end: object) -> int:
        if type(end) is int and 0 <= end < self._ranks:
            return end
        if isinstance(end, str) and printable(end) in self._vertices:
            return self._vertices[printable(end)]
        raise ValueError(
            f"{end!r:.60} is neither a rank from 0 to {self._ranks - 1}, "
            "nor a name listed in ranks or switches"
        )

    def _speed(self, entry: dict[str, Any], default: _Speed) -> _Speed:
        latency, bandwidth, transport = default
        if "latency" in entry:
            latency = self._seconds(str(entry["latency"]))
        if "bandwidth" in entry:
            bandwidth = self._bandwidth(str(entry["bandwidth"]))
        if (transport := entry.get("transport", transport)) != "":
            check_transport(transport)
        check_speed(latency, bandwidth)
        return latency, bandwidth, transport

    def _for_each_rank(self, value: object) -> tuple[int, ...]:
        numbers = tuple(_of(int, each) for each in _of(list, value))
        if len(numbers) != self._ranks:
            raise ValueError(
                f"it needs a number for each of {self._ranks} ranks, not {len(numbers)}"
            )
        return numbers

    def _sides(self, value: object) -> tuple[int, ...]:
        sides = tuple(map(_positive, _of(list, value)))
        if len(sides) > 64 or math.prod(sides) != self._ranks:
            raise ValueError(f"their product must be the number of ranks, {self._ranks}")
        return sides

    def _nics(self, value: object) -> tuple[tuple[int, float], ...]:
        nics = {}
        for entry in _of(list, value):
            if len(_table(entry, ("at", "bandwidth"))) < 2:
                raise ValueError('write each like { at = "nic0", bandwidth = "100Gbit/s" }')
            if (vertex := self._vertex(entry["at"])) in nics:
                raise ValueError(f"{entry['at']!r:.60} is listed twice")
            nics[vertex] = self._speed(entry, (0, 1, ""))[1]
        return tuple(nics.items())

    def _get(self, key: str, convert: Callable[[Any], _T], default: _T | None = None) -> _T:
        with self._blaming(key):
            if key in self._document:
                return convert(self._document[key])
            if default is None:
                raise ValueError("this key is missing. It belongs above any [[links]]")
            return default

    @contextmanager
    def _blaming(self, key: str, link: int | None = None) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            # tomllib keeps no positions, so the key is looked for again.
            text, pattern = self._text, rf"(?m)^[ \t\[\"']*{re.escape(key)}\b"
            found = re.search(pattern, text) or MARK.search(text)
            at = found.start() if found else 0
            if link is not None:
                starts = (match.start() for match in _LINK_START.finditer(text, at) if match[1])
                at, key = next(islice(starts, link, None), at), f"link {link + 1}"
            raise ValueError(
                f"{self._source}:{line_at(text, at)}: {printable(key[:40])}: {error}"
            ) from None


def _of(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {_WORDS[kind]}, not {value!r:.60}")
    return value


def _table(value: object, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a table like {{ {keys[0]} = ... }}, not {value!r:.60}")
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"unknown key {unknown[0][:40]!r}. The keys are {', '.join(keys)}")
    return value


def _version(value: object) -> int:
    if _of(int, value) != VERSION:
        raise ValueError(f"this Plait reads version {VERSION} of the format, not {value}")
    return VERSION


def _at_least(least: int, value: Any) -> Any:
    if type(value) not in (int, float) or not value >= least:
        raise ValueError(f"expected a number of at least {least}, not {value!r:.60}")
    return value


def _positive(value: object) -> int:
    return int(_at_least(1, _of(int, value)))


def _text(value: object) -> str:
    return printable(_of(str, value))


def _names(value: object) -> tuple[str, ...]:
    return tuple(map(_text, _of(list, value)))


def _ranks(value: object) -> tuple[int, tuple[str, ...]]:
    labels = _names(value) if isinstance(value, list) else ()
    ranks = _positive(len(labels) if isinstance(value, list) else value)
    check_size("this topology", ranks, 0)
    return ranks, labels


def _numbered(names: list[str]) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for number, name in enumerate(names):
        if numbers.setdefault(name, number) != number:
            raise ValueError(f"two ranks or switches are named {name[:40]!r}")
    return numbers


def _network(value: object) -> Network:
    given = _table(value, ("kind", "speed", "interfaces", "virtual", "encrypted", "zero-copy"))
    if (kind := given.get("kind", "tcp")) not in NETWORK_TRANSPORTS:
        raise ValueError(f"its kind is {alternatives(NETWORK_TRANSPORTS)}, not {kind!r:.60}")
    speed = _at_least(1, 8 * parse_bandwidth(str(given["speed"]))) if "speed" in given else None
    interfaces, virtual = given.get("interfaces", 1), given.get("virtual", False)
    encrypted = _of(bool, given.get("encrypted", False))
    zero_copy = _of(bool, given.get("zero-copy", False))
    return Network(kind, speed, _positive(interfaces), _of(bool, virtual), encrypted, zero_copy)
