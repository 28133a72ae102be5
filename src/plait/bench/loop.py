"""The measuring loop."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.bench.lossy import Bounded, Normal
from plait.bench.sweep import Case, Sweep
from plait.bench.trial import Memory, Trial
from plait.bench.values import Values

if TYPE_CHECKING:
    from plait.runtime.communicator import Communicator


@dataclass(frozen=True)
class Timing:
    """`seconds` for one call is the ranks' mean; bandwidths are in GB/s.

    `wrong` counts elements over all ranks and checks, and is None if nothing was checked.
    `error`, for a case with a precision, is the relative RMS error of all ranks' results on normal
    data. It is None where that is no number, as for an empty array.
    """

    seconds: float
    algbw: float
    busbw: float
    wrong: int | None
    error: float | None = None


@dataclass(frozen=True)
class Row:
    """A timing is None where the collective has no such form."""

    case: Case
    out_of_place: Timing | None
    in_place: Timing | None

    @property
    def timings(self) -> list[Timing]:
        return [timing for timing in (self.out_of_place, self.in_place) if timing is not None]


def measure(comm: "Communicator", sweep: Sweep) -> Iterator[Row]:
    """Every rank must take every row, and all get the same ones."""
    cases = sweep.cases(comm.size, comm.internal.settings)
    size = max(case.size for case in cases)
    check_memory(size, comm.local_size)
    empty = comm.empty if sweep.shared else np.empty
    return _rows(comm, sweep, cases, (empty(size, np.uint8), empty(size, np.uint8)))


def exchange(comm: "Communicator", name: str, value: object) -> Any:
    """Every rank's value. Importing this package must not need the engine."""
    from plait.runtime import objects

    return objects.exchange(comm, name, value)


def check_memory(size: int, local_ranks: int) -> None:
    """Linux would grant the arrays, and kill a process of its choice once they were written."""
    needed = 2 * size * local_ranks
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise ValueError(
            f"the arrays need {needed / 2**30:,.1f} GiB, and this host has "
            f"{installed / 2**30:,.1f} GiB: lower the last size"
        )


def _rows(comm: "Communicator", sweep: Sweep, cases: list[Case], memory: Memory) -> Iterator[Row]:
    # New values for every check, so that data left over from an earlier call can't pass for right.
    seeds = itertools.count()

    def run(case: Case, in_place: bool) -> Timing:
        trial = Trial(comm, sweep, case, memory, in_place)
        trial.prepare(_values(case, comm.size, next(seeds)))
        if case.precision and in_place and (sweep.collective, case.op) == ("all_reduce", "sum"):
            # Sums of sums would overflow, and what is not finite takes longer to quantize.
            memory[0][: case.size] = 0
        seconds, wrong = _time(comm, sweep, trial), 0
        for seed in itertools.islice(seeds, sweep.checks):
            values = _values(case, comm.size, seed)
            trial.prepare(values)
            trial.call()
            wrong += trial.count_wrong(values)
        # Not `all_reduce`: a broken one must not be the one to add up its own errors.
        times, wrongs = zip(*exchange(comm, "bench", (seconds, int(wrong))), strict=True)
        seconds = sum(times) / comm.size
        algbw = case.size / seconds / 1e9
        busbw = algbw * sweep.subject.bus_factor(comm.size)
        error = _error(comm, case, trial) if case.precision else None
        return Timing(seconds, algbw, busbw, sum(wrongs) if sweep.checks else None, error)

    for case in cases:
        yield Row(
            case,
            run(case, in_place=False) if sweep.subject.out_of_place else None,
            run(case, in_place=True) if sweep.subject.in_place else None,
        )


def _values(case: Case, ranks: int, seed: int) -> Values:
    if case.precision:
        return Bounded(case.dtype, case.op, ranks, seed, case.precision)
    return Values(case.dtype, case.op, ranks, seed)


def _error(comm: "Communicator", case: Case, trial: Trial) -> float | None:
    values = Normal(case.dtype, case.op, comm.size, seed=0)
    trial.prepare(values)
    trial.call()
    blocks = itertools.chain(*exchange(comm, "bench", trial.squares(values)))
    errors, exact = map(sum, zip(*blocks, strict=True))
    return math.sqrt(errors / exact) if exact and math.isfinite(errors) else None


def _time(comm: "Communicator", sweep: Sweep, trial: Trial) -> float:
    call = trial.call
    for _ in range(sweep.warmups):
        call()
    # The first barrier wakes ranks that slept as they waited, so that all leave the second at once.
    comm.barrier()
    comm.barrier()
    began = time.perf_counter()
    for _ in range(sweep.iterations):
        call()
    return (time.perf_counter() - began) / sweep.iterations
