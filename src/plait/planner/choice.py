"""The ways to run a collective, and the best of them for each length."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

from plait import algorithms
from plait._util.text import counted, is_schedule_path
from plait.algorithms.applicability import MAX_FLAT, Situation, is_applicable
from plait.compiler import verify
from plait.compiler.passes.pipeline import lower
from plait.compiler.passes.quantization import quantize
from plait.compiler.plan import CHANNEL_LIMIT, Protocol
from plait.language import Algorithm, Schedule
from plait.language.collectives import COLLECTIVES
from plait.language.composition import Composer
from plait.planner.candidates import Candidate, Choice, Composed, Flat
from plait.planner.quantization import ALWAYS_EXACT_BYTES, REDUCING
from plait.planner.spec import Constraints, Rounding
from plait.planner.tuning import Timings
from plait.topology import Topology

# A length is planned as the next of these, so that few plans serve all lengths.
LENGTHS = (0, *(step << power for power in range(3, 30) for step in (2, 3)))

# bfloat16 is rounded at each level of a hierarchy only where that is this much faster.
_WORTH_ROUNDING = 2.5

# Exactness is given up unasked only for this gain, which is more than the model's usual error.
WORTH_QUANTIZING = 1.3


def length_for(constraints: Constraints, block_bytes: int) -> int:
    """In an alltoallv, no rank knows what the others would choose, so length cannot count."""
    return LENGTHS[-1] if constraints.is_alltoallv else planned_length(block_bytes)


def planned_length(block_bytes: int) -> int:
    return LENGTHS[min(bisect_left(LENGTHS, block_bytes), len(LENGTHS) - 1)]


def find_candidates(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    allows_zero_copy: bool = True,
) -> list[Candidate]:
    """`collective` is a built-in one's name, or "custom" for that of a given schedule."""
    protocols = list(Protocol) if constraints.protocol is None else [constraints.protocol]
    if topology.most_per_host == 1:  # A protocol says how shared memory is used.
        protocols = [Protocol.simple]
    counts = sorted({1, 2, min(topology.network.interfaces, 16)})
    if constraints.channels is not None:
        counts = [constraints.channels]
    if isinstance(constraints.algorithm, Schedule):  # Its channels are part of it.
        counts = [1]
    most = {Rounding.SELDOM: math.inf, Rounding.ONCE: 1}.get(Rounding(constraints.rounding))
    if quantization := constraints.quantization:
        if constraints.in_rank_order:
            raise ValueError(
                f"PLAIT_REPRODUCIBLE is set, but in {quantization.precision.name} a sum's bits "
                "depend on its place in the array. Leave out precision="
            )
        most, allows_zero_copy = most or math.inf, False  # Partial sums would have to travel exact.
    candidates: list[Candidate] = []
    closing_barrier = (
        _closing_barrier(topology) if allows_zero_copy and not constraints.is_alltoallv else None
    )
    for source in _sources(collective, topology, root, constraints):
        if quantization and isinstance(source, Schedule):
            source = _quantized(source, topology)
        choices = (
            Choice(source.name, protocol, count) for protocol in protocols for count in counts
        )
        forms = [
            Flat(choice, topology, root, source, quantization=quantization)
            if isinstance(source, Schedule)
            else Composed(choice, topology, root, source, quantization=quantization)
            for choice in choices
        ]
        if closing_barrier and isinstance(source, Schedule):
            simple = [each.choice for each in forms if each.choice.protocol is Protocol.simple]
            forms += [Flat(choice, topology, root, source, closing_barrier) for choice in simple]
        if constraints.in_rank_order:
            if not (reason := _why_unordered(forms[0], constraints)):
                candidates += forms
            elif constraints.algorithm is not None:
                raise _unordered(collective, forms[0], reason)
        elif (
            most is None
            or constraints.algorithm is not None
            or ((roundings := forms[0].roundings()) and roundings <= most)
        ):
            candidates += forms
    # If none is within the engine's limit, binding will say so.
    return [candidate for candidate in candidates if candidate.within_limit()] or candidates


def _why_unordered(candidate: Candidate, constraints: Constraints) -> str | None:
    """What keeps its results from having the bits that PLAIT_REPRODUCIBLE promises."""
    if not candidate.in_rank_order():
        return "does not add in the order of ranks"
    if constraints.rounding != Rounding.ANY and candidate.roundings() != 1:
        return "would round the partial sums of this narrow type"
    return None


def _unordered(collective: str, candidate: Candidate, reason: str) -> ValueError:
    remedy = "Reduce each chunk in one step, with the inputs in the order of ranks"
    if collective != "custom":
        remedy = "Leave the choice to the planner, by giving neither algorithm= nor PLAIT_ALGORITHM"
    return ValueError(
        f"PLAIT_REPRODUCIBLE is set, but {candidate.choice.algorithm} {reason} "
        f"in this {collective} on {candidate.topology.ranks} ranks. {remedy}"
    )


class Ranking:
    """Orders candidates by their measured times where there are any, and else by the model's."""

    def __init__(
        self, candidates: list[Candidate], constraints: Constraints, timings: Timings | None = None
    ) -> None:
        self._candidates = candidates
        # A name in a table is a built-in algorithm's, which a user's may share.
        self._timings = timings if isinstance(constraints.algorithm, str | None) else None
        # A table made without PLAIT_REPRODUCIBLE lacks folds and relays, which would always lose.
        needed = {
            str(each.choice)
            for each in candidates
            if constraints.in_rank_order
            or (
                isinstance(each, Composed)
                and not is_applicable(each.composer, Situation(each.topology))
            )
        }
        if timings and not needed <= timings.times.keys():
            self._timings = None
        careful = constraints.rounding == Rounding.SELDOM
        self._handicaps = [
            _WORTH_ROUNDING if careful and each.roundings() != 1 else 1.0 for each in candidates
        ]

    def at(self, block_bytes: int) -> list[tuple[Candidate, float | None]]:
        """One for each choice, with its measured nanoseconds at the planned length."""
        length = planned_length(block_bytes)
        scored = []
        for each, handicap in zip(self._candidates, self._handicaps, strict=True):
            measured = self._timings.time(str(each.choice), length) if self._timings else None
            predicted = each.time(
                length
            )  # It still decides on zero-copy sends for a measured choice.
            time = measured or predicted
            # A link is often slower than its interface says, and whoever gives up bits is likely
            # to have such a one. So the wire counts twice.
            time += each.wire_time(length) if each.quantization else 0
            score = measured is None, handicap * time, predicted
            scored.append((score, each, measured))
        best_of: dict[Choice, tuple[Candidate, float | None]] = {}
        for _, each, measured in sorted(scored, key=lambda row: row[0]):
            best_of.setdefault(each.choice, (each, measured))
        return list(best_of.values())


def ranker(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    timings: Timings | None = None,
) -> Callable[[int], list[tuple[Candidate, float | None]]]:
    """As `Ranking.at`. Where precision is open, the best of the other kind comes second."""

    def ranking(wanted: Constraints) -> Ranking:
        candidates = find_candidates(collective, topology, root, wanted)
        return Ranking(candidates, wanted, None if wanted.quantization else timings)

    quantization = constraints.quantization
    if not (quantization and constraints.may_be_exact):
        return ranking(constraints).at
    exact = ranking(replace(constraints, quantization=None))
    if constraints.in_rank_order or quantization.wire >= 1 or topology.ranks == 1:
        return exact.at
    lossy, blocks = ranking(constraints), 1 if collective == "all_reduce" else topology.ranks
    shortest = planned_length(ALWAYS_EXACT_BYTES // blocks)

    def at(block_bytes: int) -> list[tuple[Candidate, float | None]]:
        if block_bytes <= shortest:
            return exact.at(block_bytes)
        first, second = exact.at(block_bytes), lossy.at(block_bytes)
        length = planned_length(block_bytes)  # Both by the model, since a table has one only.
        if min(each.time(length) for each, _ in first) > WORTH_QUANTIZING * second[0][0].time(
            length
        ):
            first, second = second, first
        return [first[0], second[0], *first[1:]]

    return at


@lru_cache(maxsize=256)
def table(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    timings: Timings | None = None,
) -> list[tuple[int, Candidate]]:
    """The best candidate for blocks up to each length. The last is for all longer ones too."""
    ranked = ranker(collective, topology, root, constraints, timings)
    rows: list[tuple[int, Candidate]] = []
    for length in dict.fromkeys(length_for(constraints, each) for each in LENGTHS):
        best, _ = ranked(length)[0]
        if rows and rows[-1][1] is best:
            rows.pop()
        rows.append((length, best))
    return rows


@lru_cache(maxsize=16)
def _closing_barrier(topology: Topology) -> Candidate | None:
    if len(topology.members) == 1 or topology.network.kind != "tcp" or topology.ranks > MAX_FLAT:
        return None
    barriers = find_candidates(
        "all_reduce", topology, 0, Constraints(channels=1), allows_zero_copy=False
    )
    return min(barriers, key=lambda barrier: barrier.time(0))


@lru_cache(maxsize=256)
def _lowered(algorithm: Algorithm, ranks: int | Topology, root: int) -> Schedule:
    return lower(algorithm.trace(ranks, root=root))


_quantized = lru_cache(maxsize=64)(quantize)


@lru_cache(maxsize=16)
def _for_engine(schedule: Schedule) -> Schedule:
    from plait.compiler.dataflow import program_of

    return lower(program_of(schedule, CHANNEL_LIMIT // 2))  # Each may need another for replies.


def _sources(
    collective: str, topology: Topology, root: int, wanted: Constraints
) -> Iterator[Schedule | Composer]:
    chosen, ranks = wanted.algorithm, topology.ranks
    if chosen is None:
        for each in algorithms.applicable(collective, _situation(collective, topology, wanted)):
            yield _lowered(each, ranks, root) if isinstance(each, Algorithm) else each
        return
    if isinstance(chosen, str) and is_schedule_path(chosen):
        raise ValueError(f"algorithm= takes a name or a schedule: pass plait.load({chosen!r})")
    if isinstance(chosen, str):
        chosen = algorithms.get(collective, chosen)
    if isinstance(chosen, Composer):
        if chosen.collective.name != collective:
            raise ValueError(f"{chosen!r} cannot run {collective}")
        yield chosen
        return
    if isinstance(chosen, Algorithm):
        chosen = _lowered(chosen, topology, root)
    assert isinstance(chosen, Schedule)
    check_fit(chosen, collective, ranks, root)
    if verify(chosen).quantisations:
        raise ValueError(f"{chosen.name} is already quantized. Give the exact one, and precision=")
    yield _for_engine(chosen) if chosen.terms else chosen


def _situation(collective: str, topology: Topology, constraints: Constraints) -> Situation:
    return Situation(
        topology,
        in_rank_order=constraints.in_rank_order,
        avoids_partial_sums=constraints.rounding != Rounding.ANY,
        forbids_partial_sums=constraints.rounding == Rounding.ONCE,
        quantizes_sums=bool(constraints.quantization) and collective in REDUCING,
        is_alltoallv=constraints.is_alltoallv,
    )


def check_fit(schedule: Schedule, collective: str, ranks: int, root: int) -> None:
    actual = schedule.collective
    call = f"on {counted(ranks, 'rank')}"
    fits = actual.ranks == ranks
    if collective != "custom":
        kind = COLLECTIVES[collective]
        call = str(kind(ranks, root))
        fits = fits and type(actual) is kind and (actual.root == root or not kind.has_root)
    if not fits:
        raise ValueError(f"{schedule.name} is a schedule of {actual}, but the call is {call}")
