"""Run a race-free schedule on symbols, to find what each step moves and each cell ends with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import product, starmap
from typing import NamedTuple

from plait.compiler.verifier.expressions import MAX_QUANTISATIONS, Expression, Expressions, Piece
from plait.compiler.verifier.graph import Graph
from plait.language.cells import Cells
from plait.language.collectives import Collective
from plait.language.places import INPUT, OUTPUT, SCRATCH, Place
from plait.language.schedule import Action, Form


@dataclass
class Values:
    pieces: list[Piece | None]  # What each step moves, in the order of `Schedule.steps`.
    completes: set[int]  # The steps that add the last contribution, where an average divides.
    # For the engine's steps of several chunks: each one's piece, and whether the step completes it.
    ranges: dict[int, list[tuple[Piece, bool]]] = field(default_factory=dict)
    rounds_once: bool = True
    in_rank_order: bool = True
    reduces: bool = False
    quantisations: int = 0
    disagreement: str = ""
    is_checked: bool = True  # There is a contract to compare with.
    gaps: set[int] = field(default_factory=set)  # Ranks with output that nothing writes.


class Trace(NamedTuple):
    """The values of each step that has any, by their numbers in `table`."""

    table: list[Expression]
    operands: dict[int, list[int]]
    results: dict[int, int]

    def forms(self, is_quantized: Callable[[int], bool] | None = None) -> dict[int, Form]:
        """As they are, or as they would be with other values quantized."""
        test = is_quantized or (lambda number: self.table[number].is_quantized)
        return {
            node: Form(tuple(map(test, operands)), test(self.results[node]))
            for node, operands in self.operands.items()
        }


def trace_values(graph: Graph, order: list[int], kind: "type[Run] | None" = None) -> Trace:
    """For a right schedule of the engine's."""
    operands: dict[int, list[int]] = {}
    run = (kind or Run)(graph, order, graph.schedule.cells(), operands)
    return Trace(run.table, operands, {node: run.results[node][0] for node in operands})


def find_contents(graph: Graph, order: list[int], cells: Cells) -> list[list[Expression]]:
    """What each step of a right schedule moves, chunk by chunk."""
    run = Run(graph, order, cells)
    return [[run.table[number] for number in numbers] for numbers in run.results]


class _Pieces(dict[int, tuple[list[Piece], ...]]):
    """By rank, buffer and position. Ranks that have the same blocks share a list."""

    def __init__(self, collective: Collective) -> None:
        self.collective, parts = collective, range(collective.parts)
        self._of = cache(lambda blocks: list(starmap(Piece, product(blocks, parts))))

    def __missing__(self, rank: int) -> tuple[list[Piece], ...]:
        blocks = (self.collective.blocks(rank, buffer) for buffer in (INPUT, OUTPUT))
        return self.setdefault(rank, tuple(self._of(tuple(each)) for each in blocks))


class Run:
    """Making one runs the steps. It raises for a step that is wrong whatever the contract."""

    def __init__(
        self,
        graph: Graph,
        order: list[int],
        cells: Cells,
        operands: dict[int, list[int]] | None = None,
    ) -> None:
        self.graph, self.order, self.cells, self._operands = graph, order, cells, operands
        self.collective = collective = graph.schedule.collective
        self.is_ragged = graph.schedule.terms is None  # Chunks may differ in length.
        self.table = Expressions()
        self.memory: dict[int, int] = {}  # By cell.
        self.last_writer: dict[int, int] = {}
        self.results: list[list[int]] = [[]] * len(graph.steps)  # One for each chunk of a step.
        self.pieces = _Pieces(collective)
        self.wanted = cache(lambda block: sum(1 << r for r in collective.contributors(block)))
        self.values = Values([None] * len(graph.steps), set())
        for node in order:
            self._step(node)

    def _step(self, node: int) -> None:
        graph, memory = self.graph, self.memory
        step, rank = graph.steps[node], graph.sites[node].rank
        if not step.sources:
            return
        bases = self.cells[rank]
        operands = []
        for position, source in enumerate(step.sources):
            if isinstance(source, Place):
                first = bases[source.buffer] + source.position
                if step.chunks == 1:
                    known = memory.get(first)
                    operands.append([self._read(node, rank, source, 0) if known is None else known])
                else:
                    operands.append([self._read(node, rank, source, k) for k in range(step.chunks)])
            elif step.action is Action.RECLAIM:
                lend = graph.lend[node]
                reply = self.results[graph.borrower[lend]]
                operands.append(
                    self.received(reply, source.peer) if step.targets else self.results[lend]
                )
            else:
                sent = self.results[graph.senders[node][position]]
                operands.append(self.received(sent, source.peer))
        if self._operands is not None:
            self._operands[node] = [numbers[0] for numbers in operands]
        result = operands[0]
        if len(operands) == 2 and step.chunks == 1:  # As below, but by far the commonest.
            result = [self._reduce(node, result + operands[1])]
        elif len(operands) > 1:
            result = [self._reduce(node, list(each)) for each in zip(*operands, strict=True)]
        if step.quantizes or self.values.quantisations:
            result = [self._convert(node, [numbers[0] for numbers in operands], result[0])]
        self.results[node] = result
        self.values.pieces[node] = self.table[result[0]].piece
        if step.chunks > 1 and self.is_ragged:
            made = [self.table[number] for number in result]
            self.values.ranges[node] = [
                (each.piece, each.ranks == self.wanted(each.piece.block)) for each in made
            ]
        if step.action is Action.LEND:
            return
        for target in step.targets:
            if not isinstance(target, Place):
                continue
            if self.is_ragged and target.buffer is not SCRATCH:
                self._check_pieces(node, rank, target, result)
            for cell, number in enumerate(result, bases[target.buffer] + target.position):
                if target.buffer is not SCRATCH and self.table[number].is_quantized:
                    number = self.table.add_converted(number, quantizes=False)
                memory[cell] = number
                self.last_writer[cell] = node

    def received(self, numbers: list[int], peer: int) -> list[int]:
        """What arrives from `peer`, given the result of the step that sends it."""
        return numbers

    def _convert(self, node: int, operands: list[int], result: int) -> int:
        graph, table = self.graph, self.table
        step = graph.steps[node]
        if graph.schedule.terms or graph.borrower or graph.is_symmetric or step.chunks > 1:
            problem = (
                "a schedule that quantizes has all ranks' lanes and one chunk in a step, "
                "and no loans or MSCCL attributes"
            )
            raise graph.error("malformed", node, problem)
        for source, number in zip(step.sources, operands, strict=True):
            is_scratch = isinstance(source, Place) and source.buffer is SCRATCH
            if (
                is_scratch
                and source in step.targets
                and (step.quantizes or table[number].is_quantized)
            ):
                problem = "it converts a chunk of scratch in place, which may change its layout"
                raise graph.error("malformed", node, problem)
        if not step.quantizes:
            return result
        result = table.add_converted(result, quantizes=True)
        if (times := table[result].quantisations) > MAX_QUANTISATIONS:
            problem = f"it quantizes {self.name(table[result].piece)} for the third time"
            raise graph.error("precision", node, problem)
        self.values.quantisations = max(self.values.quantisations, times)
        return result

    def content(self, rank: int, place: Place) -> int | None:
        """What the place holds now, or None if nothing has been written there."""
        bases = self.cells[rank]
        cell = bases[place.buffer] + place.position
        if cell not in self.memory:
            position, pieces = cell - bases[INPUT], self.pieces[rank][INPUT]
            if not 0 <= position < len(pieces):
                return None
            self.memory[cell] = self.table.add_input(rank, position, pieces[position])
        return self.memory[cell]

    def _read(self, node: int, rank: int, first: Place, offset: int) -> int:
        place = Place(first.buffer, first.position + offset) if offset else first
        if (number := self.content(rank, place)) is None:
            problem = f"it reads {place} before anything is written there"
            raise self.graph.error("unwritten", node, problem, place)
        return number

    def _reduce(self, node: int, operands: list[int]) -> int:
        table = self.table
        piece = table[operands[0]].piece
        for operand in operands:
            if table[operand].piece != piece:
                problem = f"it reduces {self.name(piece)} with {self.name(table[operand].piece)}"
                raise self.graph.error("result", node, problem)
        self.values.reduces = True
        number = table.add_sum(operands)
        if table[number].ranks == self.wanted(piece.block):
            self.values.completes.add(node)
        return number

    def _check_pieces(self, node: int, rank: int, first: Place, numbers: list[int]) -> None:
        for position, number in enumerate(numbers, first.position):
            piece, own = self.table[number].piece, self.pieces[rank][first.buffer][position]
            if piece == own:
                continue
            target = Place(first.buffer, position)
            problem = (
                f"{target} is for {self.name(own)}, "
                f"but gets {self.name(piece)}. Keep other data in SCRATCH"
            )
            raise self.graph.error("result", node, problem, target)

    def name(self, piece: Piece) -> str:
        """A piece as the author knows it: by the input chunk that it starts as."""
        ranks = self.collective.contributors(piece.block)
        position = self.collective.input_blocks(ranks[0]).index(piece.block)
        place = Place(INPUT, position * self.collective.parts + piece.part)
        return f"rank {ranks[0]}'s {place}" if len(ranks) == 1 else f"data from {place}"
