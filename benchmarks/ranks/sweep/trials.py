"""What a case of the sweep is, and the rank that times and checks it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import repeat
from typing import Any

import numpy as np

from ranks import libraries
from ranks.all_reduce import PERIOD, SMALLEST

ROOT = 0
UNSIZED = (0,)  # The sizes of a case that has no length to vary.
SHORT, MEDIUM, LONG, LONGEST = 4_092, 120_012, 1_000_012, 15_000_012  # Odd numbers of float32s.

Call = Callable[[], Any]


@dataclass(frozen=True)
class Check:
    """`is_right` gets what a call returned, directly after `reset`."""

    is_right: Callable[[Any], bool]
    reset: Call | None = None


@dataclass(frozen=True)
class Trial:
    """One case at one size: Plait's call, and each way to write it with the other library."""

    plait: Call
    check: Check
    peer: Mapping[str, Call] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """A case without sizes is only timed as another's `plain` or `less`."""

    prepare: Callable[[Any, int], Trial]  # Of a rank and a size.
    sizes: Sequence[int] = ()
    group: str = ""  # The cases of a group share their figures.
    plain: str = ""  # The case that is Plait's simplest way to do as much.
    less: str = ""  # The case whose time, in the same processes, is subtracted.


def same(a: object, b: object) -> bool:
    if isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(b, dict):
        return list(a) == list(b) and same(list(a.values()), list(b.values()))
    if isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b)


def returns(expected: object) -> Check:
    return Check(lambda result: same(result, expected))


def writes(out: np.ndarray, expected: np.ndarray, first: np.ndarray | int = 0) -> Check:
    return Check(lambda _: same(out, expected), lambda: np.copyto(out, first))


def values(rank: int, count: int) -> np.ndarray:
    """A rank's input. Sums are exact, and stay finite through a batch of calls in place."""
    period = (np.arange(1, PERIOD + 1) * (rank + 1) % 509 + 1.0) * SMALLEST
    return np.resize(period.astype(np.float32), count)


def total(count: int) -> np.ndarray:
    return values(0, count) + values(1, count)


class Rank:
    """One of two ranks. A form is a case's name, and for a peer a slash and one of its ways.

    Plait's ranks have `comm`, and an MPI's `mpi` and `world`. The others are None, so a case may
    name both libraries in its calls, but must use neither while it prepares them.
    """

    def __init__(self, cases: Mapping[str, Case], rank: int, size: int, library: str) -> None:
        self.cases, self.rank, self.other, self.is_root = cases, rank, 1 - rank, rank == ROOT
        self.library = self.connect(library)
        self.comm = getattr(self.library, "comm", None)
        self.mpi = getattr(self.library, "mpi", None)
        self.world = self.mpi and self.mpi.COMM_WORLD
        self.in_place = self.mpi and self.mpi.IN_PLACE
        self.wait_all = self.mpi.Request.Waitall if self.mpi else import_module("plait").wait_all
        self.trials: dict[tuple[str, int], Trial] = {}

    def connect(self, library: str) -> libraries.Library:
        return {"plait": libraries.Plait, "mpi": libraries.Mpi}[library]()

    def empty(self, count: int) -> np.ndarray:
        return self.library.empty(count)

    def input(self, count: int) -> np.ndarray:
        x = self.empty(count)
        x[:] = values(self.rank, count)
        return x

    def summand(self, count: int) -> tuple[np.ndarray, Check]:
        """An array to sum in place."""
        x = self.empty(count)
        return x, writes(x, total(count), values(self.rank, count))

    def typed(self, x: np.ndarray, *layout: object) -> list | None:
        """mpi4py's description of a buffer, which saves it from finding the type at each call."""
        return self.mpi and [x, *layout, self.mpi.FLOAT]

    def round_trip(self, send: Call, receive: Call) -> Call:
        """The root sends first. The call returns what this rank received."""
        return (lambda: (send(), receive())[1]) if self.is_root else lambda: (receive(), send())[0]

    def trial(self, name: str, nbytes: int) -> Trial:
        if (name, nbytes) not in self.trials:
            self.trials[name, nbytes] = self.cases[name].prepare(self, nbytes)
        return self.trials[name, nbytes]

    def ways(self, nbytes: int, name: str) -> list[str]:
        return list(self.trial(name, nbytes).peer)

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """As for all-reduce. One checked call comes first."""
        name, _, way = form.partition("/")
        trial = self.trial(name, nbytes)
        call, reset = trial.peer[way] if way else trial.plait, trial.check.reset
        if reset:
            reset()
        if not trial.check.is_right(call()):
            raise AssertionError(f"wrong result of {form} at a size of {nbytes}")
        barrier, spans = self.library.barrier, []
        for _ in range(batches):
            if reset:
                reset()
            for _ in range(max(calls > 1, calls // 10)):
                call()
            barrier()
            start = time.monotonic_ns()
            for _ in repeat(None, calls):
                call()
            spans.append((start, time.monotonic_ns()))
            barrier()
        return spans

    def close(self) -> None:
        self.trials.clear()
        self.library.close()
