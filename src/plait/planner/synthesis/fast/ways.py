"""The ways between ranks that need no other rank, and what a chunk costs on each."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from plait.planner.synthesis.moves import Move
from plait.topology import Topology
from plait.topology.links import Route

TICK = 1e-12  # Seconds. Times are whole ticks, so that equal ways tie exactly.


class Way(NamedTuple):
    sender: int
    receiver: int
    loads: tuple[tuple[int, int], ...]  # Each link, and how long a chunk keeps it busy.
    busy: int  # The longest of those.
    time: int  # From a chunk's start to its arrival.


def find_ways(topology: Topology, chunk_bytes: float) -> list[Way]:
    links = topology.links or ()
    busy = [max(round(chunk_bytes / link.bandwidth / TICK), 1) for link in links]
    latency = [round(link.latency / TICK) for link in links]
    ways = []
    for sender, receiver, route in _routes(topology):
        longest = max([busy[link] for link in route])
        loads, time = (
            tuple([(k, busy[k]) for k in route]),
            longest + sum([latency[k] for k in route]),
        )
        ways.append(Way(sender, receiver, loads, longest, time))
    return ways


@lru_cache(maxsize=2)
def _routes(topology: Topology) -> list[tuple[int, int, Route]]:
    routes = topology.routes
    pairs = ((a, b) for a in range(topology.ranks) for b in routes.neighbours(a))
    return [(a, b, routes.between(a, b) or ()) for a, b in pairs]


def finish_time(moves: Sequence[Move], ways: list[Way]) -> float:
    """In seconds, if each move waits only for its chunk, and for earlier moves on its links."""
    way_of = {way[:2]: way for way in ways}
    ready: dict[tuple[int, int], int] = {}
    free: dict[int, int] = {}
    for chunk, sender, receiver, _ in moves:
        way, start = way_of[sender, receiver], ready.get((sender, chunk), 0)
        for link, busy in way.loads:
            start = max(start, free.get(link, 0))
            free[link] = start + busy
        ready[receiver, chunk] = max(start + way.time, ready.get((receiver, chunk), 0))
    return max(ready.values(), default=0) * TICK
