"""Write out one rank's steps of a composition, from the proved schedules of its phases.

Run one after another, phase by phase and each in the order that its proof found, the steps of all
ranks compute the composition and never overfill a connection. That is what a timeline promises, so
the usual passes find the dependencies and lanes. No step is reordered or fused.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from plait.compiler.passes.dependencies import find_dependencies
from plait.compiler.passes.lanes import deal, freeze
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.passes.quantization import (
    phase_forms,
    quantize_composition,
    quantize_phase,
    rewrite,
)
from plait.compiler.passes.timeline import Draft, Timeline
from plait.compiler.verifier import analyze, verify
from plait.compiler.verifier.phases import Proof, check_phases
from plait.errors import VerificationError
from plait.language.collectives import REDUCTIONS, AllToAll, Collective
from plait.language.composition import Addition, Bundle, Composer, Composition, Phase, Piece
from plait.language.places import INPUT, OUTPUT, SCRATCH, Buffer, Place
from plait.language.schedule import Form, Lane, Schedule, Source, Step, Wire
from plait.topology import Topology


class Task(NamedTuple):
    """What a step moves, and whether it adds the last contribution."""

    block: int
    part: int
    completes: bool
    form: Form | None = None  # None where nothing is quantized.


class Expansion(NamedTuple):
    lanes: tuple[Lane, ...]
    tasks: list[list[Task]]  # For each step of each lane.
    rounds_once: bool
    quantizes: bool  # On some rank.


def whole_schedule(
    composer: Composer, topology: Topology, root: int, quantizes: bool = False
) -> Schedule:
    """Every rank's expansion, which no rank needs in order to run its own."""
    parts = [composer.compose(topology, root, rank) for rank in range(topology.ranks)]
    if quantizes:
        parts = [quantize_composition(each, topology) for each in parts]
    return Schedule(composer.name, parts[0].collective, tuple(expand(p).lanes for p in parts))


@lru_cache(maxsize=64)
def prove(composition: Composition) -> Proof:
    """Both halves of the proof: of the phases' schedules, and of how they are put together."""
    completing, rounds_once, in_rank_order, times = check_phases(composition)
    kinds = {
        (phase.algorithm, len(phase.group), quantized_values(composition, phase, completing))
        for phase in composition.phases
    }
    for algorithm, ranks, quantized in kinds:
        verdict = verify(quantize_phase(phase_schedule(algorithm, ranks), *quantized))
        if not (verdict.in_place and verdict.same_bits) or verdict.quantisations > sum(quantized):
            problem = (
                "a phase must run in place, give all its ranks the same bits, "
                "and quantize no more than it says"
            )
            raise VerificationError(f"{composition.name} cannot use {algorithm.name}: {problem}")
        rounds_once &= verdict.rounds_once
        in_rank_order &= verdict.in_rank_order
    return Proof(completing, rounds_once, in_rank_order, times)


def quantized_values(
    composition: Composition, phase: Phase, completing: set[int]
) -> tuple[bool, bool]:
    """Whether the operands that a phase sends are quantized, and whether its results are."""
    if composition.carries_inputs(phase):
        return False, composition.quantizes_inputs
    return phase.quantizes, composition.is_quantized and (
        not phase.reduces or phase.stage in completing
    )


@lru_cache(maxsize=16)
def expand(composition: Composition) -> Expansion:
    proof, job, rank = prove(composition), composition.collective, composition.rank
    scratch = (Place(SCRATCH, position) for position in count())
    tasks = _Writer(composition, scratch).write_all()
    if proof.quantisations:
        forms = {d: t.form or Form((False,) * len(d.sources), False) for d, t in tasks.items()}
        steps = rewrite(forms, {rank: scratch})
        tasks = {new: tasks[old]._replace(form=form) for new, form, old in steps}
    drafts = list(tasks)
    find_dependencies(Timeline(composition.name, job, drafts))
    lanes = deal(drafts)
    dealt = [[tasks[draft] for draft in lane] for lane in lanes]
    return Expansion(freeze(drafts, lanes), dealt, proof.rounds_once, proof.quantisations > 0)


def _places(
    collective: Collective, rank: int, buffer: Buffer, sender: int | None = None
) -> dict[Piece, Place]:
    blocks = collective.blocks(rank, buffer)
    pieces = (Piece(block, part, sender) for block in blocks for part in range(collective.parts))
    return {piece: Place(buffer, position) for position, piece in enumerate(pieces)}


@lru_cache(maxsize=256)
def _steps_of(
    schedule: Schedule, rank: int, quantized: tuple[bool, bool]
) -> list[tuple[Step, Task]]:
    analysis, steps = analyze(schedule), list(schedule.steps())
    values, forms = analysis.values, phase_forms(schedule, *quantized) if any(quantized) else {}
    return [
        (steps[node][1], Task(*piece, node in values.completes, forms.get(node)))
        for node in analysis.order
        if steps[node][0].rank == rank and (piece := values.pieces[node])
    ]


class _Writer:
    def __init__(self, composition: Composition, scratch: Iterator[Place]) -> None:
        job, rank = composition.collective, composition.rank
        self._composition = composition
        self._proof = prove(composition)
        self._rank = rank
        self._homes = _places(job, rank, OUTPUT)
        self._scratch = scratch
        self._tasks: dict[Draft, Task] = {}
        # Where the rank has each chunk.
        self._latest = _places(job, rank, INPUT, rank if composition.addition else None)

    def write_all(self) -> dict[Draft, Task]:
        for each in self._composition.sequence():
            if isinstance(each, Addition):
                self._add_inputs(each)
            elif self._rank in each.group:
                self._write(each)
        self._copy_what_stayed()
        return self._tasks

    def _add_inputs(self, addition: Addition) -> None:
        whole = self._composition
        for piece in whole.pieces(Bundle(1, addition.columns[self._rank])):
            senders = range(whole.collective.ranks)
            inputs = [self._latest[piece._replace(sender=sender)] for sender in senders]
            total = self._latest[piece] = self._homes.get(piece) or next(self._scratch)
            arrived = tuple(whole.quantizes_inputs and each.buffer is SCRATCH for each in inputs)
            task = Task(piece.block, piece.part, True, Form(arrived, whole.is_quantized))
            self._tasks[Draft(self._rank, 0, list(inputs), [total])] = task

    def _write(self, phase: Phase) -> None:
        schedule = phase_schedule(phase.algorithm, len(phase.group))
        contract, member = schedule.collective, phase.group.index(self._rank)
        steps = _steps_of(
            schedule, member, quantized_values(self._composition, phase, self._proof.completing)
        )
        of_inputs = self._composition.carries_inputs(phase)
        pieces = {
            block: self._composition.pieces(phase.bundles[block], of_inputs)
            for block in {task.block for _, task in steps}
        }
        # A chunk that this rank has and only passes on stays where it is.
        stays = () if isinstance(contract, REDUCTIONS) else contract.input_blocks(member)
        completes = phase.stage in self._proof.completing
        fixed: dict[object, Source] = {}
        results: dict[Piece, Place] = {}

        def operands(originals: tuple[object, ...], piece: Piece, moves: bool) -> Iterator[Source]:
            for each in originals:
                if isinstance(each, Wire):
                    if each not in fixed:
                        fixed[each] = Wire(phase.group[each.peer], each.channel + phase.channel)
                    yield fixed[each]
                    continue
                assert isinstance(each, Place)
                if each.buffer is SCRATCH:
                    yield fixed.get(each) or fixed.setdefault(each, next(self._scratch))
                elif each.buffer is INPUT or not moves:
                    yield self._latest[piece]
                else:
                    if piece not in results:
                        results[piece] = self._homes.get(piece) or next(self._scratch)
                    yield results[piece]

        for start in range(0, max(map(len, pieces.values()), default=0), contract.parts):
            for step, (block, part, last, form) in steps:
                if start + part >= len(pieces[block]):
                    continue
                piece, moves = pieces[block][start + part], block not in stays
                sources = list(operands(step.sources, piece, moves))
                targets = [
                    target
                    for target in operands(step.targets, piece, moves)
                    if moves or target != self._latest[piece]
                ]
                if targets:
                    draft = Draft(self._rank, 0, sources, list(targets))
                    self._tasks[draft] = Task(piece.block, piece.part, completes and last, form)
                elif any(isinstance(source, Wire) for source in sources):
                    raise VerificationError(f"{schedule.name} sends a rank its own chunk")
        self._latest |= results

    def _copy_what_stayed(self) -> None:
        # What others get quantized, its owner must too.
        job = self._composition
        is_quantized = job.is_quantized and not isinstance(job.collective, AllToAll)
        for piece, home in self._homes.items():
            if self._latest[piece] != home:
                draft = Draft(self._rank, 0, [self._latest[piece]], [home])
                form = Form((is_quantized,), is_quantized)
                self._tasks[draft] = Task(piece.block, piece.part, False, form)
