"""Timed and checked batches of in-place all-reduces, of float32 unless the form is "bfloat16"."""

import math
import time

import numpy as np

from ranks import bare, libraries

# Every call in place multiplies the values by the rank count. They start as small integers times
# SMALLEST and are reset before they have doubled DOUBLINGS times, so they are never denormal or
# infinite. With a power of two for the rank count, the end result is exact and counts the calls.
# The sum of two ranks' integers also fits bfloat16.
SMALLEST = 2.0**-120
DOUBLINGS = 220
PERIOD = 1021  # A prime, so that a misplaced chunk or slice shows.


def most_calls(ranks: int) -> int:
    """The longest batch that leaves room for its warm-up."""
    return int(DOUBLINGS / math.log2(max(ranks, 2)) / 1.1)


def connect(rank: int, name: str, *arguments: str) -> libraries.Library:
    return {
        "mpi": libraries.Mpi,
        "oneccl": libraries.OneCcl,
        "gloo": lambda: libraries.TorchDistributed("gloo"),
        "plait": libraries.Plait,
        "plait-shared": libraries.PlaitShared,
        "plait-tensor": libraries.PlaitTensor,
        "plait-dist": lambda: libraries.TorchDistributed("plait"),
        "deepspeed": libraries.DeepSpeed,
        "bare": lambda: bare.Bare(rank, *arguments),
        "bare-shared": lambda: bare.BareShared(rank, *arguments),
    }[name]()


class Rank:
    def __init__(self, rank: int, size: int, *library: str) -> None:
        self.size = size
        self.library = connect(rank, *library)
        self.arrays: dict[int, np.ndarray] = {}
        inputs = [np.arange(1, PERIOD + 1) * (peer + 1) % 127 + 1.0 for peer in range(size)]
        self.input, self.sum = inputs[rank] * SMALLEST, sum(inputs) * SMALLEST

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """When each batch began and ended, in nanoseconds of the clock that all ranks share."""
        if nbytes not in self.arrays:
            self.arrays[nbytes] = self.library.empty(nbytes // 4)
        x = self.arrays[nbytes]
        if form == "bfloat16":
            import ml_dtypes  # An MPI's environment lacks it.

            x = x.view(ml_dtypes.bfloat16)
        rows, rest = (
            x[: x.size - x.size % PERIOD].reshape(-1, PERIOD),
            x[x.size - x.size % PERIOD :],
        )
        run, barrier, clock = self.library.loop(x, form), self.library.barrier, time.monotonic_ns
        warm_up = max(1, calls // 10)
        first = self.input.astype(x.dtype)
        last = (self.sum * float(self.size) ** (warm_up + calls - 1)).astype(x.dtype)

        spans = []
        for _ in range(batches):
            rows[:], rest[:] = first, first[: rest.size]
            barrier()
            run(warm_up)
            barrier()
            start = clock()
            run(calls)
            spans.append((start, clock()))
            barrier()  # Checking must not take a core or bandwidth from a rank that is being timed.
            if not ((rows == last).all() and (rest == last[: rest.size]).all()):
                raise AssertionError(f"wrong sum of {nbytes} bytes {form}")
        return spans

    def close(self) -> None:
        self.library.close()
