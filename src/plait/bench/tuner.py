"""Time every way to run a collective on a job's own ranks: what `plait tune` does.

Machines drift, so choices are compared within a round, and the rounds of one length are spread over
the whole run. Each round drops the choices that are clearly behind.
"""

import math
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import median, median_low
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.bench.loop import check_memory, exchange
from plait.errors import PlaitError
from plait.language.collectives import COLLECTIVES, REDUCTIONS
from plait.planner.candidates import Candidate, Choice, Flat
from plait.planner.choice import find_candidates, ranked_candidates
from plait.planner.spec import Constraints
from plait.planner.targets.cpu import Cpu
from plait.planner.tuning import Timings, layout_of, read_table, table_path, update_table
from plait.topology import discovery

if TYPE_CHECKING:
    from plait.runtime.communicator import Communicator

# After each round, a choice stays if it is within this factor of the best, and among so many.
_HEATS = ((math.inf, 999), (1.6, 16), *[(1.35, 8)] * 2, *[(1.2, 5)] * 4, *[(1.1, 3)] * 5)
_BURST_SECONDS = 1.5e-3
_SLOW_SECONDS = 4e-3  # From here on bandwidth decides, so a choice that is behind stays behind.
_LONGEST_SECONDS = 0.1  # Longer blocks are not measured.
_SECONDS_A_LENGTH = 4.0  # No further round is begun after this, but for the first few.
_FEWEST_ROUNDS = 3

Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Finding:
    """For one length: the fastest choice, and what the cost model would have taken."""

    collective: str
    nbytes: int
    choice: str
    seconds: float
    untuned: str
    untuned_seconds: float


def tune(
    comm: "Communicator",
    collectives: Iterable[str] = tuple(COLLECTIVES),
    *,
    max_bytes: int = 64 << 20,
    path: Path | str | None = None,
    progress: Progress = lambda collective, done: None,
) -> list[Finding]:
    """Measure on all ranks together, and store the times in rank 0's table for later jobs.

    `max_bytes` bounds the larger array of a call. `path` stands for PLAIT_TUNING. `progress` is
    told what share of a collective is done.
    """
    names = list(dict.fromkeys(collectives))
    check_request(names, comm.size, max_bytes)
    check_memory(max_bytes, comm.local_size)
    file = table_path(str(path or comm.internal.settings.tuning))
    _on_first_rank(comm, lambda: check_table(file))  # Before the work, which would be lost.
    memory = [np.full(max_bytes // 4, 0, np.float32) for _ in range(2)]
    layout, findings = layout_of(comm.internal.topology, discovery.processor()), []

    def store(timings: dict[str, Timings]) -> None:
        update_table(check_table(file), layout, timings)

    for name in names:
        contest = _Contest(comm, name, memory)
        contest.run(partial(progress, name))
        _on_first_rank(comm, partial(store, {name: contest.timings()}))
        findings += contest.findings()
    return findings


def check_request(collectives: list[str], ranks: int, max_bytes: int) -> None:
    for name in collectives:
        if name not in COLLECTIVES:
            raise ValueError(f"unknown collective {name!r}: choose from {', '.join(COLLECTIVES)}")
    if ranks < 2:
        raise ValueError(
            "one rank has nothing to tune: give --ranks 2 or more, or run it under a launcher"
        )
    if max_bytes < 16 * ranks:
        raise ValueError(
            f"{ranks} ranks need arrays of at least {16 * ranks} bytes, not {max_bytes}"
        )


def check_table(path: Path | None) -> Path:
    if path is None:
        raise ValueError("PLAIT_TUNING is off, so there is no table to write")
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
    if path.exists():
        read_table(path)
    path.touch()
    return path


def _on_first_rank(comm: "Communicator", action: Callable[[], object]) -> None:
    try:
        if comm.rank == 0:
            action()
    except (OSError, ValueError) as error:
        exchange(comm, "tune", str(error))
        raise
    if problem := exchange(comm, "tune", None)[0]:
        raise PlaitError(f"rank 0 cannot store the table: {problem}")


def _essence(candidate: Candidate) -> object:
    if isinstance(candidate, Flat):
        schedule = candidate.source.schedule
        return schedule.lanes, schedule.collective, *candidate.choice[1:]
    return candidate.choice


@dataclass
class _Heat:
    """The choices at one length. Times are seconds a call, one for each round that it ran in."""

    block_bytes: int
    calls: int
    running: list[Choice]
    favourite: Choice  # The model's, which runs to the end.
    times: dict[Choice, list[float]] = field(default_factory=dict)
    spent: float = 0.0

    def standing(self) -> dict[Choice, float]:
        """Each choice's time, by its ratio to those that are still running in the same rounds.

        A disturbance only ever adds time, so of two rounds the better one counts.
        """
        pace = [*map(median, zip(*(self.times[each] for each in self.running), strict=True))]
        return {
            choice: median(pace) * median_low(t / p for t, p in zip(times, pace, strict=False))
            for choice, times in self.times.items()
        }

    def eliminate(self, factor: float, most: int) -> None:
        standing = self.standing()
        order = sorted(self.running, key=standing.__getitem__)
        ahead = [each for each in order[:most] if standing[each] <= factor * standing[order[0]]]
        self.running = sorted({*ahead, self.favourite})


class _Contest:
    """Every rank gets the same times, and so takes the same decisions."""

    def __init__(self, comm: "Communicator", collective: str, memory: list[Any]) -> None:
        self._comm = comm
        self._collective = collective
        self._memory = memory
        # A table outlasts the settings of the job that made it, so none narrows the field.
        constraints = Constraints(threads=comm.internal.planning.threads)
        call = collective, comm.internal.topology, 0
        found = find_candidates(*call, constraints, Cpu())
        self._model = partial(ranked_candidates, *call, constraints, target=Cpu())
        contract = COLLECTIVES[collective](comm.size)
        if comm.internal.settings.reproducible and isinstance(contract, REDUCTIONS):
            ordered = replace(constraints, in_rank_order=True)
            found = [*found, *find_candidates(*call, ordered, Cpu())]
        # Among few ranks several algorithms come to one schedule, and the first stands for all.
        firsts: dict[object, Choice] = {}
        self._twins = {
            each.choice: firsts.setdefault(_essence(each), each.choice) for each in found
        }
        self._blocks = len(contract.input_blocks(0)), len(contract.output_blocks(0))
        self._heats: list[_Heat] = []
        self._order = random.Random(0)

    def run(self, progress: Callable[[float], None]) -> None:
        longest = self._memory[0].nbytes // max(self._blocks)
        lengths = [1 << power for power in range(4, longest.bit_length())]
        entrants = list(dict.fromkeys(self._twins.values()))
        for choice in entrants:  # Plans are made and connections opened.
            self._call(lengths[0], choice)()
        # Ranks that share a core take turns, and a burst must span several.
        burst = _BURST_SECONDS * min(self._comm.internal.topology.crowding, 2) ** 2
        for number, length in enumerate(lengths):
            progress(number / len(lengths) / 2)
            favourite = self._twins[self._model(length)[0].candidate.choice]
            pace = min(self._measure(length, [favourite] * 2, 2))
            pace = min(pace, *self._measure(length, [favourite], math.ceil(burst / pace / 4)))
            calls = math.ceil(burst / pace)
            heat = _Heat(length, calls, sorted({*entrants, favourite}), favourite)
            self._heats.append(heat)
            self._round(heat, *_HEATS[0])
            standing = heat.standing()
            if (best := min(standing.values())) > _LONGEST_SECONDS:
                break
            if best > _SLOW_SECONDS:
                entrants = [each for each in entrants if standing[each] < 2.5 * best]
        for number, rule in enumerate(_HEATS[1:], 1):
            progress(0.5 + number / len(_HEATS) / 2)
            for heat in self._heats:
                if number < _FEWEST_ROUNDS or heat.spent < _SECONDS_A_LENGTH:
                    self._round(heat, *rule)
        progress(1.0)

    def _round(self, heat: _Heat, factor: float, most: int) -> None:
        if heat.times and len(heat.running) == 1:
            return
        order = self._order.sample(heat.running, len(heat.running))
        times = self._measure(heat.block_bytes, order, heat.calls)
        heat.spent += bool(heat.times) * heat.calls * sum(times)
        for choice, seconds in zip(order, times, strict=True):
            heat.times.setdefault(choice, []).append(seconds)
        heat.eliminate(factor, most)

    def _measure(self, block_bytes: int, choices: list[Choice], calls: int) -> list[float]:
        """Seconds a call, from the first rank's start to the last one's end.

        A rank's own time would not do: one that starts late finds its messages waiting.
        """
        seconds = np.empty(len(choices))
        for index, choice in enumerate(choices):
            call = self._call(block_bytes, choice)
            for _ in range(calls // 8 + 1):
                call()
            self._comm.barrier()
            began = time.perf_counter()
            for _ in repeat(None, calls):
                call()
            self._comm.barrier()
            seconds[index] = (time.perf_counter() - began) / calls
        return list(self._comm.all_reduce(seconds, "max").tolist())

    def _call(self, block_bytes: int, choice: Choice) -> Callable[[], object]:
        x, out = (
            m[: n * block_bytes // 4] for m, n in zip(self._memory, self._blocks, strict=True)
        )
        method = getattr(self._comm, self._collective)
        if self._collective in ("all_reduce", "reduce", "broadcast"):
            return lambda: method(x, algorithm=choice)
        return lambda: method(x, out=out, algorithm=choice)

    def timings(self) -> Timings:
        standings = [heat.standing() for heat in self._heats]
        times = {
            str(choice): [
                float(f"{at[twin] * 1e6:.4g}") if twin in at else None for at in standings
            ]
            for choice, twin in self._twins.items()
        }
        return Timings([heat.block_bytes for heat in self._heats], times)

    def findings(self) -> list[Finding]:
        found = []
        for heat in self._heats:
            standing, nbytes = heat.standing(), heat.block_bytes * max(self._blocks)
            best = min(standing, key=standing.__getitem__)
            times = standing[best], str(heat.favourite), standing[heat.favourite]
            found.append(Finding(self._collective, nbytes, str(best), *times))
        return found
