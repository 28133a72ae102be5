"""Read the program back from a verified schedule, so that it can be lowered for another target.

Messages stay on their connections and in their order, and so do the operands of every reduction.
The program obeys Plait's own rules whatever its MSCCL attributes: it never writes its input, and
keeps in an output chunk only data of that chunk's length.
"""

from dataclasses import dataclass
from functools import cache
from itertools import count

from plait.compiler.packing import reduce_together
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


def program_of(schedule: Schedule, channels: int | None = None, joins: bool = False) -> Program:
    """With `channels`, the schedule's are folded onto so many.

    With `joins`, the chunks of one message stay together. Otherwise each operation has one.
    """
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
    if joins:  # Neighbours in the schedule's scratch stay so.
        for rank, cell in reader.scratch_cells():
            scratch_at[cell] = program.chunk(rank, SCRATCH, next(spare[rank]))

    def house(value: _Value) -> tuple[list[Chunk], Chunk]:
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
        value.chunk, tenants[home] = home, value
        return [operand.chunk for operand in value.operands if operand.chunk], home

    for values in reader.values:
        moves, channel = list(map(house, values)), values[0].channel
        if joins and moves[1:]:
            reduce_together(program, moves, channel, spare)
        else:
            for operands, home in moves:
                program.reduce(operands, into=home, channel=channel)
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
        self.values: list[list[_Value]] = []  # The chunks of one step are together.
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
            is_new = bool(wire or step.sources[1:])
            values = []
            for k in range(step.chunks if step.sources else 0):
                operands = [
                    self.read(rank, source, k)
                    if isinstance(source, Place)
                    else self._use(sent[graph.senders[node][at], k])
                    for at, source in enumerate(step.sources)
                ]
                value, *others = filter(None, operands)
                if is_new:
                    channel = wire.channel % channels if wire else 0
                    value = _Value(rank, value.piece, [value, *others], channel)
                else:
                    value.uses -= 1  # Its receivers and its copies count for themselves.
                sent[node, k] = value
                values.append(value)
            if is_new:
                self.values.append(values)
            for number, place in enumerate(places):
                self._store(values, self.cell(rank, place), is_new and not number)

    def _store(self, values: list[_Value], first: int, are_new: bool) -> None:
        copies = []
        for cell, value in enumerate(values, first):
            if self._memory.get(cell) is value:
                continue
            if not are_new:
                copies.append(value := _Value(value.rank, value.piece, [self._use(value)]))
            value.cell = cell
            self._memory[cell] = value
        if copies:
            self.values.append(copies)

    def scratch_cells(self) -> list[tuple[int, int]]:
        """Those that are ever stored to, each after its rank, and in order."""
        stored = ((each.rank, each.cell) for values in self.values for each in values)
        return sorted({(r, cell) for r, cell in stored if cell and cell >= self._cells[r][SCRATCH]})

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
