"""Write out one rank's steps of a composition, from the proved schedules of its phases.

Run one after another, phase by phase and each in the order that its proof found, the steps of all
ranks compute the composition and never overfill a connection. That is what a timeline promises, so
the usual passes find the dependencies and lanes. No step is reordered or fused.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from plait.compiler.dependencies import find_dependencies
from plait.compiler.lanes import deal, freeze
from plait.compiler.pipeline import lower
from plait.compiler.recall import recall_loans
from plait.compiler.timeline import Draft, Timeline
from plait.compiler.verifier import verify
from plait.compiler.verifier.phases import REDUCTIONS, Proof, check_phases
from plait.errors import VerificationError
from plait.language.composition import Composer, Composition, Phase
from plait.language.places import INPUT, OUTPUT, SCRATCH, Buffer, Place
from plait.language.program import Algorithm
from plait.language.schedule import Lane, Schedule, Source, Step, Wire
from plait.topology import Topology

_Piece = tuple[int, int]  # block, part


class Task(NamedTuple):
    """What a step moves, and whether it adds the last contribution."""

    block: int
    part: int
    completes: bool


class Expansion(NamedTuple):
    lanes: tuple[Lane, ...]
    tasks: list[list[Task]]  # For each step of each lane.
    rounds_once: bool


@lru_cache(maxsize=256)
def phase_schedule(algorithm: Algorithm, ranks: int) -> Schedule:
    """Not yet verified. It has no loans, which would have to end within each run of the phase."""
    return recall_loans(lower(algorithm.trace(ranks)), lambda lender, borrower: False)


def whole_schedule(composer: Composer, topology: Topology, root: int) -> Schedule:
    """Every rank's expansion, which no rank needs in order to run its own."""
    parts = [composer.compose(topology, root, rank) for rank in range(topology.ranks)]
    return Schedule(composer.name, parts[0].collective, tuple(expand(p).lanes for p in parts))


@lru_cache(maxsize=16)
def expand(composition: Composition) -> Expansion:
    proof = check_phases(composition)
    rounds_once = proof.rounds_once
    for algorithm, ranks in {(phase.algorithm, len(phase.group)) for phase in composition.phases}:
        verdict = verify(phase_schedule(algorithm, ranks))
        if not (verdict.in_place and verdict.same_bits):
            problem = "a phase must run in place, and give all its ranks the same bits"
            raise VerificationError(f"{composition.name} cannot use {algorithm.name}: {problem}")
        rounds_once &= verdict.rounds_once

    writer = _Writer(composition, proof)
    for phase in composition.own_phases():
        writer.write(phase)
    writer.copy_what_stayed()
    drafts = list(writer.tasks)
    find_dependencies(Timeline(composition.name, composition.collective, drafts))
    lanes = deal(drafts)
    tasks = [[writer.tasks[draft] for draft in lane] for lane in lanes]
    return Expansion(freeze(drafts, lanes), tasks, rounds_once)


@lru_cache(maxsize=256)
def _steps_of(schedule: Schedule, rank: int) -> list[tuple[Step, Task]]:
    verdict, steps = verify(schedule), list(schedule.steps())
    values = verdict._values
    return [
        (steps[node][1], Task(*piece, node in values.completes))
        for node in verdict._order
        if steps[node][0].rank == rank and (piece := values.pieces[node])
    ]


class _Writer:
    def __init__(self, composition: Composition, proof: Proof) -> None:
        self._composition = composition
        self._proof = proof
        self._rank = composition.rank
        self._latest = self._places(INPUT)  # Where the rank has each chunk.
        self._homes = self._places(OUTPUT)
        self._scratch = (Place(SCRATCH, position) for position in count())
        self.tasks: dict[Draft, Task] = {}

    def _places(self, buffer: Buffer) -> dict[_Piece, Place]:
        job = self._composition.collective
        blocks = job.blocks(self._rank, buffer)
        pieces = ((block, part) for block in blocks for part in range(job.parts))
        return {piece: Place(buffer, position) for position, piece in enumerate(pieces)}

    def write(self, phase: Phase) -> None:
        schedule = phase_schedule(phase.algorithm, len(phase.group))
        contract, place = schedule.collective, phase.group.index(self._rank)
        steps = _steps_of(schedule, place)
        pieces = {
            block: self._composition.pieces(phase.bundles[block])
            for block in {task.block for _, task in steps}
        }
        # A chunk that this rank has and only passes on stays where it is.
        stays = () if isinstance(contract, REDUCTIONS) else contract.input_blocks(place)
        completes = phase.stage in self._proof.completing
        fixed: dict[object, Source] = {}
        results: dict[_Piece, Place] = {}

        def operands(originals: tuple[object, ...], piece: _Piece, moves: bool) -> Iterator[Source]:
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
            for step, (block, part, last) in steps:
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
                    self.tasks[draft] = Task(*piece, completes and last)
                elif any(isinstance(source, Wire) for source in sources):
                    raise VerificationError(f"{schedule.name} sends a rank its own chunk")
        self._latest |= results

    def copy_what_stayed(self) -> None:
        for piece, home in self._homes.items():
            if self._latest[piece] != home:
                draft = Draft(self._rank, 0, [self._latest[piece]], [home])
                self.tasks[draft] = Task(*piece, False)
