"""What a rank must do in a phase: its steps of the phase's schedule, in the terms of the job.

The steps are in the order that the phase's proof found. Run in that order, phase after phase, the
steps of all ranks never overfill a connection.
"""

from functools import cache, lru_cache
from typing import NamedTuple

from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.passes.quantization import phase_forms, quantized_values, whole_phase
from plait.compiler.verifier import analyze
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.symmetry import run_of
from plait.compiler.verifier.values import Trace, trace_values
from plait.errors import VerificationError
from plait.language.bundles import Bundle, bits
from plait.language.composition import Composition, Phase
from plait.language.places import INPUT, Place
from plait.language.schedule import Form, Schedule, Source, Target, Wire
from plait.language.sweeps import Duty
from plait.language.symmetry import Symmetric


class _Role(NamedTuple):
    """A member's step, whose values are masks of members."""

    block: int
    part: int
    sources: tuple[Source, ...]
    targets: tuple[Target, ...]
    values: tuple[int, ...]
    form: Form


@lru_cache(maxsize=64)
def duties_of(whole: Composition, phase: Phase) -> list[Duty]:
    group, quantized = phase.group, quantized_values(whole, phase)
    schedule = phase_schedule(phase.algorithm, len(group), phase.root)
    parts, has_rows = schedule.collective.parts, whole.has_rows(phase)
    moved = 0 if whole.carries_inputs(phase) else whole.finished

    def value(members: int) -> int:
        return sum([phase.contributors[each] for each in bits(members)]) if phase.reduces else moved

    @cache
    def bundle_of(block: int, part: int) -> Bundle:
        rows, columns = phase.bundles[block]
        if parts > 1:  # The phase runs once, with a column for each part.
            columns = sum(1 << column for column in list(bits(columns))[part : part + 1])
        return Bundle(rows if has_rows or not rows else 1 << whole.rank, columns)

    def wire(each: Wire) -> Wire:
        return Wire(group[each.peer], each.channel + phase.channel)

    def is_partial(value: int) -> bool:
        return value != whole.finished and value.bit_count() > 1

    duties = []
    for role in _roles(schedule, group.index(whole.rank), phase.reduces, quantized):
        if not all(bundle := bundle_of(role.block, role.part)):
            continue
        values, form = tuple(map(value, role.values)), role.form
        result = sum(values)
        if whole.conversions.widens:
            form = Form(tuple(map(is_partial, values)), is_partial(result))
        sources = tuple([wire(s) if isinstance(s, Wire) else s for s in role.sources])
        targets = tuple([wire(t) if isinstance(t, Wire) else t for t in role.targets])
        duties.append(Duty(bundle, sources, targets, values, result, form))
    return duties


@lru_cache(maxsize=256)
def _roles(
    schedule: Schedule, member: int, reduces: bool, quantized: tuple[bool, bool]
) -> list[_Role]:
    if any(quantized):
        schedule = whole_phase(schedule)
    analysis, steps = analyze(schedule), list(schedule.steps())
    forms = phase_forms(schedule, *quantized) if any(quantized) else {}
    rotation = schedule.rotation if isinstance(schedule, Symmetric) else None
    shift = member if rotation else 0
    stays = () if reduces else schedule.collective.input_blocks(member)
    roles = []
    for node in analysis.order:
        (site, step), piece = steps[node], analysis.values.pieces[node]
        if site.rank != member - shift or piece is None:
            continue
        values: tuple[int, ...] = (0,)
        if reduces:
            trace = _trace(schedule)
            values = tuple([trace.table[number].ranks for number in trace.operands[node]])
        block, part = piece
        if rotation and shift:
            moved = (rotation.operand(source, shift) for source in step.sources)
            by_source = dict(zip(moved, values, strict=True))
            step, (block, part) = rotation.step(step, shift), rotation.piece(block, part, shift)
            values = tuple([rotation.mask(by_source[source], shift) for source in step.sources])
        sources, targets = step.sources, step.targets
        if block in stays:  # A chunk that the member has and only passes on stays where it is.
            if isinstance(sources[0], Wire):
                raise VerificationError(f"{schedule.name} sends a rank its own chunk")
            sources = (Place(INPUT, 0),)
            targets = tuple([each for each in targets if not isinstance(each, Place)])
        if targets:
            form = forms.get(node) or Form((False,) * len(sources), False)
            roles.append(_Role(block, part, sources, targets, values, form))
    return roles


@lru_cache(maxsize=64)
def _trace(schedule: Schedule) -> Trace:
    graph = Graph(schedule)
    return trace_values(graph, analyze(schedule).order, run_of(graph))
