"""Inputs whose right result every rank can work out alone, whatever the order of reduction.

They are whole numbers, small enough that no partial result overflows or is rounded. Each rank's
input repeats one random pattern, so that a check needs no second copy of a large array.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.bench.dtypes import fraction_bits

# A prime, so that data misplaced by some slices or chunks doesn't land on its own repetition.
PERIOD = 16381

_COMBINE: dict[str | None, np.ufunc] = {
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


class Values:
    """The same on all ranks that pass the same arguments. `start` is a position in the pattern."""

    def __init__(self, dtype: np.dtype[Any], op: str | None, ranks: int, seed: int) -> None:
        self._dtype = dtype
        self._op = op
        self._ranks = ranks
        self._seed = seed
        # An algorithm may round a mean twice, or multiply by the reciprocal.
        rounded = op == "avg" and dtype.kind not in "iu"
        self._tolerance = 2.0 ** -fraction_bits(dtype) if rounded else 0.0

    def fill(self, block: NDArray[Any], rank: int, start: int) -> None:
        """Write the input of `rank`."""
        _repeat(block, self._result([rank], start, reduced=False))

    def poison(self, block: NDArray[Any], ranks: Sequence[int], start: int) -> None:
        """Write something that differs from the result everywhere."""
        _repeat(block, (self._result(ranks, start, reduced=True) == 0).astype(self._dtype))

    def count_changed(self, block: NDArray[Any], rank: int, start: int) -> int:
        """How many elements are no longer the input of `rank`."""
        return _count_different(block, self._result([rank], start, reduced=False), 0.0)

    def count_wrong(self, block: NDArray[Any], ranks: Sequence[int], start: int) -> int:
        """How many elements are not the result of the inputs of `ranks`."""
        return _count_different(block, self._result(ranks, start, reduced=True), self._tolerance)

    def _result(self, ranks: Sequence[int], start: int, *, reduced: bool) -> NDArray[Any]:
        total = functools.reduce(_COMBINE.get(self._op, np.add), map(self._pattern, ranks))
        if reduced and self._op == "avg":
            total = total / len(ranks)
        return np.roll(total, -start).astype(self._dtype)

    def _pattern(self, rank: int) -> NDArray[Any]:
        limit = _exact_limit(self._dtype)
        # Where a type is too narrow for all ranks to contribute to an element, they take turns.
        if self._op in ("sum", "avg"):
            active = min(self._ranks, limit)
            highest = limit // active
        elif self._op == "prod":
            active = min(self._ranks, max(int(math.log2(limit)), 1))
            highest = max(int(limit ** (1 / active)), 1)
        else:
            active, highest = self._ranks, limit
        # A zero would hide the other factors of a product.
        lowest = int(self._op == "prod" and highest > 1)
        pattern = np.random.default_rng((self._seed, rank)).integers(lowest, highest + 1, PERIOD)
        if active < self._ranks:
            pattern[(np.arange(PERIOD) + rank) % self._ranks >= active] = self._op == "prod"
        return pattern


def _exact_limit(dtype: np.dtype[Any]) -> int:
    """A number up to which the type, and float64 too, holds every whole number."""
    if dtype.kind == "b":
        return 1
    if dtype.kind in "iu":
        return min(int(np.iinfo(dtype).max), 1 << 48)
    return 1 << min(fraction_bits(dtype) + 1, 48)


def _repeat(block: NDArray[Any], pattern: NDArray[Any]) -> None:
    for start in range(0, len(block), PERIOD):
        block[start : start + PERIOD] = pattern[: len(block) - start]


def _count_different(block: NDArray[Any], pattern: NDArray[Any], tolerance: float) -> int:
    different = 0
    for start in range(0, len(block), PERIOD):
        found, right = block[start : start + PERIOD], pattern[: len(block) - start]
        if tolerance:
            same = np.isclose(found.astype(complex), right.astype(complex), tolerance, 0)
        else:
            same = found == right
        different += len(found) - int(np.count_nonzero(same))
    return different
