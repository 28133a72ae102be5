"""The frontier of latency, in steps, against bandwidth, in rounds for each chunk."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

from plait.language.collectives import AllReduce, Collective
from plait.synthesis.errors import OutOfTime
from plait.synthesis.exact.search import FAMILY, MAX_MOVES, Point, Search, Solution, efforts
from plait.synthesis.exact.solver import check_deadline
from plait.topology import Topology

_FEWEST_PARTS, _MAX_PARTS = 8, 32  # The range of the default limit on chunks.


@dataclass(frozen=True)
class Frontier:
    """Each of the `solutions` takes more steps than the last, and fewer rounds for each chunk.

    Among schedules of up to `most_chunks` chunks and any number of rounds, `optimal[i]` says that
    none beats solution i, and `complete` that the frontier has no other point. With any number of
    chunks, none takes under `fewest_steps`, or has rounds / chunks under `least_ratio`.
    If there is a `family`, all of that holds only within it.
    """

    solutions: list[Solution]
    optimal: list[bool]
    complete: bool
    most_chunks: int
    fewest_steps: int
    steps_reason: str
    least_ratio: Fraction
    ratio_reason: str
    family: str = ""

    @property
    def reaches_bound(self) -> bool:
        """Whether the last solution has the best bandwidth that any steps and chunks allow."""
        return bool(self.solutions) and self.solutions[-1].point.ratio == self.least_ratio

    def claims(self) -> list[str]:
        """What is proved and what is not, in sentences."""
        within = f"among schedules of up to {self.most_chunks} chunks"
        if self.complete:
            lines = [f"The frontier is complete, and each point optimal, {within}."]
        else:
            lines = ["The search stopped at its limit of time or size: points may be missing."]
            for (point, _, _), is_optimal in zip(self.solutions, self.optimal, strict=True):
                verdict = f"optimal {within}" if is_optimal else "not proved optimal"
                lines.append(f"{point}: {verdict}.")
        ratio = self.least_ratio
        shown = str(ratio) if ratio.denominator < 1000 else f"{float(ratio):.4g}"
        lines.append(f"Steps are at least {self.fewest_steps}: {self.steps_reason}.")
        lines.append(f"Rounds/chunks is at least {shown}: {self.ratio_reason}.")
        if self.reaches_bound:
            lines.append("The last point meets that bound, so more steps or chunks gain nothing.")
        if self.family:
            lines.append(f"All of this holds only for {self.family}.")
        return lines


def frontier(
    kind: type[Collective],
    topology: Topology,
    *,
    root: int = 0,
    deadline: float,
    progress: Callable[[str], None],
    most_chunks: int | None = None,
) -> Frontier:
    """At `deadline` it returns what it has, which may be no solution at all."""
    search = Search(kind, topology, root)
    search.check_size(search.fewest_steps, search.shares)
    if most_chunks is None:
        most_chunks = _default_limit(search)
    if most_chunks < search.shares:
        raise ValueError(f"most_chunks must be at least {search.shares}, not {most_chunks}")
    search.check_size(search.fewest_steps, most_chunks)
    sweep = _Sweep(search, range(search.shares, most_chunks + 1, search.shares))
    with suppress(OutOfTime):
        sweep.run(deadline, progress)
    solutions = sweep.solutions()
    return Frontier(
        solutions,
        [sweep.is_optimal(solution.point) for solution in solutions],
        next(sweep.questions(), None) is None,
        sweep.chunks[-1],
        search.fewest_steps,
        search.steps_reason,
        search.least_ratio,
        search.ratio_reason,
        FAMILY if kind is AllReduce else "",
    )


def _default_limit(search: Search) -> int:
    """Enough chunks to fill a rank's links for a round, as far as the problem's size allows."""
    parts = min(max(math.ceil(search.most_intake), _FEWEST_PARTS), _MAX_PARTS)
    room = MAX_MOVES // max(search.size(2 * search.fewest_steps, search.shares), 1)
    return max(min(parts, room), 1) * search.shares


class _Sweep:
    def __init__(self, search: Search, chunks: range) -> None:
        self._search, self.chunks = search, chunks
        self._found: dict[tuple[int, int], Solution] = {}

    def run(self, deadline: float, progress: Callable[[str], None]) -> None:
        for effort in efforts():
            has_asked = False
            for point in self.questions():
                steps, _, chunks = point
                check_deadline(deadline)
                if self._search.size(steps, self.chunks[0]) > MAX_MOVES:
                    break
                if self._search.size(steps, chunks) > MAX_MOVES:
                    continue
                has_asked = True
                points = " ".join(str(tuple(s.point)) for s in self.solutions()) or "nothing"
                progress(f"trying steps={steps}, chunks={chunks}; found so far: {points}")
                try:
                    self._search.attempt(point, effort, deadline, minimises=True)
                finally:
                    if solution := self._search.best(steps, chunks):
                        self._found[steps, chunks] = solution
                if not self._found:  # The easiest question of all needs more effort.
                    break
            if not has_asked:
                return

    def questions(self) -> Iterator[Point]:
        """The points that are not ruled out and would improve on what is found by then."""
        search = self._search
        for steps in count(search.fewest_steps):
            # As every step takes a round, more steps cannot help for ever.
            floor = max(search.least_ratio, Fraction(steps, self.chunks[-1]))
            if (best := self._best_ratio(steps)) is not None and best <= floor:
                return
            for chunks in self.chunks:
                best = self._best_ratio(steps)
                rounds = 1 << 62 if best is None else math.ceil(best * chunks) - 1
                if search.least_rounds(steps, chunks) <= rounds:
                    yield Point(steps, rounds, chunks)

    def solutions(self) -> list[Solution]:
        kept: list[Solution] = []
        for solution in sorted(self._found.values(), key=_merit):
            if not kept or solution.point.ratio < kept[-1].point.ratio:
                kept.append(solution)
        return kept

    def is_optimal(self, point: Point) -> bool:
        return all(
            (Fraction(self._search.least_rounds(steps, chunks), chunks), steps)
            >= (point.ratio, point.steps)
            for steps in range(self._search.fewest_steps, point.steps + 1)
            for chunks in self.chunks
        )

    def _best_ratio(self, steps: int) -> Fraction | None:
        points = (solution.point for solution in self._found.values())
        return min((point.ratio for point in points if point.steps <= steps), default=None)


def _merit(solution: Solution) -> tuple[int, Fraction, int]:
    return solution.point.steps, solution.point.ratio, solution.point.chunks
