"""The verifier: it reads a finished schedule, and trusts none of the passes that made it.

The proof is for one slice of one call. It carries over to any number of either, because it also
shows that a run leaves every connection empty and every loan reclaimed, that scratch is written
before it is read, and that one lane owns each end of a connection: so a lane that runs ahead into
the next slice can only queue its messages behind those of this one.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.compiler.verifier.races import check_races
from plait.compiler.verifier.values import Values, check_values
from plait.language.schedule import Schedule

__all__ = ["Verdict", "verify"]


@dataclass(frozen=True)
class Verdict:
    """What holds of a right schedule beyond its being right.

    `same_bits`: ranks that end with the same chunk computed it in the same order.
    `rounds_once`: each result comes from a single reduction, with no partial sums.
    `in_place`: it is also right where the output overlays the input. If not, such a call first
    copies its input.
    `in_rank_order`: each result is ((x0 + x1) + x2) + ..., which PLAIT_REPRODUCIBLE asks for.
    """

    same_bits: bool
    rounds_once: bool
    in_place: bool
    in_rank_order: bool
    _ordered_locally: bool = field(default=False, repr=False)
    _values: Values = field(default_factory=lambda: Values([], set()), repr=False)
    _order: list[int] = field(default_factory=list, repr=False)  # In which the steps can run.

    def __str__(self) -> str:
        answers = {
            "same bits on every rank": self.same_bits,
            "rounds once": self.rounds_once,
            "adds in rank order": self.in_rank_order,
            "runs in place": self.in_place,
        }
        lines = [f"  {claim}: {'yes' if holds else 'no'}" for claim, holds in answers.items()]
        if self._values.disagreement:
            lines[0] += f" ({self._values.disagreement})"
        return "\n".join(["right result, no race, no deadlock, inputs untouched", *lines])


_verdicts: WeakKeyDictionary[Schedule, Verdict] = WeakKeyDictionary()


def verify(schedule: Schedule) -> Verdict:
    """Prove a schedule right, or raise a VerificationError that says where it is wrong."""
    if not isinstance(schedule, Schedule):
        raise TypeError(f"expected a schedule, such as plait.compile returns, not {schedule!r}")
    if schedule not in _verdicts:
        graph = Graph(schedule)
        order = find_order(graph)
        races = check_races(graph, order)
        values = check_values(graph, order)
        _verdicts[schedule] = Verdict(
            same_bits=not values.disagreement,
            rounds_once=values.rounds_once,
            in_place=races.in_place,
            in_rank_order=values.in_rank_order,
            _ordered_locally=races.ordered_locally,
            _values=values,
            _order=order,
        )
    return _verdicts[schedule]
