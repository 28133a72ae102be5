"""The verifier: it reads a finished schedule, and trusts none of the passes that made it.

The proof is for one slice of one call. It carries over to any number of either, because it also
shows that a run leaves every connection empty and every loan reclaimed, that scratch is written
before it is read, and that one lane owns each end of a connection: so a lane that runs ahead into
the next slice can only queue its messages behind those of this one.
"""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from plait._util.garbage import no_collection
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.compiler.verifier.races import Precedence, find_race
from plait.compiler.verifier.results import check_results
from plait.compiler.verifier.values import Values
from plait.errors import VerificationError
from plait.language.cells import Cells, cells_apart, cells_in_one_array, cells_overlaid
from plait.language.schedule import Schedule

__all__ = ["Analysis", "Verdict", "analyze", "verify"]


@dataclass(frozen=True)
class Verdict:
    """What holds of a right schedule beyond its being right.

    `same_bits`: ranks that end with the same chunk computed it in the same order.
    `rounds_once`: each result comes from a single reduction, with no partial sums.
    `in_place`: it is also right where the output overlays the input. If not, such a call first
    copies its input. For a schedule from MSCCL's formats, whether it is written to run in place.
    `in_rank_order`: each result is ((x0 + x1) + x2) + ..., which PLAIT_REPRODUCIBLE asks for.
    `quantisations`: the most that any value goes through. More than two is an error.
    """

    same_bits: bool
    rounds_once: bool
    in_place: bool
    in_rank_order: bool
    quantisations: int = 0
    _disagreement: str = field(default="", repr=False)
    _proved: str = field(default="right result, no race, no deadlock, inputs untouched", repr=False)

    def __str__(self) -> str:
        answers = {
            "same bits on every rank": self.same_bits,
            "rounds once": self.rounds_once,
            "adds in rank order": self.in_rank_order,
            "runs in place": self.in_place,
        }
        lines = [f"  {claim}: {'yes' if holds else 'no'}" for claim, holds in answers.items()]
        if self._disagreement:
            lines[0] += f" ({self._disagreement})"
        if self.quantisations:
            lines.append(
                f"  quantizes a value: at most {('once', 'twice')[self.quantisations - 1]}"
            )
        return "\n".join([self._proved, *lines])


class Analysis(NamedTuple):
    """A schedule's verdict, with what the proof found on its way and the passes build on."""

    verdict: Verdict
    order: list[int]  # In which the steps can run, by their places in `Schedule.steps`.
    values: Values
    is_ordered_locally: bool  # No step needs a message to order it after another of its rank.


_analyses: WeakKeyDictionary[Schedule, Analysis] = WeakKeyDictionary()


def verify(schedule: Schedule) -> Verdict:
    """Prove a schedule right, or raise a VerificationError that says where it is wrong."""
    return analyze(schedule).verdict


def analyze(schedule: Schedule) -> Analysis:
    """Verify a schedule, and return all that the proof found."""
    if not isinstance(schedule, Schedule):
        raise TypeError(f"expected a schedule, such as plait.compile returns, not {schedule!r}")
    if schedule not in _analyses:
        with no_collection():
            graph = Graph(schedule)
            _analyses[schedule] = _prove(graph, find_order(graph))
    return _analyses[schedule]


def _prove(graph: Graph, order: list[int]) -> Analysis:
    collective, attributes = graph.schedule.collective, graph.schedule.terms
    precedence = Precedence(graph, order)

    def run(cells: Cells) -> Values:
        if race := find_race(graph, order, precedence, cells, keeps_input=False):
            raise race
        return check_results(graph, order, cells)

    runs = []
    if not attributes or attributes.out_of_place:
        runs.append(run(apart := cells_apart(collective)))
    if not attributes:
        # Then every read of an input sees what it sees out of place, and so the values are those.
        cells = cells_overlaid(collective)
        in_place = cells == apart or not find_race(graph, order, precedence, cells, True)
    elif in_place := attributes.in_place:
        try:
            runs.append(run(cells_in_one_array(collective)))
        except VerificationError as error:
            error.args = (f"{error}\nThe call is in place, so input and output are one array.",)
            raise
    values = next((each for each in runs if each.disagreement), runs[0])
    proved = ["right result"] * values.is_checked + ["no race", "no deadlock"]
    verdict = Verdict(
        same_bits=not values.disagreement,
        rounds_once=all(each.rounds_once for each in runs),
        in_place=in_place,
        in_rank_order=all(each.in_rank_order for each in runs),
        quantisations=values.quantisations,
        _disagreement=values.disagreement,
        _proved=", ".join(
            proved + ["inputs untouched"] * (not attributes or attributes.out_of_place)
        ),
    )
    return Analysis(verdict, order, values, not precedence.used_messages)
