"""Lower bounds: times that no schedule of a collective can beat on a topology.

Each is a fact about one part of the machine, so the greatest of any number of them is a bound too.
It need not be reachable. Switches do not add or multiply data.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple

from plait._util.union_find import Partition
from plait.errors import name_ranks
from plait.language.collectives import COLLECTIVES, AllReduce, Collective
from plait.topology import Topology


class Bound(NamedTuple):
    seconds: float
    reason: str


class _Cut(NamedTuple):
    inside: list[int]  # The ranks on one side.
    leaving: float  # Bytes a second.
    entering: float


def lower_bound(collective: Collective, topology: Topology, nbytes: float) -> Bound:
    """`nbytes` is the length of the larger array."""
    if type(collective) not in COLLECTIVES.values():
        return Bound(0.0, "nothing: a custom collective has no known bound")
    bounds = [Bound(0.0, "nothing that has to travel"), _latency_bound(collective, topology)]
    for partition in _partitions(topology):
        for inside, leaving, entering in partition:
            has_root, others = collective.root in inside, topology.ranks - len(inside)
            for way, bandwidth, share in (
                ("out of", leaving, _crossing(collective, len(inside), has_root)),
                ("into", entering, _crossing(collective, others, not has_root)),
            ):
                seconds = share * nbytes / bandwidth if share and bandwidth else 0.0
                if seconds > bounds[-1].seconds * (1 + 1e-9):
                    bounds.append(Bound(seconds, f"the bandwidth {way} {name_ranks(inside)}"))
        # As in gossip by one-way messages, every element crosses between g groups 2 (g - 1) times.
        total = min(sum(cut.leaving for cut in partition), sum(cut.entering for cut in partition))
        if isinstance(collective, AllReduce) and total:
            groups = len(partition)
            among = "all ranks" if groups == topology.ranks else f"{groups} groups of ranks"
            seconds = 2 * (groups - 1) * nbytes / total
            if seconds > bounds[-1].seconds * (1 + 1e-9):
                bounds.append(Bound(seconds, f"the bandwidth between {among}"))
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
    def farthest(start: int, backwards: bool) -> tuple[float, int, int]:
        seconds, end = _farthest(topology, start, backwards)
        return (seconds, end, start) if backwards else (seconds, start, end)

    if collective.has_root:
        ways = [farthest(collective.root, collective.name in ("reduce", "gather"))]
    else:  # The rank farthest from any other is nearly always an end of the longest way.
        ways = [farthest(0, False), farthest(0, True)]
        ways += [farthest(ways[0][2], True), farthest(ways[1][1], False)]
    seconds, start, end = max(ways, key=lambda way: way[0])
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
def _partitions(topology: Topology) -> list[list[_Cut]]:
    """Each has every rank in one of two or more groups."""
    partitions = []
    for groups in _groupings(topology):
        ranks: dict[int, list[int]] = defaultdict(list)
        for rank in range(topology.ranks):
            ranks[groups[rank]].append(rank)
        leaving: dict[int, float] = defaultdict(float)
        entering: dict[int, float] = defaultdict(float)
        for source, target, _, bandwidth, _ in topology.links or ():
            if groups[source] != groups[target]:
                leaving[groups[source]] += bandwidth
                entering[groups[target]] += bandwidth
        if len(ranks) > 1:
            partitions.append([_Cut(ranks[g], leaving[g], entering[g]) for g in ranks])
    return partitions


def _groupings(topology: Topology) -> Iterator[list[int]]:
    """A group for each vertex, such that little is likely to pass between them."""
    ranks, links = topology.ranks, topology.links or ()
    vertices, islands = range(topology.vertices), Partition[int]()
    yield list(vertices)

    # Islands of fast links, for each meaning of fast.
    for _, equals in groupby(sorted(links, key=lambda k: -k.bandwidth), lambda k: k.bandwidth):
        joined = False
        for link in equals:
            joined |= islands.join(link.source, link.target)
        if joined:
            yield list(map(islands.leader, vertices))

    # Hosts; halves along each axis; and halves that begin at the slowest link.
    halves = [list(topology.hosts)]
    slowest = min(links, key=lambda link: link.bandwidth, default=None)
    starts = {0, max(slowest[:2]) if slowest else 0}
    for axis, length in enumerate(topology.sides or (ranks,)):
        stride = math.prod(topology.sides[:axis])
        for start in (each // stride for each in starts):
            halves.append(
                [(rank // stride - start) % length * 2 // length for rank in range(ranks)]
            )
    for groups in halves:  # A switch goes with its ranks if they are all in one group.
        served: list[set[int]] = [set() for _ in topology.switches]
        for link in links:
            if link.source < ranks <= link.target:
                served[link.target - ranks].add(groups[link.source])
        yield groups + [each.pop() if len(each) == 1 else -1 for each in served]
