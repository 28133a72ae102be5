"""Spread chunks to all ranks, by matching them to links as time goes on.

Whenever a link into a rank is free, it takes a chunk that a sender has and the rank lacks. Sets of
chunks are masks.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from heapq import heappop, heappush

from plait.synthesis.fast.edges import Edge
from plait.synthesis.fast.islands import Islands
from plait.synthesis.moves import Move


@dataclass(eq=False, slots=True)
class _Inlet:
    """The edges into a rank that end with one link."""

    receiver: int
    link: int
    edges: list[Edge]
    # It stays with one sender while it can. Connections that share a link do not keep an order
    # among themselves when they run, so a schedule that changes partners often falls out of step.
    turn: int = 0


def _coarse(edges: list[Edge]) -> list[Edge]:
    """With times in a unit that drops slight differences, each of which would be an event."""
    unit = max(min((edge.time for edge in edges), default=0) // 16, 1)
    scaled = cache(lambda time: max(round(time / unit), 1))
    return [
        Edge(a, b, tuple([(link, scaled(t)) for link, t in loads]), busy, scaled(time))
        for a, b, loads, busy, time in edges
    ]


class Matching:
    """`origins` has the rank that starts with each chunk."""

    def __init__(self, ranks: int, edges: list[Edge], origins: Sequence[int], seed: int) -> None:
        edges = _coarse(edges)
        self._chunks, self._random = len(origins), random.Random(seed)
        self._has = [0] * ranks
        for chunk, rank in enumerate(origins):
            self._has[rank] |= 1 << chunk
        self._unsent = (1 << len(origins)) - 1
        self._lacks = [self._unsent & ~has for has in self._has]  # And is not yet being sent.
        self._coming: list[dict[int, tuple[int, int]]] = [{} for _ in range(ranks)]  # When; move.
        self._islands = Islands(ranks, edges, self._has)
        self._moves: list[Move | None] = []

        # A slow edge within an island would hold up the links of a switch that lead out of it.
        edges = [
            edge for edge in edges if len(edge.loads) == 1 or not self._islands.is_detour(edge)
        ]
        inlets: dict[int, _Inlet] = {}
        # Among edges of about one speed, each rank starts with the one before it, so none collide.
        for edge in sorted(
            edges, key=lambda w: (round(math.log2(w.time)), (w.receiver - w.sender) % ranks)
        ):
            link = edge.loads[-1][0]
            inlets.setdefault(link, _Inlet(edge.receiver, link, [])).edges.append(edge)
        self._inlets = list(inlets.values())  # The quickest first, so that they choose first.
        self._is_even = len({edge.time for edge in edges}) < 2
        self._fed_by: list[set[int]] = [set() for _ in range(ranks)]
        self._using: dict[int, set[int]] = defaultdict(set)
        self._senders: list[list[int]] = [[] for _ in range(ranks)]
        for number, inlet in enumerate(self._inlets):
            self._senders[inlet.receiver] += [inlet.edges[0].sender] * (len(inlet.edges) == 1)
            for edge in inlet.edges:
                self._fed_by[edge.sender].add(number)
                for link, _ in edge.loads:
                    self._using[link].add(number)
        self._free = dict.fromkeys(self._using, 0)
        self._times = [0]
        # For each time to come, the links that fall free and the chunks that arrive at ranks.
        self._events: dict[int, tuple[list[int], list[tuple[int, int]]]] = {0: ([*self._free], [])}

    def run(self, report: Callable[[float], None]) -> list[Move]:
        """`report` gets the share that is done, and may raise to end the search."""
        whole, served = sum(map(int.bit_count, self._lacks)), 0
        while self._times:
            now = heappop(self._times)
            freed, arrivals = self._events.pop(now)
            woken: set[int] = set()
            for link in freed:
                woken |= self._using[link]
            for rank, chunk in arrivals:
                if self._coming[rank].pop(chunk, None):
                    self._has[rank] |= 1 << chunk
                    self._islands.arrive(rank, chunk)
                    woken |= self._fed_by[rank]
            for number in sorted(woken):
                inlet = self._inlets[number]
                if self._free[inlet.link] <= now:
                    self._serve(inlet, now)
                    if (served := served + len(inlet.edges)) > 8192:
                        served = 0
                        report(min(len(self._moves) / whole, 1))
        return [move for move in self._moves if move]

    def _serve(self, inlet: _Inlet, now: int) -> None:
        rank, edges, free = inlet.receiver, inlet.edges, self._free
        lacks, coming = self._lacks[rank], self._coming[rank]
        if not lacks and not coming:
            return
        for at in range(inlet.turn, inlet.turn + len(edges)):
            edge = edges[at % len(edges)]
            if len(edge.loads) > 1 and any(free[link] > now for link, _ in edge.loads):
                continue
            has = self._has[edge.sender]
            if choice := self._islands.news(edge, has & lacks):
                chunk = self._choose(choice, edge)
            elif self._is_even:
                continue
            else:  # A chunk that a slower edge is bringing may yet come sooner by this one.
                late = [
                    (when, k)
                    for k, (when, _) in coming.items()
                    if when > now + edge.time and has >> k & 1
                ]
                if not late:
                    continue
                chunk = max(late)[1]
                self._moves[coming[chunk][1]] = None
            inlet.turn = at
            return self._send(chunk, edge, now)

    def _choose(self, choice: int, edge: Edge) -> int:
        """A rare chunk, so that the rank's other links, and its peers, still have some to take."""
        if not (rare := choice & self._unsent or choice * (choice.bit_count() == 1)):
            rare = choice
            for other in self._senders[edge.receiver]:
                if other != edge.sender:
                    rare = rare & ~self._has[other] or rare
        offset = int(self._random.random() * self._chunks)
        if not (later := rare >> offset):
            offset, later = 0, rare
        return offset + (later & -later).bit_length() - 1

    def _send(self, chunk: int, edge: Edge, now: int) -> None:
        rank, others = edge.receiver, ~(1 << chunk)
        self._lacks[rank] &= others
        self._unsent &= others
        self._coming[rank][chunk] = now + edge.time, len(self._moves)
        self._moves.append(Move(chunk, edge.sender, rank))
        self._islands.send(edge, chunk)
        for link, busy in edge.loads:
            self._free[link] = now + busy
            self._at(now + busy)[0].append(link)
        self._at(now + edge.time)[1].append((rank, chunk))

    def _at(self, time: int) -> tuple[list[int], list[tuple[int, int]]]:
        if time not in self._events:
            self._events[time] = [], []
            heappush(self._times, time)
        return self._events[time]
