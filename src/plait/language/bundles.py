"""Bundles: sets of a job's chunks, as masks, so that a rank handles thousands as it does one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, count
from operator import add
from typing import NamedTuple

_FEW = 12  # Up to so many bits, shifting the whole mask for each is quicker than a pass over text.


class Bundle(NamedTuple):
    """The chunks with any of some rows and any of some columns. Their order is row by row.

    For all-to-all, the row is the sender and the column the receiver. Other collectives have one
    row, and a column for each part of each block. Before a reduction's `Addition`, it too has a row
    for each sender.
    """

    rows: int
    columns: int

    def chunks(self) -> int:
        return self.rows.bit_count() * self.columns.bit_count()

    def within(self, other: Bundle) -> Bundle | None:
        """The chunks that both have, if there are any."""
        if (columns := self.columns & other.columns) and (rows := self.rows & other.rows):
            return Bundle(rows, columns)
        return None

    def without(self, others: Iterable[Bundle]) -> list[Bundle]:
        """The chunks that none of the others has. No bundle of the result is empty."""
        left = [self] if self.rows and self.columns else []
        for other in others:
            left = [rest for each in left for rest in each.minus(other)]
            if not left:
                break
        return left

    def minus(self, other: Bundle) -> list[Bundle]:
        if not (common := self.within(other)):
            return [self]
        rows, columns = self.rows ^ common.rows, self.columns ^ common.columns
        rests = (Bundle(rows, self.columns), Bundle(common.rows, columns))
        return [rest for rest in rests if all(rest)]


EMPTY = Bundle(0, 0)


def span(first: int, end: int) -> int:
    """The mask of a range."""
    return (1 << end) - (1 << first)


def bits(mask: int) -> Iterator[int]:
    """The numbers of the bits that are set, rising."""
    if mask.bit_count() > _FEW:
        gaps = bin(mask)[:1:-1].split("1")[:-1]
        return map(add, accumulate(map(len, gaps)), count())
    found = []
    while mask:
        found.append(highest := mask.bit_length() - 1)
        mask ^= 1 << highest
    return reversed(found)


def mask_of(numbers: Collection[int]) -> int:
    """They are distinct."""
    if len(numbers) <= _FEW:
        return sum([1 << number for number in numbers])
    digits, one = bytearray(b"0") * (max(numbers) + 1), ord("1")
    for number in numbers:
        digits[number] = one
    return int(digits[::-1], 2)
