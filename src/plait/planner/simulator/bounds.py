"""Lower bounds: times that no schedule of a collective can beat on a topology.

Each is a fact about one part of the machine, so the greatest of any number of them is a bound too.
It need not be reachable. Switches do not add or multiply data.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple

from plait.errors import name_ranks
from plait.language.collectives import COLLECTIVES, AllReduce, Collective
from plait.topology import Topology


class Bound(NamedTuple):
    seconds: float
    reason: str


class _Cut(NamedTuple):
    inside: frozenset[int]  # The ranks on one side.
    leaving: float  # Bytes a second.
    entering: float


def lower_bound(collective: Collective, topology: Topology, nbytes: float) -> Bound:
    """`nbytes` is the length of the larger array."""
    if type(collective) not in COLLECTIVES.values():
        return Bound(0.0, "nothing: a custom collective has no known bound")
    bounds = [Bound(0.0, "nothing that has to travel"), _latency_bound(collective, topology)]
    ranks, cuts = topology.ranks, _cuts(topology)
    for inside, leaving, entering in cuts:
        has_root = collective.root in inside
        for way, bandwidth, share in (
            ("out of", leaving, _crossing(collective, len(inside), has_root)),
            ("into", entering, _crossing(collective, ranks - len(inside), not has_root)),
        ):
            seconds = share * nbytes / bandwidth if share and bandwidth else 0.0
            if seconds > bounds[-1].seconds * (1 + 1e-9):
                bounds.append(Bound(seconds, f"the bandwidth {way} {name_ranks(inside)}"))
    if isinstance(collective, AllReduce) and ranks > 1:
        # Like gossip by one-way messages, every element takes at least 2 (n - 1) of them.
        total = min(sum(cut[way] for cut in cuts[:ranks]) for way in (1, 2))  # type: ignore[misc]
        bounds.append(
            Bound(2 * (ranks - 1) * nbytes / total, "the bandwidth of all ranks together")
        )
    return max(bounds, key=lambda bound: bound.seconds)


def _crossing(collective: Collective, senders: int, has_root: bool) -> float:
    """The share of the larger array that must go from so many ranks to the others."""
    ranks = collective.ranks
    theirs, others = senders / ranks, 1 - senders / ranks
    return {
        "all_reduce": 1.0,
        "all_gather": theirs,
        "reduce_scatter": others,
        "all_to_all": senders * others,
        "broadcast": 1.0 * has_root,
        "scatter": others * has_root,
        "reduce": 1.0 * (not has_root),
        "gather": theirs * (not has_root),
    }[collective.name]


def _latency_bound(collective: Collective, topology: Topology) -> Bound:
    inwards = collective.name in ("reduce", "gather")
    start, seconds, end = collective.root, *_farthest(topology, collective.root, inwards)
    if not collective.has_root:  # The farthest rank from any is nearly always an end of the whole.
        start, seconds, end = max(
            (start, seconds, end), (end, *_farthest(topology, end, False)), key=lambda way: way[1]
        )
    start, end = (end, start) if inwards else (start, end)
    return Bound(seconds, f"the latency from rank {start} to rank {end}")


@lru_cache(maxsize=16)
def _farthest(topology: Topology, start: int, backwards: bool) -> tuple[float, int]:
    leaving: dict[int, list[tuple[int, float]]] = {}
    for source, target, latency, *_ in topology.links or ():
        source, target = (target, source) if backwards else (source, target)
        leaving.setdefault(source, []).append((target, latency))
    reached: dict[int, float] = {}
    frontier = [(0.0, start)]
    while frontier:
        seconds, vertex = heappop(frontier)
        if vertex not in reached:
            reached[vertex] = seconds
            for target, latency in leaving.get(vertex, ()):
                heappush(frontier, (seconds + latency, target))
    return max((seconds, rank) for rank, seconds in reached.items() if rank < topology.ranks)


@lru_cache(maxsize=16)
def _cuts(topology: Topology) -> list[_Cut]:
    """Those of each single rank come first."""
    links, ranks = topology.links or (), topology.ranks
    touching: list[list[int]] = [[] for _ in range(ranks + len(topology.switches))]
    for number, link in enumerate(links):
        touching[link.source].append(number)
        touching[link.target].append(number)
    cuts = []
    for side in _sides(topology):
        near = [links[number] for vertex in side for number in touching[vertex]]
        leaving = sum(link.bandwidth for link in near if link.target not in side)
        entering = sum(link.bandwidth for link in near if link.source not in side)
        inside = frozenset(vertex for vertex in side if vertex < ranks)
        if 0 < len(inside) < ranks:
            cuts.append(_Cut(inside, leaving, entering))
    return cuts


def _sides(topology: Topology) -> Iterator[set[int]]:
    """Sets of vertices that are likely to have a narrow way out."""
    ranks, links = topology.ranks, topology.links or ()
    yield from ({rank} for rank in range(ranks))

    # Islands of fast links, for each meaning of fast.
    islands = {vertex: {vertex} for vertex in range(ranks + len(topology.switches))}
    for _, equals in groupby(sorted(links, key=lambda k: -k.bandwidth), lambda k: k.bandwidth):
        grown = set()
        for link in equals:
            small, large = sorted((islands[link.source], islands[link.target]), key=len)
            if small is not large:
                large |= small
                islands |= dict.fromkeys(small, large)
                grown.add(link.source)
        yield from {id(islands[vertex]): islands[vertex] for vertex in sorted(grown)}.values()

    # The halves along each axis of a grid. Runs of ranks, with the switches that serve only them.
    for axis, length in enumerate(topology.sides):
        stride = math.prod(topology.sides[:axis])
        yield {rank for rank in range(ranks) if rank // stride % length < length // 2}
    served: dict[int, set[int]] = {}
    for link in links:
        if link.source < ranks <= link.target:
            served.setdefault(link.target, set()).add(link.source)
    hosts = [set(members) for members in topology.members if len(members) > 1]
    for run in (set(range(ranks // 2)), *hosts):
        yield run | {switch for switch, users in served.items() if users <= run}
