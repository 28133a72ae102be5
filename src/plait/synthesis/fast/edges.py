"""The edges between ranks that need no other rank, and what a chunk costs on each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait.synthesis.moves import Move
from plait.topology import Topology
from plait.topology.links import Route

MAX_EDGES = 1 << 18  # Those of 512 ranks on one switch.
TICK = 1e-12  # Seconds. Times are whole ticks, so that equal edges tie exactly.


class Edge(NamedTuple):
    sender: int
    receiver: int
    loads: tuple[tuple[int, int], ...]  # Each link, and how long a chunk keeps it busy.
    busy: int  # The longest of those.
    time: int  # From a chunk's start to its arrival.


class Edges:
    """`report` gets the share of the routes that is found, and may raise to end the search."""

    def __init__(
        self, topology: Topology, report: Callable[[float], None] = lambda _: None
    ) -> None:
        self._links, routes = topology.links or (), topology.routes
        self._routes: list[dict[int, Route]] = []  # By sender and receiver.
        found = 0
        for sender in range(topology.ranks):
            report(sender / topology.ranks)
            receivers = routes.neighbours(sender)
            if (found := found + len(receivers)) > MAX_EDGES:
                raise ValueError(
                    f"{topology} has more than the limit of {MAX_EDGES:,} pairs of neighbours"
                )
            self._routes.append({each: routes.between(sender, each) or () for each in receivers})
        # Each edge has a link of its own, and costs no core anything.
        self.is_plain = not topology.switches and not any(link.transport for link in self._links)

    def for_chunks(self, nbytes: float) -> list[Edge]:
        busy = [max(round(nbytes / link.bandwidth / TICK), 1) for link in self._links]
        latency = [round(link.latency / TICK) for link in self._links]
        edges = []
        for sender, routes in enumerate(self._routes):
            for receiver, route in routes.items():
                longest = max([busy[link] for link in route])
                time = longest + sum([latency[link] for link in route])
                edges.append(
                    Edge(sender, receiver, tuple([(k, busy[k]) for k in route]), longest, time)
                )
        return edges

    def hops_from(self, start: int) -> int:
        """The fewest edges that lead to each rank, summed."""
        hops, queue = {start: 0}, [start]
        for rank in queue:
            for other in self._routes[rank].keys() - hops.keys():
                hops[other] = hops[rank] + 1
                queue.append(other)
        return sum(hops.values())


def finish_time(moves: Sequence[Move], edges: list[Edge]) -> float:
    """In seconds, if each move waits only for its chunk, and for earlier moves on its links."""
    edge_of = {edge[:2]: edge for edge in edges}
    ready: dict[tuple[int, int], int] = {}
    free: dict[int, int] = {}
    for chunk, sender, receiver, _ in moves:
        edge, start = edge_of[sender, receiver], ready.get((sender, chunk), 0)
        for link, busy in edge.loads:
            start = max(start, free.get(link, 0))
            free[link] = start + busy
        ready[receiver, chunk] = max(start + edge.time, ready.get((receiver, chunk), 0))
    return max(ready.values(), default=0) * TICK
