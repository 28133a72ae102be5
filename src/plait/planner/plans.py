"""One rank's plans for a kind of call. All communicators of one shape share them."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from plait._util.garbage import no_collection
from plait.compiler.plan import Plan
from plait.compiler.verifier import analyze
from plait.planner.candidates import Choice, Flat, Joined
from plait.planner.choice import table
from plait.planner.spec import Constraints
from plait.planner.targets.cpu import Cpu
from plait.planner.tuning import Timings
from plait.topology import Topology

# Kinds of call, in all shapes together. A communicator keeps what it uses, whatever is dropped.
MAX_SHARED = 256

_ELEMENTWISE = ("all_reduce", "reduce", "broadcast")


class Row(NamedTuple):
    length: int  # Of the longest block that the plan is for. The last is for all longer ones too.
    choice: Choice
    plan: Plan


class Plans(NamedTuple):
    rows: tuple[Row, ...]
    warning: str | None


@dataclass(frozen=True)
class _Measured:
    """Timings that compare by value, since each communicator has a copy of its own."""

    timings: Timings = field(compare=False)
    lengths: tuple[int, ...]
    times: frozenset[tuple[str, tuple[float | None, ...]]]


def plans_for(
    collective: str,
    topology: Topology,
    root: int,
    rank: int,
    constraints: Constraints,
    timings: Timings | None = None,
) -> Plans:
    measured = None
    if timings:
        times = frozenset((choice, tuple(each)) for choice, each in timings.times.items())
        measured = _Measured(timings, tuple(timings.lengths), times)
    return _shared(collective, topology, root, rank, constraints, measured)


@lru_cache(maxsize=MAX_SHARED)
def _shared(
    collective: str,
    topology: Topology,
    root: int,
    rank: int,
    constraints: Constraints,
    measured: _Measured | None,
) -> Plans:
    target = Cpu(measured.timings if measured else None)
    with no_collection():
        chosen = table(collective, topology, root, constraints, target)
        candidates = dict.fromkeys(best for _, best in chosen)
        plans = {each: each.plan(rank, constraints.is_alltoallv) for each in candidates}
    for each, plan in plans.items():
        # With a precision, neighbouring elements share a scale.
        plans[each] = plan._replace(
            is_elementwise=collective in _ELEMENTWISE and not plan.precision
        )
    rows = tuple(Row(length, best.choice, plans[best]) for length, best in chosen)
    if isinstance(first := chosen[0][1], Flat | Joined) and not first.verdict().same_bits:
        reason = analyze(first.schedule).values.disagreement
        return Plans(rows, f"{first.source.name} may give ranks different bits: {reason}")
    return Plans(rows, None)
