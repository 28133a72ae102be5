"""A collective on a topology, as blocks that spread from their origins over limited links."""

import math
from collections import deque
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

from plait.language.collectives import Collective
from plait.topology import Topology

Pair = tuple[int, int]

UNIT = 720720  # Bandwidths are whole multiples of 1 / UNIT, which keeps halves to sixteenths exact.
_WIDEST = 10**6  # Units. No problem has so many moves, and the solver's sums stay within 64 bits.


class Demand(NamedTuple):
    block: int
    origin: int
    targets: frozenset[int]


class Link(NamedTuple):
    """One of the topology's, with the pairs of ranks whose messages it carries."""

    source: int
    target: int
    bandwidth: Fraction
    pairs: frozenset[Pair]


@dataclass(frozen=True)
class Problem:
    ranks: int
    demands: tuple[Demand, ...]
    links: tuple[Link, ...]
    is_turned: bool = field(compare=False)  # Data really flows from targets to origins.

    @cached_property
    def pairs(self) -> list[Pair]:
        return sorted({pair for link in self.links for pair in link.pairs})

    @cached_property
    def hops(self) -> list[list[float]]:
        """The fewest messages that take a chunk from each rank to each other."""
        table = [[math.inf] * self.ranks for _ in range(self.ranks)]
        for origin, row in enumerate(table):
            row[origin], queue = 0, deque([origin])
            while queue:
                rank = queue.popleft()
                for sender, receiver in self.pairs:
                    if sender == rank and row[receiver] == math.inf:
                        row[receiver] = row[rank] + 1
                        queue.append(receiver)
        return table

    def size(self, steps: int, chunks: int) -> int:
        """A bound on the moves that the solver has to choose from."""
        return max(len(self.demands) * len(self.pairs), 1) * chunks * steps


def pose(collective: Collective, topology: Topology, is_turned: bool) -> Problem:
    """`collective` must not reduce."""
    ranks = range(topology.ranks)
    demands = []
    for origin in ranks:
        for block in collective.input_blocks(origin):
            wanting = frozenset(rank for rank in ranks if block in collective.output_blocks(rank))
            if targets := wanting - {origin}:
                demands.append(Demand(block, origin, targets))
    return Problem(topology.ranks, tuple(demands), _links(topology, is_turned), is_turned)


def _links(topology: Topology, is_turned: bool) -> tuple[Link, ...]:
    # The real routes are turned, because a turned topology may break ties between routes otherwise.
    users: dict[int, set[Pair]] = {}
    for a, b in permutations(range(topology.ranks), 2):
        if topology.has_link(a, b):
            for number in topology.routes.between(a, b) or ():
                users.setdefault(number, set()).add((b, a) if is_turned else (a, b))
    real = topology.links or ()
    slowest = min((real[number].bandwidth for number in users), default=math.inf)
    links = []
    for number, pairs in users.items():
        source, target, _, bandwidth, _ = real[number]
        units = min(bandwidth / slowest, _WIDEST) if bandwidth > slowest else 1
        ends = (target, source) if is_turned else (source, target)
        links.append(Link(*ends, Fraction(round(units * UNIT), UNIT), frozenset(pairs)))
    return tuple(sorted(links, key=lambda link: link[:3]))
