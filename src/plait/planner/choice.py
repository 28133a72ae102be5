"""The planner's entry: a call's candidates on a target, the best first. All ranks find the same."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Generic

from plait.planner.quantization import ALWAYS_EXACT_BYTES, WORTH_QUANTIZING
from plait.planner.selection import find_sources
from plait.planner.spec import Constraints
from plait.planner.targets import CandidateT, Ranked, Target
from plait.topology import Topology

# A length is planned as the next of these, so that few plans serve all lengths.
LENGTHS = (0, *(step << power for power in range(3, 30) for step in (2, 3)))


def planned_length(block_bytes: int) -> int:
    return LENGTHS[min(bisect_left(LENGTHS, block_bytes), len(LENGTHS) - 1)]


def length_for(constraints: Constraints, block_bytes: int) -> int:
    """In an alltoallv, no rank knows what the others would choose, so length cannot count."""
    return LENGTHS[-1] if constraints.is_alltoallv else planned_length(block_bytes)


def ranked_candidates(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    block_bytes: int,
    target: Target[CandidateT],
) -> list[Ranked[CandidateT]]:
    """The ways to run a call, the one to take first.

    Where precision is open, all of the better kind, exact or quantized, come before the others.
    """
    ranking = _ranking(collective, topology, root, constraints, target)
    return _ranked(ranking, length_for(constraints, block_bytes))


def table(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    target: Target[CandidateT],
) -> list[tuple[int, CandidateT]]:
    """The first candidate for blocks up to each length. The last is for all longer ones too."""
    return _table(collective, topology, root, constraints, target)


def find_candidates(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    target: Target[CandidateT],
) -> list[CandidateT]:
    """In the order of the library, and in the precision that `constraints` name."""
    sources = find_sources(collective, topology, root, constraints)
    return target.candidates(sources, topology, root, constraints)


class _Ranking(Generic[CandidateT]):
    """One kind of call at any length. It holds the rule for when a call is quantized."""

    def __init__(
        self,
        collective: str,
        topology: Topology,
        root: int,
        constraints: Constraints,
        target: Target[CandidateT],
    ) -> None:
        self._collective, self._topology, self._root = collective, topology, root
        self._constraints, self._target = constraints, target
        self._exact = replace(constraints, quantization=None)
        self._candidates: dict[Constraints, list[CandidateT]] = {}

    def at(self, length: int) -> Iterator[Ranked[CandidateT]]:
        if not self._may_quantize(length):
            return self._rank(self._exact, length)
        if not self._constraints.may_be_exact:
            return self._rank(self._constraints, length)
        if self._constraints.is_alltoallv and self._forwards:
            return self._rank(self._exact, length)
        exact = list(self._rank(self._exact, length))
        lossy = list(self._rank(self._constraints, length))
        # Both by the model, since a tuning table has only exact times.
        if min(each.predicted for each in exact) > WORTH_QUANTIZING * lossy[0].predicted:
            return iter(lossy + exact)
        return iter(exact + lossy)

    @cached_property
    def _forwards(self) -> bool:
        """Whether every algorithm forwards blocks. With counts, that works only for exact ones."""
        sources = find_sources(self._collective, self._topology, self._root, self._exact)
        return not any(source.goes_straight() for source in sources)

    def _may_quantize(self, length: int) -> bool:
        constraints, ranks = self._constraints, self._topology.ranks
        if not constraints.quantization:
            return False
        saves = constraints.quantization.wire < 1 and ranks > 1
        if not constraints.may_be_exact:
            return saves or self._target.quantizes_without_saving
        blocks = 1 if self._collective == "all_reduce" else ranks
        is_long = length > planned_length(ALWAYS_EXACT_BYTES // blocks)
        return saves and is_long and not constraints.in_rank_order

    def _rank(self, constraints: Constraints, length: int) -> Iterator[Ranked[CandidateT]]:
        if constraints not in self._candidates:
            self._candidates[constraints] = find_candidates(
                self._collective, self._topology, self._root, constraints, self._target
            )
        return self._target.rank(self._candidates[constraints], constraints, length)


# Lengths share a ranking, and so its candidates, by which a GPU's executor keeps their plans.
_ranking = lru_cache(maxsize=256)(_Ranking)


@lru_cache(maxsize=1024)
def _ranked(ranking: _Ranking[Any], length: int) -> list[Ranked[Any]]:
    return list(ranking.at(length))


@lru_cache(maxsize=256)
def _table(
    collective: str, topology: Topology, root: int, constraints: Constraints, target: Target[Any]
) -> list[tuple[int, Any]]:
    ranking = _Ranking(collective, topology, root, constraints, target)
    rows: list[tuple[int, Any]] = []
    for length in dict.fromkeys(length_for(constraints, each) for each in LENGTHS):
        best = next(ranking.at(length)).candidate
        if rows and rows[-1][1] is best:
            rows.pop()
        rows.append((length, best))
    return rows
