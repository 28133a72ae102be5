"""Links between ranks and switches, and the routes that messages take over them."""

import math
from collections.abc import Sequence
from functools import cache
from heapq import heappop, heappush
from typing import NamedTuple

from plait.topology.transports import check_transport

Route = tuple[int, ...]  # Positions in the list of links, in the order of travel.

MAX_RANKS = 4096
MAX_LINKS = 1 << 20  # Each direction counts. Every pair of 1,024 ranks is just within it.

_TYPICAL_BYTES = 1 << 20  # Routes are the quickest for a message of this length.


class Link(NamedTuple):
    """One direction of a wire. Its ends are *vertices*: the ranks, and after them the switches.

    `latency` is in seconds, and `bandwidth` in bytes a second. With a `transport`, "shm", "tcp" or
    "fabric", the ranks' cores also pay for a message what they do in Plait's engine.
    """

    source: int
    target: int
    latency: float
    bandwidth: float
    transport: str = ""


def both_ways(a: int, b: int, latency: float, bandwidth: float) -> tuple[Link, Link]:
    return Link(a, b, latency, bandwidth), Link(b, a, latency, bandwidth)


def check_size(name: str, ranks: int, links: int) -> None:
    if ranks > MAX_RANKS:
        raise ValueError(f"{name} has too many ranks: a topology may have up to {MAX_RANKS}")
    if links > MAX_LINKS:
        raise ValueError(
            f"{name} has {links:,} links, counting each direction, and the limit is "
            f"{MAX_LINKS:,}. A switch joins many ranks with few links"
        )


def check_speed(latency: float | None, bandwidth: float | None) -> None:
    if latency is not None and not 0 <= latency < math.inf:
        raise ValueError(f"a latency must be finite and at least 0 seconds, not {latency}")
    if bandwidth is not None and not bandwidth >= 1:
        raise ValueError(f"a bandwidth must be at least 1 byte a second, not {bandwidth}")


def check_links(links: Sequence[Link], vertices: int) -> None:
    check_size("this topology", 0, len(links))
    seen = set()
    for source, target, latency, bandwidth, transport in links:
        try:
            if not (0 <= source < vertices and 0 <= target < vertices):
                raise ValueError(f"the ranks and switches are numbered 0 to {vertices - 1}")
            if source == target:
                raise ValueError("a link needs two different ends")
            if (ends := source * vertices + target) in seen:
                raise ValueError("it is listed twice. Give one link the sum of the bandwidths")
            if transport:
                check_transport(transport)
            check_speed(latency, bandwidth)
        except ValueError as error:
            raise ValueError(f"the link from {source} to {target}: {error}") from None
        seen.add(ends)


class Routes:
    """A message goes through switches alone if it can. Otherwise other ranks pass it on."""

    def __init__(self, ranks: int, vertices: int, links: Sequence[Link]) -> None:
        self._ranks, self._links = ranks, links
        self._leaving: list[list[int]] = [[] for _ in range(vertices)]
        for number, link in enumerate(links):
            self._leaving[link.source].append(number)
        # Whole picoseconds, so that equal routes tie exactly.
        self._costs = [round((k.latency + _TYPICAL_BYTES / k.bandwidth) * 1e12) + 1 for k in links]
        self._tree = cache(self._search)

    def neighbours(self, sender: int) -> list[int]:
        """The ranks that it reaches with no other rank's help."""
        return sorted(vertex for vertex in self._tree(sender, False) if vertex < self._ranks)

    def is_direct(self, sender: int, receiver: int) -> bool:
        return receiver in self._tree(sender, False)

    def between(self, sender: int, receiver: int) -> Route | None:
        """None if there is no way."""
        tree = self._tree(sender, not self.is_direct(sender, receiver))
        route = []
        while receiver != sender:
            if receiver not in tree:
                return None
            route.append(tree[receiver])
            receiver = self._links[route[-1]].source
        return tuple(reversed(route))

    def _search(self, sender: int, through_ranks: bool) -> dict[int, int]:
        """The last link on the way to each vertex.

        Of equal routes, that whose last link joins the most distant numbers wins. On a grid, a
        message then finishes with each axis before it takes the next.
        """
        last: dict[int, int] = {}
        frontier = [(0, 0, -1, sender)]
        while frontier:
            cost, _, number, vertex = heappop(frontier)
            if vertex in last:
                continue
            last[vertex] = number
            if vertex == sender or vertex >= self._ranks or through_ranks:
                for number in self._leaving[vertex]:
                    if (target := self._links[number].target) not in last:
                        entry = cost + self._costs[number], -abs(target - vertex), number, target
                        heappush(frontier, entry)
        del last[sender]
        return last
