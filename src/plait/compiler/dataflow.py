"""Read the program back from a verified schedule, so that it can be lowered for another target.

Messages stay on their connections and in their order, and so do the operands of every reduction.
The program obeys Plait's own rules whatever its MSCCL attributes: it moves single chunks,
never writes its input, and keeps in an output chunk only data of that chunk's length.
"""

from dataclasses import dataclass
from functools import cache
from itertools import count

from plait.compiler.passes.recall import recall_loans
from plait.compiler.verifier import analyze, verify
from plait.compiler.verifier.graph import Graph
from plait.language.outcome import tabulate
from plait.language.places import INPUT, OUTPUT, SCRATCH, Place
from plait.language.program import Chunk, Program
from plait.language.schedule import Schedule, Wire
from plait.language.tabulated import Tabulated


@dataclass(eq=False, slots=True)
class _Value:
    """What a rank holds of one chunk at some time."""

    rank: int
    piece: tuple[int, int]  # block, part
    operands: list["_Value"]
    channel: int = 0
    cell: int | None = None  # Where the schedule stores it.
    uses: int = 0  # Those still to come.
    chunk: Chunk | None = None  # Where the program does.


def program_of(schedule: Schedule, channels: int | None = None) -> Program:
    """With `channels`, the schedule's are folded onto so many."""
    if verify(schedule).quantisations:
        raise ValueError(f"{schedule.name} quantizes its values, which no program can say")
    reader = _Reader(schedule, channels or schedule.channels())
    program, ranks = reader.program, range(schedule.collective.ranks)
    outputs = [
        program.chunk(rank, OUTPUT, position)
        for rank in ranks
        for position in range(schedule.collective.chunks(rank, OUTPUT))
    ]
    output_at = {reader.cell(each.rank, each.place): each for each in outputs}
    results = [(value, each) for each in outputs if (value := reader.read(each.rank, each.place))]

    # A message holds its data, but an operation reads the sender's place only when it runs. So a
    # place is taken again only once nothing needs what it holds.
    spare = [count() for _ in ranks]
    scratch_at: dict[int | None, Chunk] = {}
    tenants: dict[Chunk, _Value] = {}
    for value in reader.values:
        for operand in value.operands:
            operand.uses -= 1
        home = None if value.cell is None else output_at.get(value.cell)
        if not home or reader.piece(home.rank, home.place) != value.piece:
            home = None
        if not home or (home in tenants and tenants[home].uses):
            home = scratch_at.get(value.cell)
        if not home or (home in tenants and tenants[home].uses):
            home = program.chunk(value.rank, SCRATCH, next(spare[value.rank]))
            if value.cell is not None:
                scratch_at[value.cell] = home
        operands = [operand.chunk for operand in value.operands if operand.chunk]
        value.chunk = program.reduce(operands, into=home, channel=value.channel)
        tenants[home] = value
    for value, output in results:
        if value.chunk and value.chunk != output:
            program.reduce([value.chunk], into=output)
    if isinstance(table := program.collective, Tabulated) and not table.results:
        program.collective = tabulate(program, table)  # Or any lowering of it would pass.
    return program


class _Reader:
    """Lists the values that a schedule computes, in an order in which it can."""

    def __init__(self, schedule: Schedule, channels: int) -> None:
        collective, attributes = schedule.collective, schedule.terms
        self.program = Program(collective, schedule.name)
        self.program.is_ordered = True
        self.values: list[_Value] = []
        self._blocks = cache(collective.blocks)
        self._memory: dict[int, _Value] = {}
        self._cells = schedule.cells()

        if not attributes:
            schedule = recall_loans(schedule)
        graph = Graph(schedule)
        self.program.fuses = any(step.forwards for step in graph.steps)
        sent: dict[tuple[int, int], _Value] = {}  # By step, and chunk of it.
        for node in analyze(schedule).order:
            step, rank = graph.steps[node], graph.sites[node].rank
            wire = next((source for source in step.sources if isinstance(source, Wire)), None)
            places = [target for target in step.targets if isinstance(target, Place)]
            for k in range(step.chunks if step.sources else 0):
                operands = [
                    self.read(rank, source, k)
                    if isinstance(source, Place)
                    else self._use(sent[graph.senders[node][at], k])
                    for at, source in enumerate(step.sources)
                ]
                value, *others = filter(None, operands)
                if wire or others:
                    channel = wire.channel % channels if wire else 0
                    value = _Value(rank, value.piece, [value, *others], channel)
                    self.values.append(value)
                else:
                    value.uses -= 1  # Its receivers and its copies count for themselves.
                sent[node, k] = value
                for number, place in enumerate(places):
                    self._store(value, self.cell(rank, place) + k, bool(wire or others) > number)

    def _store(self, value: _Value, cell: int, is_new: bool) -> None:
        if self._memory.get(cell) is value:
            return
        if not is_new:
            value = _Value(value.rank, value.piece, [self._use(value)])
            self.values.append(value)
        value.cell = cell
        self._memory[cell] = value

    def read(self, rank: int, place: Place, offset: int = 0) -> _Value | None:
        cell = self.cell(rank, place) + offset
        if cell not in self._memory:
            position = cell - self._cells[rank][INPUT]
            if not 0 <= position < self.program.collective.chunks(rank, INPUT):
                return None
            chunk = self.program.chunk(rank, INPUT, position)
            self._memory[cell] = _Value(rank, self.piece(rank, chunk.place), [], chunk=chunk)
        return self._use(self._memory[cell])

    def cell(self, rank: int, place: Place) -> int:
        return self._cells[rank][place.buffer] + place.position

    def piece(self, rank: int, place: Place) -> tuple[int, int]:
        position, part = divmod(place.position, self.program.collective.parts)
        return self._blocks(rank, place.buffer)[position], part

    @staticmethod
    def _use(value: _Value) -> _Value:
        value.uses += 1
        return value
