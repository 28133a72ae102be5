"""What distances and cuts prove without a search."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

from plait._util.text import counted
from plait.errors import name_ranks
from plait.synthesis.errors import Infeasible
from plait.synthesis.exact.problem import UNIT, Problem

_RANKS_FOR_ALL_CUTS = 10


class Distance(NamedTuple):
    steps: int
    reason: str


class Cut(NamedTuple):
    ratio: Fraction  # Of rounds to chunks.
    reason: str


def longest_distance(problem: Problem) -> Distance:
    ways = [(d.origin, target) for d in problem.demands for target in sorted(d.targets)]
    if not ways:
        return Distance(0, "nothing has to travel")
    start, end = max(ways, key=lambda way: problem.hops[way[0]][way[1]])
    hops = problem.hops[start][end]
    start, end = (end, start) if problem.is_turned else (start, end)
    if hops >= problem.ranks:
        raise Infeasible(f"proved impossible: no links lead from rank {start} to rank {end}")
    return Distance(int(hops), f"rank {end} is {counted(int(hops), 'hop')} from rank {start}")


def narrowest_cut(problem: Problem) -> Cut:
    best, ranks = Cut(Fraction(0), "nothing has to travel"), frozenset(range(problem.ranks))
    for side in _sides(problem.ranks):
        blocks = sum(d.origin in side and not d.targets <= side for d in problem.demands)
        if blocks and blocks / (bandwidth := _bandwidth_out_of(problem, side)) > best.ratio:
            is_small = 2 * len(side) <= problem.ranks
            way = "leave" if is_small != problem.is_turned else "enter"
            best = Cut(
                blocks / bandwidth,
                f"{counted(blocks, 'block')} must {way} "
                f"{name_ranks(side if is_small else ranks - side)} over links that carry "
                f"{float(bandwidth):g} chunk{'s' if bandwidth != 1 else ''} a round",
            )
    return best


def _sides(ranks: int) -> Iterator[frozenset[int]]:
    """Every set of few ranks. Of many, the runs around the circle, which include whole hosts."""
    for size in range(ranks - 1, 0, -1):
        if ranks <= _RANKS_FOR_ALL_CUTS:
            yield from map(frozenset, combinations(range(ranks), size))
        else:
            for first in range(ranks):
                yield frozenset((first + offset) % ranks for offset in range(size))


def _bandwidth_out_of(problem: Problem, side: frozenset[int]) -> Fraction:
    """A maximum flow, which puts each switch on the side where it makes the cut narrowest."""
    from ortools.graph.python.max_flow import SimpleMaxFlow

    def node(vertex: int) -> int:
        return vertex if vertex >= problem.ranks else int(vertex not in side)

    flow = SimpleMaxFlow()
    for source, target, bandwidth, _ in problem.links:
        if node(source) != node(target):
            capacity = bandwidth.numerator * UNIT // bandwidth.denominator
            flow.add_arc_with_capacity(node(source), node(target), capacity)
    flow.solve(0, 1)
    return Fraction(flow.optimal_flow(), UNIT)
