"""The search for a schedule at one point, and what it has learnt so far."""

import math
import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property
from itertools import count
from typing import NamedTuple

from plait._util.text import counted
from plait.language.collectives import (
    COLLECTIVES,
    AllGather,
    AllReduce,
    Broadcast,
    Collective,
    Reduce,
    ReduceScatter,
)
from plait.planner.cost.links import with_links
from plait.synthesis.errors import Infeasible, OutOfTime
from plait.synthesis.exact.bounds import Cut, longest_distance, narrowest_cut
from plait.synthesis.exact.encoding import Answer, ask
from plait.synthesis.exact.problem import Problem, pose
from plait.synthesis.exact.solver import check_deadline, require_solver
from plait.synthesis.moves import Move, backwards
from plait.topology import Topology

MAX_RANKS = 32
MAX_MOVES = 250_000
FAMILY = "all-reduces made of a reduce-scatter and then an all-gather"

# The collectives that spread, and whether they do so against the links.
_PHASES: dict[type[Collective], list[tuple[type[Collective], bool]]] = {
    ReduceScatter: [(AllGather, True)],
    Reduce: [(Broadcast, True)],
    AllReduce: [(AllGather, True), (AllGather, False)],
}


class Point(NamedTuple):
    """`rounds` is the sum over all steps. Each block is cut into `chunks` parts."""

    steps: int
    rounds: int
    chunks: int

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.rounds, self.chunks)

    def __str__(self) -> str:
        return ", ".join(map(counted, self, ("step", "round", "chunk")))


class Solution(NamedTuple):
    point: Point
    collective: Collective
    moves: list[Move]


class _Phase:
    """The best that is known of one problem, for each number of steps and chunks."""

    def __init__(self, problem: Problem, answers: dict[tuple[int, int], Answer]) -> None:
        self.problem, self.answers = problem, answers
        self.distance = longest_distance(problem)

    @cached_property
    def cut(self) -> Cut:
        return narrowest_cut(self.problem)

    def known(self, steps: int, chunks: int) -> Answer:
        least = max(steps, math.ceil(self.cut.ratio * chunks))
        return self.answers.get((steps, chunks), Answer(least))

    def improve(self, point: Point, effort: float, minimises: bool, deadline: float) -> None:
        steps, rounds, chunks = point
        old = self.known(steps, chunks)
        ample = steps + len(self.problem.demands) * chunks * self.problem.ranks  # A round a move.
        if undecided := range(old.least, int(min(rounds, old.rounds - 1, ample)) + 1):
            new = ask(self.problem, steps, chunks, undecided, effort, minimises, deadline)
            best = new if new.rounds < old.rounds else old
            self.answers[steps, chunks] = best._replace(least=new.least)


class Search:
    """An all-reduce has two phases, which share a point's steps and rounds. Others have one."""

    def __init__(self, kind: type[Collective], topology: Topology, root: int) -> None:
        ranks = topology.ranks
        if kind not in COLLECTIVES.values():
            raise ValueError(f"exact synthesis takes only {', '.join(COLLECTIVES)}")
        if ranks > MAX_RANKS:
            raise ValueError(
                f"exact synthesis takes up to {MAX_RANKS} ranks, not {ranks}: use the fast search"
            )
        self.collective = kind(ranks, root)
        require_solver()
        self.shares = ranks if kind is AllReduce else 1  # A phase's blocks in each of the whole's.
        self._phases: list[_Phase] = []
        # Where links are the same both ways, the halves of an all-reduce are solved only once.
        answers: dict[Problem, dict[tuple[int, int], Answer]] = {}
        for spreading, is_turned in _PHASES.get(kind, [(kind, False)]):
            problem = pose(spreading(ranks, root), with_links(topology), is_turned)
            self._phases.append(_Phase(problem, answers.setdefault(problem, {})))
        self.fewest_steps = sum(phase.distance.steps for phase in self._phases)
        self.steps_reason = ", and then ".join(phase.distance.reason for phase in self._phases)

    @property
    def least_ratio(self) -> Fraction:
        return Fraction(sum(phase.cut.ratio for phase in self._phases), self.shares)

    @property
    def ratio_reason(self) -> str:
        return ", and then ".join(phase.cut.reason for phase in self._phases)

    @property
    def most_intake(self) -> Fraction:
        """The most chunks that any rank can receive in a round."""
        problem = self._phases[-1].problem
        return max(
            sum((link.bandwidth for link in problem.links if link.target == rank), Fraction(0))
            for rank in range(problem.ranks)
        )

    def size(self, steps: int, chunks: int) -> int:
        return self._phases[0].problem.size(steps, chunks // self.shares)

    def check_size(self, steps: int, chunks: int) -> None:
        if (size := self.size(steps, chunks)) > MAX_MOVES:
            raise ValueError(
                f"exact synthesis chooses among up to {MAX_MOVES:,} moves (all chunks x pairs of "
                f"neighbours x steps), and this {self.collective.name} has {size:,}: "
                "use the fast search"
            )

    def least_rounds(self, steps: int, chunks: int) -> int:
        """Fewer are proved impossible."""
        return min(sum(a.least for a in self._known(way, chunks)) for way in self._splits(steps))

    def best(self, steps: int, chunks: int) -> Solution | None:
        ways = (self._known(way, chunks) for way in self._splits(steps))
        answers = min(ways, key=lambda answers: sum(answer.rounds for answer in answers))
        if (rounds := sum(answer.rounds for answer in answers)) == math.inf:
            return None
        moves: list[Move] = []
        for phase, answer in zip(self._phases, answers, strict=True):
            moves += backwards(answer.moves) if phase.problem.is_turned else answer.moves
        collective = type(self.collective)(self.collective.ranks, self.collective.root, chunks)
        return Solution(Point(steps, int(rounds), chunks), collective, moves)

    def attempt(self, point: Point, effort: float, deadline: float, minimises: bool) -> None:
        """Work on the schedules of at most `point.rounds` rounds."""
        steps, rounds, chunks = point
        for way in self._splits(steps):
            for at, phase in enumerate(self._phases):
                check_deadline(deadline)
                least = [answer.least for answer in self._known(way, chunks)]
                share = Point(way[at], rounds - sum(least) + least[at], chunks // self.shares)
                phase.improve(share, effort, minimises or len(way) > 1, deadline)
            if (found := sum(answer.rounds for answer in self._known(way, chunks))) <= rounds:
                if not minimises:
                    return
                rounds = int(found) - 1

    def _splits(self, steps: int) -> list[tuple[int, ...]]:
        """The ways to share steps among the phases. Even ones do best, so they come first."""
        if len(self._phases) == 1:
            return [(steps,)]
        first, second = (phase.distance.steps for phase in self._phases)
        return sorted(((some, steps - some) for some in range(first, steps - second + 1)), key=max)

    def _known(self, way: tuple[int, ...], chunks: int) -> list[Answer]:
        phases = zip(self._phases, way, strict=True)
        return [phase.known(steps, chunks // self.shares) for phase, steps in phases]


def efforts() -> Iterator[float]:
    """Ever longer tries, so that one hard question does not keep the easy ones waiting."""
    return (2.0 * 4**power for power in count())


def solve(
    kind: type[Collective],
    topology: Topology,
    point: Point,
    *,
    root: int = 0,
    deadline: float,
    progress: Callable[[str], None],
) -> Solution:
    """A schedule that fits `point`. Raises Infeasible, or OutOfTime at `deadline`.

    For an all-reduce the point counts both halves, and its chunks are a multiple of the ranks.
    """
    steps, rounds, chunks = point = Point(*map(operator.index, point))
    if min(steps, rounds) < 0 or chunks < 1:
        raise ValueError(
            f"steps and rounds cannot be negative, and chunks must be positive: {point}"
        )
    search = Search(kind, topology, root)
    if chunks % search.shares:
        raise ValueError(
            f"each rank sums an equal share of an all-reduce, so its chunks must be a multiple of "
            f"{search.shares}, not {chunks}"
        )
    request = f"{kind.name} on {topology} in {point}"
    verdict = f"{request} is proved impossible" + (f" for {FAMILY}" if kind is AllReduce else "")
    if steps < search.fewest_steps:
        raise Infeasible(
            f"{verdict}: it needs {search.fewest_steps} steps, as {search.steps_reason}"
        )
    if rounds < steps:
        raise Infeasible(f"{verdict}: every step takes at least one round")
    search.check_size(steps, chunks)
    if point.ratio < search.least_ratio:
        least = math.ceil(search.least_ratio * chunks)
        raise Infeasible(f"{verdict}: it needs {least} rounds, as {search.ratio_reason}")
    tries = enumerate(efforts(), 1)
    while not (found := search.best(steps, chunks)) or found.point.rounds > rounds:
        if search.least_rounds(steps, chunks) > rounds:
            raise Infeasible(f"{verdict}: the solver has ruled out every schedule")
        number, effort = next(tries)
        progress(f"solving for {point}" + (f" (try {number})" if number > 1 else ""))
        try:
            search.attempt(point, effort, deadline, minimises=False)
        except OutOfTime:
            raise OutOfTime(
                f"{request} is undecided at the time limit: allow more time, ask for more rounds "
                "or fewer chunks, or use the fast search"
            ) from None
    return found._replace(point=point)
