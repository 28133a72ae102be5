"""Which algorithms may run a call: those that apply or are forced, if their sums are allowed."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial

from plait import algorithms
from plait._util.text import counted, is_schedule_path
from plait.algorithms.applicability import MAX_DIRECT, Situation
from plait.compiler import verify
from plait.compiler.passes.neighbours import has_ranges, join_neighbours
from plait.compiler.passes.pipeline import lower, lower_compactly
from plait.compiler.passes.quantization import choose_conversions, quantize
from plait.compiler.plan import CHANNEL_LIMIT, Protocol
from plait.language import Algorithm, Program, Schedule
from plait.language.collectives import COLLECTIVES
from plait.language.composition import Composer, Conversions, View
from plait.planner.buffers import buffer_bytes
from plait.planner.candidates import SLICE_MULTIPLE
from plait.planner.quantization import REDUCING
from plait.planner.sources import ComposedSource, FlatSource, Source
from plait.planner.spec import Constraints, Rounding
from plait.topology import Topology


def find_sources(
    collective: str, topology: Topology, root: int, constraints: Constraints
) -> list[Source]:
    """`collective` is a built-in one's name, or "custom" for that of a given schedule."""
    quantization = constraints.quantization
    if quantization and constraints.in_rank_order:
        raise ValueError(
            f"PLAIT_REPRODUCIBLE is set, but in {quantization.precision.name} a sum's bits "
            "depend on its place in the array. Leave out precision="
        )

    by_symmetry = Situation(topology).is_planned_by_symmetry and not quantization

    def source_of(algorithm: Algorithm | Composer | Schedule, is_tuned: bool = True) -> Source:
        if isinstance(algorithm, Composer):
            view = View(algorithm, topology, root)
            if quantization:
                view = replace(view, conversions=choose_conversions(view(root), topology))
            return ComposedSource(view, is_tuned)
        if isinstance(algorithm, Algorithm) and by_symmetry and is_built_in:
            return FlatSource(lower_compactly(algorithm, topology.ranks, root), is_tuned)
        # A built-in algorithm joins its own chunks where that pays, and needs no search.
        ranks = topology.ranks if is_built_in else topology
        written = _traced(algorithm, ranks, root) if isinstance(algorithm, Algorithm) else algorithm
        single = _single(written)
        if quantization:
            return FlatSource(_quantized(single, topology), is_tuned)
        return FlatSource(single, is_tuned, partial(_joined, written, searches=not is_built_in))

    is_built_in = constraints.algorithm is None
    if not is_built_in:
        chosen = _forced(constraints.algorithm, collective, topology, root)
        forced = source_of(chosen)
        if constraints.in_rank_order and (reason := _why_unordered(forced, constraints)):
            raise _unordered(forced.name, reason, collective, topology.ranks)
        return _widened([chosen], topology, root, constraints) or [forced]
    usual = algorithms.applicable(collective, Situation(topology))
    applicable = algorithms.applicable(collective, _situation(collective, topology, constraints))
    sources = (source_of(each, is_tuned=each in usual) for each in applicable)
    found = [source for source in sources if _adds_as_asked(source, constraints)]
    # Widening saves bytes where a host can add first, and serves a job too large for direct access.
    if topology.most_per_host > 1 or topology.ranks > MAX_DIRECT:
        offered = algorithms.applicable(collective, Situation(topology, avoids_partial_sums=True))
        widened = _widened(offered, topology, root, constraints)
        found += [source for source in widened if source.roundings is not None]
    return found


def barrier_sources(topology: Topology) -> list[Source]:
    """The all-reduces that do not cut the array up. With no data, the others only send more."""
    found: list[Source] = []
    for each in algorithms.applicable("all_reduce", Situation(topology)):
        if isinstance(each, Composer):
            if (view := View(each, topology))(0).collective.parts == 1:
                found.append(ComposedSource(view, is_tuned=True))
        elif each.parts(topology.ranks) == 1:
            found.append(FlatSource(_single(_traced(each, topology.ranks, 0)), is_tuned=True))
    return found


def _may_widen(topology: Topology, constraints: Constraints) -> bool:
    if constraints.rounding != Rounding.WIDE or constraints.in_rank_order:
        return False
    if constraints.quantization or constraints.protocol not in (None, Protocol.simple):
        return False
    if buffer_bytes(topology) < 2 * SLICE_MULTIPLE:  # The shortest slice must fit when widened.
        return False
    return len(topology.members) > 1 or topology.ranks > MAX_DIRECT


def _widened(
    offered: Iterable[object], topology: Topology, root: int, constraints: Constraints
) -> list[Source]:
    """The compositions that have partial sums, with those sums in a wider type."""
    if not _may_widen(topology, constraints):
        return []
    sources = (
        ComposedSource(View(each, topology, root, Conversions(widens=True)), is_tuned=False)
        for each in offered
        if isinstance(each, Composer)
    )
    return [source for source in sources if source.roundings != 1]


def _situation(collective: str, topology: Topology, constraints: Constraints) -> Situation:
    return Situation(
        topology,
        in_rank_order=constraints.in_rank_order,
        avoids_partial_sums=constraints.rounding != Rounding.ANY,
        forbids_partial_sums=constraints.rounding >= Rounding.ONCE,
        quantizes_sums=bool(constraints.quantization) and collective in REDUCING,
        is_alltoallv=constraints.is_alltoallv,
    )


def _adds_as_asked(source: Source, constraints: Constraints) -> bool:
    if constraints.in_rank_order:
        return not _why_unordered(source, constraints)
    if constraints.rounding >= Rounding.ONCE:
        return source.roundings == 1
    # With a precision, a phase's partial sums would have to travel exact.
    if constraints.rounding == Rounding.SELDOM or constraints.quantization:
        return source.roundings is not None
    return True


def _why_unordered(source: Source, constraints: Constraints) -> str | None:
    """What keeps its results from having the bits that PLAIT_REPRODUCIBLE promises."""
    if not source.in_rank_order:
        return "does not add in the order of ranks"
    if constraints.rounding != Rounding.ANY and source.roundings != 1:
        return "would round the partial sums of this narrow type"
    return None


def _unordered(name: str, reason: str, collective: str, ranks: int) -> ValueError:
    remedy = "Reduce each chunk in one step, with the inputs in the order of ranks"
    if collective != "custom":
        remedy = "Leave the choice to the planner, by giving neither algorithm= nor PLAIT_ALGORITHM"
    return ValueError(
        f"PLAIT_REPRODUCIBLE is set, but {name} {reason} "
        f"in this {collective} on {ranks} ranks. {remedy}"
    )


def _forced(
    chosen: object, collective: str, topology: Topology, root: int
) -> Algorithm | Schedule | Composer:
    if isinstance(chosen, str) and is_schedule_path(chosen):
        raise ValueError(f"algorithm= takes a name or a schedule: pass plait.load({chosen!r})")
    if isinstance(chosen, str):
        chosen = algorithms.get(collective, chosen)
    if isinstance(chosen, Composer):
        if chosen.collective.name != collective:
            raise ValueError(f"{chosen!r} cannot run {collective}")
        return chosen
    assert isinstance(chosen, Algorithm | Schedule)
    schedule = _single(_traced(chosen, topology, root)) if isinstance(chosen, Algorithm) else chosen
    check_fit(schedule, collective, topology.ranks, root)
    if verify(schedule).quantisations:
        raise ValueError(f"{chosen.name} is already quantized. Give the exact one, and precision=")
    return chosen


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


@lru_cache(maxsize=256)
def _traced(algorithm: Algorithm, ranks: int | Topology, root: int) -> Program:
    return algorithm.trace(ranks, root=root)


@lru_cache(maxsize=256)
def _single(written: Program | Schedule) -> Schedule:
    """With one chunk in each step."""
    if isinstance(written, Program):
        return lower(written)
    return _for_engine(written, False) if written.terms or written.most_chunks > 1 else written


@lru_cache(maxsize=256)
def _joined(written: Program | Schedule, searches: bool) -> Schedule | None:
    """With several chunks in some steps, if it has such a form."""
    if isinstance(written, Program):
        program = join_neighbours(written) if searches else written
        return lower(program, keeps_ranges=True) if has_ranges(program) else None
    if written.most_chunks == 1:
        return None
    return _for_engine(written, True) if written.terms else written


_quantized = lru_cache(maxsize=64)(quantize)


def _for_engine(schedule: Schedule, joins: bool) -> Schedule:
    from plait.compiler.dataflow import program_of

    program = program_of(schedule, CHANNEL_LIMIT // 2, joins)  # Each may need another for replies.
    return lower(program, keeps_ranges=True)
