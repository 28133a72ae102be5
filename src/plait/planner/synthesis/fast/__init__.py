"""The fast search: greedy, for hundreds of ranks, and tried several times where that is cheap."""

import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from plait.garbage import no_collection
from plait.language.collectives import AllGather, AllReduce, AllToAll, Broadcast, Collective
from plait.planner.simulator.bounds import lower_bound
from plait.planner.synthesis.errors import OutOfTime
from plait.planner.synthesis.fast.matching import Matching
from plait.planner.synthesis.fast.routing import route
from plait.planner.synthesis.fast.ways import Way, find_ways, finish_time
from plait.planner.synthesis.moves import Move, backwards
from plait.topology import Topology

MOST_MOVES = 1 << 22

_CHUNKS = (1, 2, 4, 3, 6, 8, 12)  # For each rank's share.
_ROOTED_CHUNKS = (1, 4, 16, 64, 128)  # A broadcast has only these to fill its pipeline with.
_SEEDS = 8
_EFFORT = 40_000  # Moves in all attempts together, unless the first alone has more.
_CLOSE = 1.02  # To the bound, and likewise what more chunks must gain.


class Found(NamedTuple):
    collective: Collective
    moves: list[Move]
    seconds: float


def search(
    kind: type[Collective],
    topology: Topology,
    nbytes: int,
    *,
    root: int,
    chunks: int | None,
    deadline: float,
    progress: Callable[[str], None],
) -> Found:
    """The topology must be connected. Without a deadline, the result is always the same."""
    ranks = topology.ranks
    counts = (chunks,) if chunks else _ROOTED_CHUNKS if kind.has_root else _CHUNKS
    each = max(ranks - 1, 1) * (1 if kind.has_root else ranks) * (2 if kind is AllReduce else 1)
    if each * counts[0] > MOST_MOVES:
        raise ValueError(
            f"{kind(ranks, root)} with {counts[0]} chunks needs {each * counts[0]:,} messages, "
            f"and the limit is {MOST_MOVES:,}"
        )
    bound = lower_bound(kind(ranks, root), topology, nbytes).seconds
    best, spent, attempts = None, 0, count(1)

    def report(share: float) -> None:
        if time.monotonic() > deadline:
            raise OutOfTime(f"the time was up with {share:.0%} of the first attempt done")
        progress(f"attempt {attempt}, {parts} chunks: {share:.0%}")

    cost = 0  # Of an attempt with one chunk. Routing and switches make moves dearer.
    for seed, parts in ((seed, parts) for seed in range(_SEEDS) for parts in counts):
        # A broadcast in few chunks is far from the bound, so it gets to try more at any size.
        if best and spent + cost * parts > _EFFORT and (seed or not kind.has_root):
            continue
        attempt = next(attempts)
        try:
            with no_collection():
                report(0)
                found = _attempt(kind, topology, nbytes, root, parts, seed, report)
        except OutOfTime:
            if best:
                break
            raise
        cost = (
            len(found.moves) // parts * (40 if kind is AllToAll else 2 if topology.switches else 1)
        )
        spent += cost * parts
        more = best and found.collective.parts > best.collective.parts
        if not best or found.seconds * (_CLOSE if more else 1) < best.seconds:
            best = found
        if best.seconds <= bound * _CLOSE:
            break
    assert best
    return best


def _attempt(
    kind: type[Collective],
    topology: Topology,
    nbytes: int,
    root: int,
    parts: int,
    seed: int,
    report: Callable[[float], None],
) -> Found:
    ranks = topology.ranks
    origins = [root] * parts if kind.has_root else [k // parts for k in range(ranks * parts)]
    ways = find_ways(topology, nbytes / len(origins))
    moves = []
    if kind is AllToAll:
        moves = route(ranks, ways, parts, seed, report)
    if kind not in (AllToAll, AllGather, Broadcast):
        against = [Way(b, a, loads[::-1], busy, time) for a, b, loads, busy, time in ways]
        moves = backwards(Matching(ranks, against, origins, seed).run(report))
    if kind in (AllGather, AllReduce, Broadcast):
        moves += Matching(ranks, ways, origins, seed).run(report)
    collective = kind(ranks, root, len(origins) if kind is AllReduce else parts)
    return Found(collective, moves, finish_time(moves, ways))
