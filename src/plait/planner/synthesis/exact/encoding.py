"""The constraint model: one Boolean for each chunk, pair of neighbours and step."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from plait.planner.synthesis.exact.problem import Demand, Pair, Problem
from plait.planner.synthesis.exact.solver import check_deadline, run
from plait.planner.synthesis.moves import Move

if TYPE_CHECKING:
    from ortools.sat.python.cp_model import IntVar


class Answer(NamedTuple):
    least: int  # Fewer rounds are proved impossible.
    rounds: float = math.inf  # Those that `moves` fit into, if any were found.
    moves: tuple[Move, ...] = ()


class Encoding:
    """The schedules of a problem that take `least` to `most` rounds."""

    def __init__(
        self, problem: Problem, steps: int, chunks: int, least: int, most: int, deadline: float
    ) -> None:
        from ortools.sat.python.cp_model import CpModel

        self._problem, self._steps, self._deadline = problem, steps, deadline
        self._least, self._most = least, most
        self._model = CpModel()
        self._choices: list[tuple[int, Move, IntVar]] = []
        self._loads: dict[tuple[Pair, int], list[IntVar]] = defaultdict(list)
        self._lengths = [self._model.new_int_var(1, most - steps + 1, "") for _ in range(steps)]
        self._rounds = self._model.new_int_var(least, most, "")
        self._model.add(sum(self._lengths) == self._rounds)
        for demand in problem.demands:
            for part in range(chunks):
                check_deadline(deadline)
                self._spread(demand, demand.block * chunks + part)
        self._limit_links()

    def solve(self, effort: float, minimises: bool) -> Answer:
        from ortools.sat.python import cp_model

        if minimises:
            self._model.minimize(self._rounds)
        solver, status = run(self._model, effort, self._deadline)
        assert status != cp_model.MODEL_INVALID, self._model.validate()
        if status == cp_model.INFEASIBLE:
            return Answer(self._most + 1)
        if status == cp_model.UNKNOWN:
            return Answer(self._least)
        least = max(self._least, round(solver.best_objective_bound) if minimises else 0)
        made = sorted((step, move) for step, move, flag in self._choices if solver.value(flag))
        return Answer(least, solver.value(self._rounds), tuple(move for _, move in made))

    def _spread(self, demand: Demand, chunk: int) -> None:
        """No rank gets a chunk twice: a second copy never helps, and backwards it would add up."""
        model, hops = self._model, self._problem.hops
        _, origin, targets = demand
        to_go = [min(row[target] for target in targets) for row in hops]
        arrivals: dict[int, list[tuple[int, IntVar]]] = defaultdict(list)
        departures: dict[int, list[tuple[int, IntVar]]] = defaultdict(list)
        for step in range(self._steps):
            for sender, receiver in self._problem.pairs:
                is_useful = receiver != origin and targets != {sender}
                if is_useful and hops[origin][sender] <= step < self._steps - to_go[receiver]:
                    flag = model.new_bool_var("")
                    self._choices.append((step, Move(chunk, sender, receiver), flag))
                    self._loads[(sender, receiver), step].append(flag)
                    arrivals[receiver].append((step, flag))
                    departures[sender].append((step, flag))
        for rank in range(self._problem.ranks):
            if rank == origin:
                continue
            received = [flag for _, flag in arrivals[rank]]
            if rank in targets:
                model.add_exactly_one(received)
            elif received:  # Only chunks with one target have such ranks, so they follow a path.
                model.add_at_most_one(received)
                model.add(sum(received) == sum(flag for _, flag in departures[rank]))
            for step, flag in departures[rank]:
                model.add_bool_or([~flag, *(got for when, got in arrivals[rank] if when < step)])

    def _limit_links(self) -> None:
        for wire in self._problem.wires:
            check_deadline(self._deadline)
            chunks, rounds = wire.bandwidth.as_integer_ratio()
            for step, length in enumerate(self._lengths):
                load = [flag for pair in sorted(wire.pairs) for flag in self._loads[pair, step]]
                if len(load) > wire.bandwidth:
                    self._model.add(rounds * sum(load) <= chunks * length)
