"""Timed all-reduces of random floats, out of place, checked against a fold over the ranks."""

import time
from functools import reduce
from itertools import repeat

import numpy as np

import plait
from plait.bench.dtypes import find_dtype, fraction_bits
from ranks.all_reduce import PERIOD


class Rank:
    """A form is the name of a type. With `exact` "1", a sum must have the fold's very bits."""

    def __init__(self, rank: int, size: int, exact: str) -> None:
        self.comm, self.exact = plait.init(), exact == "1"
        self.periods = np.random.default_rng(0).uniform(1, 2, (size, PERIOD))
        self.arrays: dict[tuple[int, str], tuple[np.ndarray, np.ndarray]] = {}

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """When each batch began and ended, in nanoseconds of the clock that all ranks share."""
        x, out = self._arrays(nbytes, form)
        all_reduce, spans = self.comm.all_reduce, []
        out.fill(0)
        for _ in range(batches):
            for _ in range(calls // 10):
                all_reduce(x, out=out)
            self.comm.barrier()
            start = time.monotonic_ns()
            for _ in repeat(None, calls):
                all_reduce(x, out=out)
            spans.append((start, time.monotonic_ns()))
            self.comm.barrier()
        self._check(out)
        return spans

    def once(self, nbytes: int, form: str) -> None:
        x, out = self._arrays(nbytes, form)
        self.comm.all_reduce(x, out=out)

    def _arrays(self, nbytes: int, form: str) -> tuple[np.ndarray, np.ndarray]:
        if (nbytes, form) not in self.arrays:
            period = self.periods[self.comm.rank].astype(find_dtype(form))
            x = np.resize(period, nbytes // period.itemsize)
            self.arrays[nbytes, form] = x, np.empty_like(x)
        return self.arrays[nbytes, form]

    def _check(self, out: np.ndarray) -> None:
        fold = reduce(np.add, self.periods.astype(out.dtype).astype(np.float32)).astype(out.dtype)
        expected = np.resize(fold.astype(np.float32), out.size)
        slack = 0 if self.exact else self.comm.size * 2.0 ** -fraction_bits(out.dtype)
        if not (abs(out.astype(np.float32) - expected) <= slack * expected).all():
            raise AssertionError(f"wrong sum of {out.nbytes} bytes of {out.dtype}")

    def close(self) -> None:
        self.comm.close()
