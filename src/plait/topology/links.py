"""Links between ranks and switches, and the routes that messages take over them."""

from collections.abc import Sequence
from functools import cache
from heapq import heappop, heappush
from typing import NamedTuple

Route = tuple[int, ...]  # Positions in the list of links, in the order of travel.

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
