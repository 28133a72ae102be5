"""Run a race-free schedule on symbols, and compare what each rank ends with to the contract."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import product, starmap
from typing import NamedTuple

from plait.compiler.verifier.expressions import MOST_QUANTISATIONS, Expression, Expressions, Piece
from plait.compiler.verifier.graph import Graph
from plait.errors import VerificationError, name_ranks
from plait.language.cells import Cells
from plait.language.collectives import Collective
from plait.language.places import INPUT, OUTPUT, SCRATCH, Place
from plait.language.schedule import Action, Form
from plait.language.tabulated import Tabulated


@dataclass
class Values:
    pieces: list[Piece | None]  # What each step moves, in the order of `Schedule.steps`.
    completes: set[int]  # The steps that add the last contribution, where an average divides.
    rounds_once: bool = True
    in_rank_order: bool = True
    reduces: bool = False
    quantisations: int = 0
    disagreement: str = ""
    is_checked: bool = True  # There is a contract to compare with.
    gaps: set[int] = field(default_factory=set)  # Ranks with output that nothing writes.


def check_values(graph: Graph, order: list[int], cells: Cells) -> Values:
    run = _Run(graph, order, cells)
    if isinstance(collective := graph.schedule.collective, Tabulated):
        run.check_table(collective)
    else:
        run.check_contract()
    return run.values


class Trace(NamedTuple):
    """The values of each step that has any, by their numbers in `table`."""

    table: list[Expression]
    operands: dict[int, list[int]]
    results: dict[int, int]

    def forms(self, is_narrow: Callable[[int], bool] | None = None) -> dict[int, Form]:
        """As they are, or as they would be with other values narrow."""
        test = is_narrow or (lambda number: self.table[number].is_narrow)
        return {
            node: Form(tuple(map(test, operands)), test(self.results[node]))
            for node, operands in self.operands.items()
        }


def trace_values(graph: Graph, order: list[int]) -> Trace:
    """For a right schedule of the engine's."""
    operands: dict[int, list[int]] = {}
    run = _Run(graph, order, graph.schedule.cells(), operands)
    return Trace(run._table, operands, {node: run._results[node][0] for node in operands})


def count_finished(graph: Graph, order: list[int], cells: Cells) -> list[int]:
    """For each rank, how many chunks of its output end as the root's should."""
    return list(map(_Run(graph, order, cells).count_finished, range(len(cells))))


def find_contents(graph: Graph, order: list[int], cells: Cells) -> list[list[Expression]]:
    """What each step of a right schedule moves, chunk by chunk."""
    run = _Run(graph, order, cells)
    return [[run._table[number] for number in numbers] for numbers in run._results]


def _ranks(mask: int) -> str:
    return name_ranks(rank for rank in range(mask.bit_length()) if mask >> rank & 1)


class _Pieces(dict[int, tuple[list[Piece], ...]]):
    """By rank, buffer and position. Ranks that have the same blocks share a list."""

    def __init__(self, collective: Collective) -> None:
        self._collective, parts = collective, range(collective.parts)
        self._of = cache(lambda blocks: list(starmap(Piece, product(blocks, parts))))

    def __missing__(self, rank: int) -> tuple[list[Piece], ...]:
        blocks = (self._collective.blocks(rank, buffer) for buffer in (INPUT, OUTPUT))
        return self.setdefault(rank, tuple(self._of(tuple(each)) for each in blocks))


class _Run:
    def __init__(
        self,
        graph: Graph,
        order: list[int],
        cells: Cells,
        operands: dict[int, list[int]] | None = None,
    ) -> None:
        self._graph, self._order, self._cells, self._operands = graph, order, cells, operands
        self._collective = collective = graph.schedule.collective
        self._is_ragged = graph.schedule.terms is None  # Chunks may differ in length.
        self._table = Expressions()
        self._memory: dict[int, int] = {}  # By cell.
        self._last_writer: dict[int, int] = {}
        self._results: list[list[int]] = [[]] * len(graph.steps)  # One for each chunk of a step.
        self._pieces = _Pieces(collective)
        self._wanted = cache(lambda block: sum(1 << r for r in collective.contributors(block)))
        self.values = Values([None] * len(graph.steps), set())
        for node in order:
            self._step(node)

    def _step(self, node: int) -> None:
        graph, memory = self._graph, self._memory
        step, rank = graph.steps[node], graph.sites[node].rank
        if not step.sources:
            return
        bases = self._cells[rank]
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
                operands.append(self._results[graph.borrower[lend] if step.targets else lend])
            else:
                operands.append(self._results[graph.senders[node][position]])
        if self._operands is not None:
            self._operands[node] = [numbers[0] for numbers in operands]
        result = operands[0]
        if len(operands) == 2 and step.chunks == 1:  # As below, but by far the commonest.
            result = [self._reduce(node, result + operands[1])]
        elif len(operands) > 1:
            result = [self._reduce(node, list(each)) for each in zip(*operands, strict=True)]
        if step.narrows or self.values.quantisations:
            result = [self._convert(node, [numbers[0] for numbers in operands], result[0])]
        self._results[node] = result
        piece = self.values.pieces[node] = self._table[result[0]].piece
        if step.action is Action.LEND:
            return
        for target in step.targets:
            if not isinstance(target, Place):
                continue
            if self._is_ragged and target.buffer is not SCRATCH:
                self._check_piece(node, rank, target, piece)
            for cell, number in enumerate(result, bases[target.buffer] + target.position):
                if target.buffer is not SCRATCH and self._table[number].is_narrow:
                    number = self._table.add_converted(number, narrows=False)
                memory[cell] = number
                self._last_writer[cell] = node

    def _convert(self, node: int, operands: list[int], result: int) -> int:
        graph, table = self._graph, self._table
        step = graph.steps[node]
        if graph.schedule.terms or graph.borrower:
            raise graph.error("malformed", node, "a schedule that narrows has no loans or terms")
        if step.narrows or any(table[number].is_narrow for number in operands):
            reread = (each for each in step.targets if each in step.sources)
            if any(isinstance(each, Place) and each.buffer is SCRATCH for each in reread):
                problem = "it converts a chunk of scratch in place, which may change its layout"
                raise graph.error("malformed", node, problem)
        if not step.narrows:
            return result
        result = table.add_converted(result, narrows=True)
        if (times := table[result].quantisations) > MOST_QUANTISATIONS:
            problem = f"it quantises {self._name(table[result].piece)} for the third time"
            raise graph.error("precision", node, problem)
        self.values.quantisations = max(self.values.quantisations, times)
        return result

    def check_contract(self) -> None:
        first_seen: dict[Piece, tuple[int, int]] = {}
        checked: dict[int, Piece] = {}
        for rank in range(self._collective.ranks):
            for position, piece in enumerate(self._pieces[rank][OUTPUT]):
                number = self._memory.get(self._cells[rank][OUTPUT] + position, -1)
                if checked.get(number) == piece:  # Another rank ends with the very same.
                    continue
                place = Place(OUTPUT, position)
                number = self._finished(rank, place, piece)
                checked[number] = piece
                self._note(self._table[number])
                other, other_number = first_seen.setdefault(piece, (rank, number))
                if number != other_number and not self.values.disagreement:
                    self.values.disagreement = (
                        f"ranks {other} and {rank} reduce {place} in different orders"
                    )

    def check_table(self, table: Tabulated) -> None:
        self.values.is_checked = bool(table.results)
        self.values.completes.clear()  # Nothing says what an average would divide by.
        ends = {
            (rank, position): self._content(rank, Place(OUTPUT, position))
            for rank, (_, outputs) in enumerate(table.sizes)
            for position in range(outputs)
        }
        for (rank, _), number in ends.items():
            if number is None:
                self.values.gaps.add(rank)
            else:
                self._note(self._table[number])
        bags = self._table.inputs() if table.results else []
        for (rank, position), wanted in table.results.items():
            if (number := ends[rank, position]) is None or dict(bags[number]) != dict(wanted):
                place = Place(OUTPUT, position)
                raise self._wrong(rank, place, f"{place} is not what the program computes")

    def count_finished(self, rank: int) -> int:
        finished = 0
        for position, piece in enumerate(self._pieces[self._collective.root][OUTPUT]):
            if (number := self._content(rank, Place(OUTPUT, position))) is not None:
                value = self._table[number]
                is_whole = value.ranks == self._wanted(piece.block) and not value.twice
                finished += value.piece == piece and is_whole
        return finished

    def _note(self, result: Expression) -> None:
        self.values.rounds_once &= result.depth <= 1
        self.values.in_rank_order &= result.in_rank_order

    def _finished(self, rank: int, place: Place, piece: Piece) -> int:
        number = self._content(rank, place)
        if number is None:
            problem = f"no step writes {place}, which is for {self._name(piece)}"
            if self._is_ragged:
                chunks = self._collective.chunks(rank, OUTPUT)
                problem += f". It is one of the {chunks} that @algorithm(chunks=) makes"
            giver = self._collective.contributors(piece.block)[0]
            raise self._wrong(rank, place, problem, *self._fate("That data", piece, giver, rank))
        value = self._table[number]
        if value.piece != piece:
            problem = f"{place} is for {self._name(piece)}, but ends as {self._name(value.piece)}"
            raise self._wrong(rank, place, problem)
        lacking = self._wanted(piece.block) & ~value.ranks
        if not (mask := lacking or value.twice):
            return number

        bit = mask & -mask
        giver = bit.bit_length() - 1
        start = Place(INPUT, self._pieces[giver][INPUT].index(piece))
        example = f"If rank {giver}'s {start} holds 1 and all else 0, rank {rank}'s {place} ends as"
        if lacking:
            problem = f"{place} ends without the contribution of {_ranks(mask)}"
            fate, node = self._fate("That 1", piece, giver, rank)
            raise self._wrong(rank, place, problem, f"{example} 0, not 1. {fate}", node)
        problem = f"{place} counts the contribution of {_ranks(mask)} more than once"
        node = next(node for node, each in self._history(piece) if each.twice & bit)
        example += " more than 1. It is first counted twice in"
        raise self._wrong(rank, place, problem, example, node)

    def _fate(self, subject: str, piece: Piece, giver: int, rank: int) -> tuple[str, int]:
        """What becomes of a contribution that `rank` lacks, and in which step, or -1."""
        graph = self._graph
        if nodes := [node for node, each in self._history(piece) if each.ranks >> giver & 1]:
            near = [node for node in nodes if graph.sites[node].rank == rank]
            return f"{subject} is last seen in", (near or nodes)[-1]
        cell = self._cells[giver][INPUT] + self._pieces[giver][INPUT].index(piece)
        if cell in self._last_writer:
            return f"{subject} is never read, and is overwritten in", self._last_writer[cell]
        return f"{subject} is never read.", -1

    def _history(self, piece: Piece) -> Iterator[tuple[int, Expression]]:
        for node in self._order:
            for number in self._results[node]:
                if self._table[number].piece == piece:
                    yield node, self._table[number]

    def _wrong(
        self, rank: int, place: Place, problem: str, example: str = "", witness: int = -1
    ) -> VerificationError:
        """`example` leads up to the step `witness`, if there is one."""
        graph, origin = self._graph, ""
        if witness >= 0:
            example, origin = f"{example}\n  {graph.describe(witness)}", graph.steps[witness].origin
        node = self._last_writer.get(self._cells[rank][OUTPUT] + place.position)
        if node is not None:
            return graph.error("result", node, problem, place, example)
        message = f"{graph.schedule.name} is wrong at rank {rank}: {problem}\n{example}".rstrip()
        return VerificationError(
            f"{origin and origin + ': '}{message}", "result", rank, chunk=str(place)
        )

    def _content(self, rank: int, place: Place) -> int | None:
        bases = self._cells[rank]
        cell = bases[place.buffer] + place.position
        if cell not in self._memory:
            position, pieces = cell - bases[INPUT], self._pieces[rank][INPUT]
            if not 0 <= position < len(pieces):
                return None
            self._memory[cell] = self._table.add_input(rank, position, pieces[position])
        return self._memory[cell]

    def _read(self, node: int, rank: int, first: Place, offset: int) -> int:
        place = Place(first.buffer, first.position + offset) if offset else first
        if (number := self._content(rank, place)) is None:
            problem = f"it reads {place} before anything is written there"
            raise self._graph.error("unwritten", node, problem, place)
        return number

    def _reduce(self, node: int, operands: list[int]) -> int:
        table = self._table
        piece = table[operands[0]].piece
        for operand in operands:
            if table[operand].piece != piece:
                problem = f"it reduces {self._name(piece)} with {self._name(table[operand].piece)}"
                raise self._graph.error("result", node, problem)
        self.values.reduces = True
        number = table.add_sum(operands)
        if table[number].ranks == self._wanted(piece.block):
            self.values.completes.add(node)
        return number

    def _check_piece(self, node: int, rank: int, target: Place, piece: Piece) -> None:
        if (own := self._pieces[rank][target.buffer][target.position]) != piece:
            problem = (
                f"{target} is for {self._name(own)}, "
                f"but gets {self._name(piece)}. Keep other data in SCRATCH"
            )
            raise self._graph.error("result", node, problem, target)

    def _name(self, piece: Piece) -> str:
        """A piece as the author knows it: by the input chunk that it starts as."""
        ranks = self._collective.contributors(piece.block)
        position = self._collective.input_blocks(ranks[0]).index(piece.block)
        place = Place(INPUT, position * self._collective.parts + piece.part)
        return f"rank {ranks[0]}'s {place}" if len(ranks) == 1 else f"data from {place}"
