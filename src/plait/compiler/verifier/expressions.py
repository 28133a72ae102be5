"""Symbolic values. Equal expressions have one number, and the same bits."""

from collections import Counter
from typing import NamedTuple

from plait.language.tabulated import Spot

# Once on the way to its sum, and once as part of that.
MAX_QUANTISATIONS = 2


class Piece(NamedTuple):
    """One part of one block. Only chunks of one piece are sure to have the same length."""

    block: int
    part: int


class Expression(NamedTuple):
    piece: Piece
    operands: tuple[int, ...]  # For an input chunk, its rank and position.
    ranks: int  # The contributors, as a mask.
    twice: int = 0  # Those counted more than once.
    depth: int = 0  # Reductions on the longest way from an input.
    in_rank_order: bool = True  # It is ((a + b) + c) + ..., of inputs of rising ranks.
    quantisations: int = 0  # The most on any way from an input.
    is_quantized: bool = False


class Expressions(list[Expression]):
    def __init__(self) -> None:
        self._sums: dict[tuple[int, ...], int] = {}
        self._converted: dict[tuple[int, bool], int] = {}

    def add_input(self, rank: int, position: int, piece: Piece) -> int:
        """Once for each chunk."""
        self.append(Expression(piece, (rank, position), 1 << rank))
        return len(self) - 1

    def add_sum(self, operands: list[int]) -> int:
        # Every operator commutes exactly, since the kernels have one NaN and order their zeros.
        # So the first two operands are put in an order of their own: the partial sum first.
        first, second = self[operands[0]], self[operands[1]]
        if (-second.depth, second.ranks, operands[1]) < (-first.depth, first.ranks, operands[0]):
            operands[0], operands[1], first = operands[1], operands[0], second
        key = tuple(operands)
        number = self._sums.setdefault(key, len(self))
        if number < len(self):
            return number
        piece, _, ranks, twice, depth, in_rank_order, quantisations, _ = first
        for operand in operands[1:]:
            value = self[operand]
            in_rank_order &= value.depth == 0 and value.ranks > ranks  # An input's mask is one bit.
            twice |= value.twice | (ranks & value.ranks)
            ranks |= value.ranks
            depth = max(depth, value.depth)
            if value.quantisations:
                quantisations, in_rank_order = max(quantisations, value.quantisations), False
        self.append(Expression(piece, key, ranks, twice, depth + 1, in_rank_order, quantisations))
        return number

    def add_converted(self, operand: int, quantizes: bool) -> int:
        """Quantized, or else dequantized to the caller's type."""
        number = self._converted.setdefault((operand, quantizes), len(self))
        if number == len(self):
            value = self[operand]
            times = value.quantisations + quantizes
            self.append(
                value._replace(in_rank_order=False, quantisations=times, is_quantized=quantizes)
            )
        return number

    def inputs(self) -> list[Counter[Spot]]:
        """How often each input chunk is in each expression."""
        bags: list[Counter[Spot]] = []
        for _, operands, _, _, depth, *_ in self:
            terms = (bags[operand] for operand in operands)
            bags.append(sum(terms, Counter()) if depth else Counter([(operands[0], operands[1])]))
        return bags
