"""The constraint models: an exact one of chunks, and a relaxation that only counts them."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from plait.synthesis.exact.problem import Demand, Pair, Problem
from plait.synthesis.exact.solver import check_deadline, run
from plait.synthesis.moves import Move

if TYPE_CHECKING:
    from ortools.sat.python.cp_model import CpSolver, IntVar


class Answer(NamedTuple):
    least: int  # Fewer rounds are proved impossible.
    rounds: float = math.inf  # Those that `moves` fit into, if any were found.
    moves: tuple[Move, ...] = ()


class _Transfer(NamedTuple):
    step: int
    sender: int
    receiver: int
    amount: "IntVar"


_ByRank = dict[int, list[_Transfer]]


class _Model:
    """Transfers within the links' limits, in `least` to `most` rounds."""

    def __init__(
        self, problem: Problem, steps: int, least: int, most: int, deadline: float
    ) -> None:
        from ortools.sat.python.cp_model import CpModel

        self.problem, self.steps, self._deadline = problem, steps, deadline
        self._least, self._most = least, most
        self.rules = CpModel()
        self._loads: dict[tuple[Pair, int], list[IntVar]] = defaultdict(list)
        self._lengths = [self.rules.new_int_var(1, most - steps + 1, "") for _ in range(steps)]
        self.rounds = self.rules.new_int_var(least, most, "")
        self.rules.add(sum(self._lengths) == self.rounds)

    def spread(self, demand: Demand, chunks: int) -> tuple[_ByRank, _ByRank]:
        """The arrivals, and the departures that must wait for them, of so many chunks together.

        No rank gets a chunk twice: a second copy never helps, and backwards it would add up.
        """
        check_deadline(self._deadline)
        _, origin, targets = demand
        hops = self.problem.hops
        to_go = [min(row[target] for target in targets) for row in hops]
        arrivals: _ByRank = defaultdict(list)
        departures: _ByRank = defaultdict(list)
        for step in range(self.steps):
            for sender, receiver in self.problem.pairs:
                is_useful = receiver != origin and targets != {sender}
                if is_useful and hops[origin][sender] <= step < self.steps - to_go[receiver]:
                    amount = self.rules.new_int_var(0, chunks, "")
                    self._loads[(sender, receiver), step].append(amount)
                    arrivals[receiver].append(transfer := _Transfer(step, sender, receiver, amount))
                    departures[sender].append(transfer)
        departures.pop(origin, None)
        for rank in range(self.problem.ranks):
            received = sum(transfer.amount for transfer in arrivals[rank])
            if rank in targets:
                self.rules.add(received == chunks)
            elif arrivals[rank]:  # Only a chunk with one target has such ranks: it follows a path.
                self.rules.add(received <= chunks)
                self.rules.add(received == sum(transfer.amount for transfer in departures[rank]))
        return arrivals, departures

    def solve(self, effort: float, minimises: bool) -> "tuple[int, CpSolver | None]":
        """The least rounds not ruled out, and the solver if it holds a solution."""
        from ortools.sat.python import cp_model

        for link in self.problem.links:
            check_deadline(self._deadline)
            chunks, rounds = link.bandwidth.as_integer_ratio()
            for step, length in enumerate(self._lengths):
                load = sum(sent for pair in sorted(link.pairs) for sent in self._loads[pair, step])
                self.rules.add(rounds * load <= chunks * length)
        if minimises:
            self.rules.minimize(self.rounds)
        solver, status = run(self.rules, effort, self._deadline)
        assert status != cp_model.MODEL_INVALID, self.rules.validate()
        if status == cp_model.INFEASIBLE:
            return self._most + 1, None
        if status == cp_model.UNKNOWN:
            return self._least, None
        return max(self._least, round(solver.best_objective_bound) if minimises else 0), solver


def ask(
    problem: Problem,
    steps: int,
    chunks: int,
    rounds: range,
    effort: float,
    minimises: bool,
    deadline: float,
) -> Answer:
    """Look for a schedule whose rounds are in the range, below which there must be none."""
    least, most = rounds[0], rounds[-1]
    if chunks > 1:
        counts = _Model(problem, steps, least, most, deadline)
        for demand in problem.demands:
            _count(counts, demand, chunks)
        least, _ = counts.solve(effort / 2, minimises)
        if least > most:
            return Answer(least)
    model = _Model(problem, steps, least, most, deadline)
    choices = [
        (chunk, transfer)
        for demand in problem.demands
        for chunk in range(demand.block * chunks, (demand.block + 1) * chunks)
        for transfer in _follow(model, demand)
    ]
    least, solver = model.solve(effort, minimises)
    if not solver:
        return Answer(least)
    made = sorted(
        (step, Move(chunk, sender, receiver))
        for chunk, (step, sender, receiver, amount) in choices
        if solver.value(amount)
    )
    return Answer(least, solver.value(model.rounds), tuple(move for _, move in made))


def _follow(model: _Model, demand: Demand) -> list[_Transfer]:
    """One chunk, which a rank sends only after it has come."""
    arrivals, departures = model.spread(demand, 1)
    for rank, leaving in departures.items():
        for step, _, _, is_sent in leaving:
            earlier = (came.amount for came in arrivals[rank] if came.step < step)
            model.rules.add_bool_or([~is_sent, *earlier])
    return [transfer for coming in arrivals.values() for transfer in coming]


def _count(model: _Model, demand: Demand, chunks: int) -> None:
    """A whole block, of which a rank sends a peer no more than has come from others.

    Every schedule obeys this. It refutes much sooner, as it has no like chunks to permute.
    """
    arrivals, departures = model.spread(demand, chunks)
    for rank, leaving in departures.items():
        for step, _, peer, _ in leaving:
            sent = sum(t.amount for t in leaving if t.step <= step and t.receiver == peer)
            held = sum(t.amount for t in arrivals[rank] if t.step < step and t.sender != peer)
            model.rules.add(sent <= held)
