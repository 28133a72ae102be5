"""Inputs for calls in low precision: one kind to check results, another to measure their error.

Like those of `values`, they repeat a pattern that every rank can make for any other.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.bench.dtypes import fraction_bits
from plait.bench.values import PERIOD, Values

# The most that one quantisation moves a value: a share of itself, and of its block's largest.
# Both are half a step. FP8's second is for subnormal codes, under a scale of up to largest / 224;
# int8's scale is the largest rounded up to bfloat16.
_STEPS = {
    "fp8": (2.0**-4, 2.0**-10 / 224),
    "int8": (0.0, (1 + 2.0**-7) / 254),
    "bf16": (2.0**-8, 0.0),
}
_SECOND_ORDER = 1.1  # The second quantisation also scales the first one's error.
_MAX_TERMS = 3


class _Real(Values):
    """Fractions, whose exact result is that of the inputs as the type holds them, in float64."""

    def _terms(self, ranks: Sequence[int], start: int) -> Iterator[NDArray[np.float64]]:
        for rank in ranks:
            yield self._result([rank], start, reduced=False).astype(np.float64)

    def _divisor(self, ranks: Sequence[int]) -> int:
        return len(ranks) if self._op == "avg" else 1

    def _exact(self, ranks: Sequence[int], start: int) -> NDArray[np.float64]:
        return sum(self._terms(ranks, start), np.zeros(PERIOD)) / self._divisor(ranks)

    def poison(self, block: NDArray[Any], ranks: Sequence[int], start: int) -> None:
        block[:] = math.nan


class Bounded(_Real):
    """Magnitudes from 1 to 2, of which at most three meet in a sum: ranks take turns.

    Zeros travel and add exactly. So at any rank count, the worst error is less than one term.
    """

    def __init__(
        self, dtype: np.dtype[Any], op: str | None, ranks: int, seed: int, precision: str
    ) -> None:
        super().__init__(dtype, op, ranks, seed)
        self._precision = precision

    def count_wrong(self, block: NDArray[Any], ranks: Sequence[int], start: int) -> int:
        """How many elements are further from the exact result than any right call leaves them."""
        bound = self._bound(ranks, start)
        return len(block) - sum(
            int(np.count_nonzero(abs(errors) <= bound[: len(errors)]))
            for errors in _errors(block, self._exact(ranks, start))
        )

    def _bound(self, ranks: Sequence[int], start: int) -> NDArray[np.float64]:
        """Each term is quantized once, alone or in a partial sum, and then the result is."""
        magnitude = sum(map(np.abs, self._terms(ranks, start)), np.zeros(PERIOD))
        terms = min(len(ranks), _MAX_TERMS)
        of_itself, of_largest = _STEPS[self._precision]
        quantizing = 2 * of_itself * magnitude + (terms + 1) * of_largest * magnitude.max()
        # To the array's type: after each addition, each of two widenings, and a division.
        rounding = (terms + 3) * 2.0 ** -(fraction_bits(self._dtype) + 1) * magnitude
        return np.asarray((_SECOND_ORDER * quantizing + rounding) / self._divisor(ranks))

    def _pattern(self, rank: int) -> NDArray[Any]:
        pattern = np.random.default_rng((self._seed, rank)).uniform(-1, 1, PERIOD)
        pattern += np.copysign(1, pattern)
        if self._op:
            pattern[(np.arange(PERIOD) + rank) % self._ranks >= _MAX_TERMS] = 0
        return pattern


class Normal(_Real):
    """Standard normal values on every rank."""

    def squares(self, block: NDArray[Any], ranks: Sequence[int], start: int) -> tuple[float, float]:
        """The sums of the squares of the block's errors, and of its exact values."""
        exact = self._exact(ranks, start)
        periods, rest = divmod(len(block), PERIOD)
        return (
            sum(float(np.square(errors).sum()) for errors in _errors(block, exact)),
            float(periods * np.square(exact).sum() + np.square(exact[:rest]).sum()),
        )

    def _pattern(self, rank: int) -> NDArray[Any]:
        return np.random.default_rng((self._seed, rank)).standard_normal(PERIOD)


def _errors(block: NDArray[Any], exact: NDArray[np.float64]) -> Iterator[NDArray[np.float64]]:
    for start in range(0, len(block), PERIOD):
        yield block[start : start + PERIOD].astype(np.float64) - exact[: len(block) - start]
