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
from plait.compiler.verifier.relays import check_relay
from plait.errors import VerificationError
from plait.language.collectives import REDUCTIONS, AllToAll, Collective
from plait.language.composition import Composer, Composition, Phase, Relay
from plait.language.places import INPUT, OUTPUT, SCRATCH, Buffer, Place
from plait.language.schedule import Form, Lane, Schedule, Source, Step, Wire
from plait.topology import Topology

_Piece = tuple[int, int]  # block, part

# Past the two that phases use, so that one slice's sums can leave while the next one's inputs come.
_OUTWARD_CHANNEL = 2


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
def prove(composition: Composition | Relay) -> Proof:
    """Both halves of the proof: of the phases' schedules, and of how they are put together."""
    if isinstance(composition, Relay):
        check_relay(composition)
        times = sum(prove(leg).quantisations for leg in composition.legs())
        return Proof(set(), rounds_once=True, in_rank_order=not times, quantisations=times)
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
    return phase.quantizes, composition.is_quantized and (
        not phase.reduces or phase.stage in completing
    )


@lru_cache(maxsize=16)
def expand(composition: Composition | Relay) -> Expansion:
    proof, job, rank = prove(composition), composition.collective, composition.rank
    scratch = (Place(SCRATCH, position) for position in count())
    if isinstance(composition, Relay):
        tasks = _write_relay(composition, scratch)
    else:
        inputs, homes = _places(job, rank, INPUT), _places(job, rank, OUTPUT)
        tasks = _Writer(composition, inputs, homes, scratch).write_all()
    if proof.quantisations:
        forms = {d: t.form or Form((False,) * len(d.sources), False) for d, t in tasks.items()}
        steps = rewrite(forms, {rank: scratch})
        tasks = {new: tasks[old]._replace(form=form) for new, form, old in steps}
    drafts = list(tasks)
    find_dependencies(Timeline(composition.name, job, drafts))
    lanes = deal(drafts)
    dealt = [[tasks[draft] for draft in lane] for lane in lanes]
    return Expansion(freeze(drafts, lanes), dealt, proof.rounds_once, proof.quantisations > 0)


def _places(collective: Collective, rank: int, buffer: Buffer) -> dict[_Piece, Place]:
    blocks = collective.blocks(rank, buffer)
    pieces = ((block, part) for block in blocks for part in range(collective.parts))
    return {piece: Place(buffer, position) for position, piece in enumerate(pieces)}


def _write_relay(relay: Relay, scratch: Iterator[Place]) -> dict[Draft, Task]:
    job, rank, inward, own = relay.collective, relay.rank, relay.inward, check_relay(relay)
    chunks, homes = job.chunks(rank, INPUT), _places(job, rank, OUTPUT)

    def in_job(tasks: dict[Draft, Task]) -> dict[Draft, Task]:
        """A leg's block has the length of the job's chunk that it carries."""
        return {
            d: Task(*divmod(t.block % chunks, job.parts), False, t.form) for d, t in tasks.items()
        }

    writer = _Writer(inward, _places(inward.collective, rank, INPUT), {}, scratch)
    tasks, sums = in_job(writer.write_all()), {}
    if own is not None:
        piece = divmod(own, job.parts)
        total = sums[own, 0] = homes.get(piece) or next(scratch)
        blocks = inward.collective.output_blocks(rank)
        terms = [writer.latest[block, 0] for block in blocks]
        arrived = tuple(inward.is_quantized and term.buffer is SCRATCH for term in terms)
        form = Form(arrived, bool(relay.outward and relay.outward.is_quantized))
        tasks[Draft(rank, 0, list(terms), [total])] = Task(*piece, True, form)
    if outward := relay.outward:
        ends = _places(outward.collective, rank, OUTPUT)
        tasks |= in_job(_Writer(outward, sums, ends, scratch, _OUTWARD_CHANNEL).write_all())
    return tasks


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
    def __init__(
        self,
        composition: Composition,
        inputs: dict[_Piece, Place],
        homes: dict[_Piece, Place],
        scratch: Iterator[Place],
        first_channel: int = 0,
    ) -> None:
        self._composition = composition
        self._proof = prove(composition)
        self._rank = composition.rank
        self._homes = homes
        self._scratch = scratch
        self._first_channel = first_channel
        self._tasks: dict[Draft, Task] = {}
        self.latest = dict(inputs)  # Where the rank has each chunk.

    def write_all(self) -> dict[Draft, Task]:
        for phase in self._composition.own_phases():
            self._write(phase)
        self._copy_what_stayed()
        return self._tasks

    def _write(self, phase: Phase) -> None:
        schedule = phase_schedule(phase.algorithm, len(phase.group))
        contract, member = schedule.collective, phase.group.index(self._rank)
        steps = _steps_of(
            schedule, member, quantized_values(self._composition, phase, self._proof.completing)
        )
        pieces = {
            block: self._composition.pieces(phase.bundles[block])
            for block in {task.block for _, task in steps}
        }
        # A chunk that this rank has and only passes on stays where it is.
        stays = () if isinstance(contract, REDUCTIONS) else contract.input_blocks(member)
        completes = phase.stage in self._proof.completing
        channel = self._first_channel + phase.channel
        fixed: dict[object, Source] = {}
        results: dict[_Piece, Place] = {}

        def operands(originals: tuple[object, ...], piece: _Piece, moves: bool) -> Iterator[Source]:
            for each in originals:
                if isinstance(each, Wire):
                    if each not in fixed:
                        fixed[each] = Wire(phase.group[each.peer], each.channel + channel)
                    yield fixed[each]
                    continue
                assert isinstance(each, Place)
                if each.buffer is SCRATCH:
                    yield fixed.get(each) or fixed.setdefault(each, next(self._scratch))
                elif each.buffer is INPUT or not moves:
                    yield self.latest[piece]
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
                    if moves or target != self.latest[piece]
                ]
                if targets:
                    draft = Draft(self._rank, 0, sources, list(targets))
                    self._tasks[draft] = Task(*piece, completes and last, form)
                elif any(isinstance(source, Wire) for source in sources):
                    raise VerificationError(f"{schedule.name} sends a rank its own chunk")
        self.latest |= results

    def _copy_what_stayed(self) -> None:
        # What others get quantized, its owner must too.
        job = self._composition
        is_quantized = job.is_quantized and not isinstance(job.collective, AllToAll)
        for piece, home in self._homes.items():
            if self.latest[piece] != home:
                draft = Draft(self._rank, 0, [self.latest[piece]], [home])
                self._tasks[draft] = Task(*piece, False, Form((is_quantized,), is_quantized))
