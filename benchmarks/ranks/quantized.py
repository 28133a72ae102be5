"""All-reduces of normal data in each precision: their time, and their error."""

import time

import numpy as np

import plait
from plait.bench.dtypes import find_dtype

PERIOD = 65521  # A prime, so that a misplaced chunk or slice shows.
MAX_ERROR = 0.05


def relative_error(result: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact))


class Rank:
    """A form is a type and a precision, with a space between."""

    def __init__(self, rank: int, size: int) -> None:
        self.comm = plait.init()
        self.periods = np.random.default_rng(0).standard_normal((size, PERIOD))
        self.arrays: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """When each batch began and ended, in nanoseconds of the clock that all ranks share."""
        name, precision = form.split()
        periods = self.periods.astype(find_dtype(name))
        if (nbytes, name) not in self.arrays:
            x = np.resize(periods[self.comm.rank], nbytes // periods.itemsize)
            self.arrays[nbytes, name] = x, np.empty_like(x)
        x, out = self.arrays[nbytes, name]
        out.fill(0)
        spans = []
        for _ in range(batches):
            self.comm.barrier()
            start = time.monotonic_ns()
            for _ in range(calls):
                self.comm.all_reduce(x, out=out, precision=precision)
            spans.append((start, time.monotonic_ns()))
            self.comm.barrier()
        exact = periods.astype(np.float64).sum(axis=0)
        for first in range(0, out.size - PERIOD, PERIOD):
            if not relative_error(out[first : first + PERIOD], exact) < MAX_ERROR:
                raise AssertionError(f"wrong sum of {nbytes} bytes of {form}")
        return spans

    def error(self, precision: str, scale: float) -> float:
        terms = (self.periods * scale).astype(np.float32)
        result = self.comm.all_reduce(terms[self.comm.rank].copy(), precision=precision)
        return relative_error(result, terms.astype(np.float64).sum(axis=0))

    def close(self) -> None:
        self.comm.close()
