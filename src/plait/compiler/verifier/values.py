"""Run a race-free schedule on symbols, and compare what each rank ends with to the contract."""

from dataclasses import dataclass
from typing import NamedTuple

from plait.compiler.verifier.graph import Graph
from plait.errors import VerificationError, name_ranks
from plait.language.places import INPUT, OUTPUT, SCRATCH, Place
from plait.language.schedule import Action


class Piece(NamedTuple):
    """One part of one block. Only chunks of one piece are sure to have the same length."""

    block: int
    part: int


class _Value(NamedTuple):
    """An expression over the inputs. Equal expressions are one object, and have the same bits."""

    piece: Piece
    ranks: int  # The contributors, as a mask.
    twice: int  # Those counted more than once.
    depth: int  # Reductions on the longest way from an input.
    in_rank_order: bool = True  # It is ((a + b) + c) + ..., of inputs of rising ranks.


@dataclass
class Values:
    pieces: list[Piece | None]  # What each step moves, in the order of `Schedule.steps`.
    completes: set[int]  # The steps that add the last contribution, where an average divides.
    rounds_once: bool = True
    in_rank_order: bool = True
    reduces: bool = False
    disagreement: str = ""


def check_values(graph: Graph, order: list[int]) -> Values:
    run = _Run(graph)
    for node in order:
        run.step(node)
    run.check_outputs()
    return run.values


def _ranks(mask: int) -> str:
    return name_ranks(rank for rank in range(mask.bit_length()) if mask >> rank & 1)


class _Run:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._collective = graph.schedule.collective
        self._table: list[_Value] = []
        self._numbers: dict[tuple[object, ...], int] = {}
        self._wanted: dict[int, int] = {}
        self._memory: dict[tuple[int, Place], int] = {}
        self._last_writer: dict[tuple[int, Place], int] = {}
        self._results: dict[int, int] = {}
        self.values = Values([None] * len(graph.steps), set())

    def step(self, node: int) -> None:
        graph = self._graph
        step, rank = graph.steps[node], graph.sites[node].rank
        if not step.sources:
            return
        if step.action is Action.RECLAIM:
            lend = graph.lend[node]
            result = self._results[graph.borrower[lend] if step.targets else lend]
        else:
            operands = [
                self._read(node, rank, source)
                if isinstance(source, Place)
                else self._results[graph.sender[node, source]]
                for source in step.sources
            ]
            result = operands[0] if len(operands) == 1 else self._reduce(node, operands)
        self._results[node] = result
        piece = self.values.pieces[node] = self._table[result].piece
        if step.action is Action.LEND:
            return
        for target in step.targets:
            if isinstance(target, Place):
                if target.buffer is not SCRATCH and self._piece(rank, target) != piece:
                    problem = (
                        f"{target} is for {self._name(self._piece(rank, target))}, "
                        f"but gets {self._name(piece)}. Keep other data in SCRATCH"
                    )
                    raise graph.error("result", node, problem, target)
                self._memory[rank, target] = result
                self._last_writer[rank, target] = node

    def check_outputs(self) -> None:
        first_seen: dict[Piece, tuple[int, int]] = {}
        for rank in range(self._collective.ranks):
            for position in range(self._collective.chunks(rank, OUTPUT)):
                place = Place(OUTPUT, position)
                number = self._finished(rank, place)
                value = self._table[number]
                self.values.rounds_once &= value.depth <= 1
                self.values.in_rank_order &= value.in_rank_order
                other, other_number = first_seen.setdefault(value.piece, (rank, number))
                if number != other_number and not self.values.disagreement:
                    self.values.disagreement = (
                        f"ranks {other} and {rank} reduce {place} in different orders"
                    )

    def _finished(self, rank: int, place: Place) -> int:
        number = self._memory.get((rank, place))
        if number is None:
            name = self._graph.schedule.name
            message = (
                f"{name} is wrong at rank {rank}: no step writes {place}, one of the "
                f"{self._collective.chunks(rank, OUTPUT)} that @algorithm(chunks=) makes"
            )
            raise VerificationError(message, "result", rank, chunk=str(place))
        value = self._table[number]
        lacking = self._contributors(value.piece.block) & ~value.ranks
        if lacking or value.twice:
            problem = (
                f"{place} ends without the contribution of {_ranks(lacking)}"
                if lacking
                else f"{place} counts the contribution of {_ranks(value.twice)} more than once"
            )
            raise self._graph.error("result", self._last_writer[rank, place], problem, place)
        return number

    def _read(self, node: int, rank: int, place: Place) -> int:
        if place.buffer is INPUT:
            return self._intern((rank, place), _Value(self._piece(rank, place), 1 << rank, 0, 0))
        if (rank, place) not in self._memory:
            problem = f"it reads {place} before anything is written there"
            raise self._graph.error("unwritten", node, problem, place)
        return self._memory[rank, place]

    def _reduce(self, node: int, operands: list[int]) -> int:
        piece = self._table[operands[0]].piece
        ranks = twice = depth = 0
        in_rank_order = True
        for value in map(self._table.__getitem__, operands):
            if value.piece != piece:
                problem = f"it reduces {self._name(piece)} with {self._name(value.piece)}"
                raise self._graph.error("result", node, problem)
            # Only the first operand may be a partial sum. An input's mask is one bit.
            in_rank_order &= (
                value.depth == 0 and value.ranks > ranks if ranks else value.in_rank_order
            )
            twice |= value.twice | (ranks & value.ranks)
            ranks |= value.ranks
            depth = max(depth, value.depth + 1)
        self.values.reduces = True
        if ranks == self._contributors(piece.block):
            self.values.completes.add(node)
        return self._intern(tuple(operands), _Value(piece, ranks, twice, depth, in_rank_order))

    def _intern(self, key: tuple[object, ...], value: _Value) -> int:
        number = self._numbers.setdefault(key, len(self._table))
        if number == len(self._table):
            self._table.append(value)
        return number

    def _contributors(self, block: int) -> int:
        if block not in self._wanted:
            self._wanted[block] = sum(1 << rank for rank in self._collective.contributors(block))
        return self._wanted[block]

    def _piece(self, rank: int, place: Place) -> Piece:
        position, part = divmod(place.position, self._collective.parts)
        return Piece(self._collective.blocks(rank, place.buffer)[position], part)

    def _name(self, piece: Piece) -> str:
        """A piece as the author knows it: by the input chunk that it starts as."""
        ranks = self._collective.contributors(piece.block)
        position = self._collective.input_blocks(ranks[0]).index(piece.block)
        place = Place(INPUT, position * self._collective.parts + piece.part)
        return f"rank {ranks[0]}'s {place}" if len(ranks) == 1 else f"data from {place}"
