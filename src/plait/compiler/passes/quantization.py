"""Low precision on the wire: choose the values to quantize, and rewrite the steps for them.

A value is quantized if it crosses a slow link, and either is finished or holds nothing that has
been quantized before. So no contribution is quantized more than twice, whatever the algorithm.
Every use of such a value then sees the quantized one, so ranks that had the same bits still do.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

from plait.compiler.passes.dependencies import find_dependencies
from plait.compiler.passes.lanes import assign_lanes
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.passes.recall import recall_loans
from plait.compiler.passes.timeline import Draft, Timeline
from plait.compiler.verifier import analyze
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.values import Trace, trace_values
from plait.errors import VerificationError
from plait.language import AllReduce
from plait.language.collectives import REDUCTIONS
from plait.language.composition import Composition, Conversions, Phase
from plait.language.places import SCRATCH, Place
from plait.language.schedule import Form, Schedule, scratch_chunks
from plait.language.symmetry import written_out
from plait.topology import Topology


def is_slow(topology: Topology, one: int, other: int) -> bool:
    """Only links between hosts are worth quantizing for, unless there are no others."""
    return len(topology.members) == 1 or not topology.shares_memory(one, other)


def quantize(schedule: Schedule, topology: Topology) -> Schedule:
    """Not yet verified. It has no loans, since nothing quantized lies in a caller's array."""
    flow = _Flow(recall_loans(schedule))
    crossing = flow.sent(lambda one, other: is_slow(topology, one, other))
    chosen: set[int] = set()
    lossy: set[int] = set()
    for number, value in enumerate(flow.trace.table):  # Operands come before their sums.
        if value.depth and not lossy.isdisjoint(value.operands):
            lossy.add(number)
        if number in crossing and (number not in lossy or flow.is_finished(number)):
            chosen.add(number)
            lossy.add(number)
    return flow.rewritten(chosen)


def choose_conversions(whole: Composition, topology: Topology) -> Conversions:
    """The same choice, made for whole stages, from the view of a rank that is in every level."""
    if not isinstance(whole.collective, REDUCTIONS):
        return Conversions(results=whole.collective.ranks > 1)
    crossing = [
        phase
        for phase in whole.phases
        if any(is_slow(topology, phase.group[0], other) for other in phase.group)
    ]
    return Conversions(
        results=any(_sends_results(p) for p in crossing if not whole.carries_inputs(p)),
        inputs=whole.addition is not None and whole.collective.ranks > 1,
        stage=min((phase.stage for phase in crossing if phase.reduces), default=None),
    )


def quantized_values(whole: Composition, phase: Phase) -> tuple[bool, bool]:
    """Whether the operands that a phase sends are quantized, and whether its results are."""
    results, inputs, stage, _ = whole.conversions
    if not phase.reduces:
        return False, inputs if whole.carries_inputs(phase) else results
    return phase.stage == stage, results and sum(phase.contributors) == whole.finished


def _sends_results(phase: Phase) -> bool:
    if phase.algorithm.collective is not AllReduce:
        return not phase.reduces
    flow = _flow_of(whole_phase(phase_schedule(phase.algorithm, len(phase.group), phase.root)))
    return any(map(flow.is_finished, flow.sent()))


whole_phase = lru_cache(maxsize=64)(written_out)  # Quantizing reads every rank's steps.


def phase_forms(schedule: Schedule, operands: bool, results: bool) -> dict[int, Form]:
    """By step of a phase's schedule, if the inputs that it sends are quantized, and its results."""
    flow = _flow_of(schedule)
    return flow.forms(flow.of_phase(operands, results))


@lru_cache(maxsize=256)
def quantize_phase(schedule: Schedule, operands: bool, results: bool) -> Schedule:
    """The phase with those forms, on its own: for its proof and its cost."""
    if not (operands or results):
        return schedule
    flow = _flow_of(whole_phase(schedule))
    return flow.rewritten(flow.of_phase(operands, results))


class _Flow:
    """The values that the steps of an exact schedule without loans read and make."""

    def __init__(self, schedule: Schedule) -> None:
        self._order = analyze(schedule).order
        self._graph = Graph(schedule)
        self.trace: Trace = trace_values(self._graph, self._order)

    def sent(self, counts: Callable[[int, int], bool] = lambda one, other: True) -> set[int]:
        return {
            self.trace.results[node]
            for (sender, receiver, _), nodes in self._graph.sends.items()
            if counts(sender, receiver)
            for node in nodes
        }

    def is_finished(self, number: int) -> bool:
        value = self.trace.table[number]
        contributors = self._graph.schedule.collective.contributors(value.piece.block)
        return value.ranks.bit_count() == len(contributors)

    def of_phase(self, operands: bool, results: bool) -> set[int]:
        table = self.trace.table
        chosen = {number for number in self.sent() if operands and not table[number].depth}
        return chosen | {n for n in range(len(table)) if results and self.is_finished(n)}

    def forms(self, chosen: set[int]) -> dict[int, Form]:
        return self.trace.forms(chosen.__contains__)

    def rewritten(self, chosen: set[int]) -> Schedule:
        graph, schedule, forms = self._graph, self._graph.schedule, self.forms(chosen)
        steps: dict[Draft, Form] = {}
        for node in filter(forms.__contains__, self._order):
            step = graph.steps[node]
            steps[Draft(graph.sites[node].rank, 0, [*step.sources], [*step.targets])] = forms[node]
        spare = [map(_scratch, count(scratch_chunks(own))) for own in schedule.lanes]
        drafts = [draft for draft, _, _ in rewrite(steps, dict(enumerate(spare)))]
        timeline = Timeline(schedule.name, schedule.collective, drafts)
        find_dependencies(timeline)
        return assign_lanes(timeline)


_flow_of = lru_cache(maxsize=64)(_Flow)


def _scratch(position: int) -> Place:
    return Place(SCRATCH, position)


@dataclass(eq=False)
class _Held:
    """What a place holds between two writes."""

    is_quantized: bool = False  # From the start, so that there is no exact version.
    readers: int = 0  # Of its quantized version.
    twin: Place | None = None  # Where that is.


def rewrite(
    steps: Mapping[Draft, Form], scratch: Mapping[int, Iterator[Place]]
) -> Iterator[tuple[Draft, Form, Draft]]:
    """The new steps in order, each with its form and the step that it comes from.

    The forms say which values should be quantized. Each of those gets a chunk of its rank's
    `scratch` if it must be kept, because an output has only the dequantized value, and quantizing
    that again would not give the same bits.
    """
    held: dict[tuple[int, object], _Held] = {}
    uses: list[tuple[list[_Held | None], _Held]] = []
    for draft, form in steps.items():
        reads: list[_Held | None] = []
        for source, is_quantized in zip(draft.sources, form.sources, strict=True):
            if not isinstance(source, Place):
                reads.append(None)
                continue
            value = held.setdefault((draft.rank, source), _Held())
            if value.is_quantized and not is_quantized:
                raise VerificationError(f"rank {draft.rank} takes a quantized {source} for exact")
            value.readers += is_quantized
            reads.append(value if is_quantized else None)
        uses.append((reads, made := _Held(form.result)))
        held.update(((draft.rank, place), made) for place in draft.writes())

    for (draft, form), (reads, made) in zip(steps.items(), uses, strict=True):
        rank, sources, targets = draft.rank, list(draft.sources), list(draft.targets)
        for position, read in enumerate(reads):
            if read is None:
                continue
            if read.twin is None:
                if read.readers == len(sources) == 1 and not draft.writes():
                    form = Form((False,), True)  # Its one send can quantize it on the way.
                    continue
                read.twin = next(scratch[rank])
                first = Draft(rank, 0, [sources[position]], [read.twin], quantizes=True)
                yield first, Form((False,), True), draft
            sources[position] = read.twin
        if form.result:
            targets = [t for t in targets if not isinstance(t, Place) or t.buffer is not SCRATCH]
            if made.readers or not targets:
                made.twin = next(scratch[rank])
                targets.append(made.twin)
        quantizes = form.result and form.sources != (True,)
        yield Draft(rank, 0, sources, targets, quantizes=quantizes), form, draft
