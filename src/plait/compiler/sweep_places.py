"""Where a rank's stores keep each chunk: in the input, the output or scratch."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from plait.compiler.plan import Where, code_of
from plait.language.bundles import Bundle, bits
from plait.language.composition import Composition
from plait.language.sweeps import GIVEN, MADE, Store

UNIT = code_of(Where.INPUT, 1)  # What an operand's code grows by with its number.


class _Region(NamedTuple):
    """Room for a bundle's chunks, in their order."""

    bundle: Bundle
    first: int  # A code.
    step: int = UNIT
    parts: int = 1  # So many consecutive columns have one number: that of their block.


class Places:
    """A chunk gets scratch when it is first written to a store, and keeps it."""

    def __init__(self, whole: Composition) -> None:
        parts = whole.collective.parts
        self.scratch_chunks = 0
        self.reads_output = False
        self._spare_width = 1 + whole.conversions.widens  # In chunks of scratch.
        self._input = _Region(whole.input, code_of(Where.INPUT, 0), parts=parts)
        self._regions: dict[Store, list[_Region]] = defaultdict(list)
        self._regions[MADE].append(_Region(whole.output, code_of(Where.OUTPUT, 0), parts=parts))
        self.members = cache(lambda mask: list(bits(mask)))
        self._positions = cache(lambda mask: {bit: k for k, bit in enumerate(self.members(mask))})

    def written(self, store: Store, bundle: Bundle) -> "array[int]":
        regions, width = self._regions[store], 1 if store == MADE else self._spare_width
        for new in bundle.without(region.bundle for region in regions):
            regions.append(_Region(new, code_of(Where.SCRATCH, self.scratch_chunks), width * UNIT))
            self.scratch_chunks += width * new.chunks()
        return self._codes(bundle, self._find(regions, bundle))

    def read(self, store: Store, bundle: Bundle) -> "array[int]":
        regions = [self._input, *self._regions[MADE]] if store == GIVEN else self._regions[store]
        found = self._find(regions, bundle)
        self.reads_output |= any(region.first == Where.OUTPUT for _, region in found)
        return self._codes(bundle, found)

    @staticmethod
    def _find(regions: list[_Region], bundle: Bundle) -> list[tuple[Bundle, _Region]]:
        """The bundle in pieces, each with the first region that has it."""
        found, left = [], bundle.without(())
        for region in regions:
            if left and bundle.within(region.bundle):
                found += [(piece, region) for each in left if (piece := each.within(region.bundle))]
                left = [rest for each in left for rest in each.minus(region.bundle)]
        assert not left, "the verifier has shown that nothing unwritten is read"
        return found

    def _codes(self, bundle: Bundle, found: list[tuple[Bundle, _Region]]) -> "array[int]":
        if len(found) == 1:
            return array("I", self._numbers(*found[0]))
        codes, order = array("I", [0]) * bundle.chunks(), _Region(bundle, 0, 1)
        for piece, region in found:
            numbers, positions = self._numbers(piece, region), self._numbers(piece, order)
            if isinstance(positions, range):
                codes[positions.start : positions.stop] = array("I", numbers)
            else:
                for position, number in zip(positions, numbers, strict=True):
                    codes[position] = number
        return codes

    def _numbers(self, piece: Bundle, region: _Region) -> Sequence[int]:
        """What the region calls each chunk of the piece."""
        (all_rows, all_columns), first, step, parts = region
        rows, columns = self._among(piece.rows, all_rows), self._among(piece.columns, all_columns)
        row_step = step * all_columns.bit_count()
        if piece.columns == all_columns and parts == 1 and rows[-1] - rows[0] == len(rows) - 1:
            return range(first + rows[0] * row_step, first + (rows[-1] + 1) * row_step, step)
        offsets = [first + column // parts * step for column in columns]
        return [start + each for start in [row * row_step for row in rows] for each in offsets]

    def _among(self, some: int, mask: int) -> Sequence[int]:
        """The position of each of some bits among those of the mask."""
        if some == mask:
            return range(mask.bit_count())
        if not mask & mask + 1:  # It has all the bits from the lowest on.
            return self.members(some)
        return list(map(self._positions(mask).__getitem__, self.members(some)))
