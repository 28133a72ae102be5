"""Time a collective for several contenders, taking turns in bursts of a few milliseconds.

On a virtual machine the distance between two cores changes within seconds, and every time with it.
So all contenders' jobs stay alive, a round gives each one burst at a size, and contenders are
compared within a round before any median is taken.
"""

import random
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from ranks import bare
from ranks.all_reduce import most_calls

from harness import peers
from harness.jobs import Job
from harness.peers import MPI
from plait._util import memfd

PLAIT = ["plait", "plait-shared", "plait-tensor", "plait-dist"]
BARE = ["bare", "bare-shared"]
CONTENDERS = ["gloo", *MPI, *PLAIT, *BARE]

BURST = 5000.0  # Microseconds of timed calls in a burst, unless FEWEST_CALLS take longer.
FEWEST_CALLS = 3
MAX_BATCHES = 20
HOPELESS = 2.0  # Times the fastest alternative's time. Drift alone explains less.


@dataclass
class Series:
    """One contender at one size: microseconds a call, for each round."""

    job: Job
    nbytes: int
    form: str
    calls: int = 1
    batches: int = 1
    rounds: list[float] = field(default_factory=list)
    fewest_calls: int = FEWEST_CALLS

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def burst(self) -> float:
        """A batch lasts from its first rank's start to its last rank's end."""
        by_rank = self.job.ask("burst", self.nbytes, self.form, self.calls, self.batches)
        nanoseconds = sum(
            max(end for _, end in spans) - min(start for start, _ in spans)
            for spans in zip(*by_rank, strict=True)
        )
        return nanoseconds / 1e3 / (self.calls * self.batches)

    def calibrate(self, tries: int = 3) -> float:
        """Size the bursts, and return the least time seen.

        These bursts also pay for first use: plans, connections and page faults.
        """
        times = []
        for _ in range(tries):
            times.append(self.burst())
            wanted = int(BURST / times[-1])
            self.calls = max(self.fewest_calls, min(wanted, most_calls(len(self.job.links))))
            self.batches = max(1, min(wanted // self.calls, MAX_BATCHES))
            if len(times) > 1 and times[-1] > BURST:  # The burst can get no shorter.
                break
        return min(times)


def paired(combine: Callable[[float, float], float], a: Series, b: Series) -> float:
    return statistics.median(map(combine, a.rounds, b.rounds))


def promising(entrants: list[Series]) -> list[Series]:
    """Calibrate alternatives of which only the fastest counts, and drop the hopeless ones."""
    times = [each.calibrate() for each in entrants]
    return [s for s, time in zip(entrants, times, strict=True) if time <= HOPELESS * min(times)]


def with_bare_loop(name: str, ranks: int, program: list[str]) -> Job:
    """The program's last two arguments are the loop's library and its memory."""
    with tempfile.TemporaryDirectory() as folder, open(memfd.create(name), "rb") as memory:
        loop = [str(bare.build(Path(folder))), str(memory.fileno())]
        return Job(name, ranks, program + loop, inherit=[memory.fileno()])


def start(name: str, ranks: int, program: str = "all_reduce", *more: str) -> Job:
    if name in (*MPI, "oneccl"):
        launcher = peers.launcher(name, ranks, oversubscribed=ranks > 2)
        return Job(name, ranks, [program, "mpi" if name in MPI else name, *more], [launcher])
    if name in BARE:
        return with_bare_loop(name, ranks, [program, name])
    return Job(name, ranks, [program, name, *more])


def forms(name: str, nbytes: int) -> list[str]:
    return {"bare": bare.forms(nbytes), "bare-shared": ["shared"]}.get(name, [""])


def take_turns(groups: list[list[Series]], rounds: int, calibrate: bool = True) -> None:
    """The series of a group are compared with each other, so their bursts are adjacent."""
    for group in groups if calibrate else []:
        for series in group:
            series.calibrate()
    order = random.Random(0)  # So that nobody always inherits the same neighbour's caches.
    for _ in range(rounds):
        for group in groups:
            for series in order.sample(group, len(group)):
                series.rounds.append(series.burst())


def fastest(group: list[Series]) -> dict[str, Series]:
    """Each contender's fastest series."""
    return {
        name: min((s for s in group if s.job.name == name), key=lambda s: s.median)
        for name in dict.fromkeys(s.job.name for s in group)
    }


def measure(
    names: list[str],
    ranks: int,
    sizes: list[int],
    rounds: int,
    start: Callable[[str, int], Job] = start,
) -> dict[int, dict[str, Series]]:
    """Each contender's series at each size; for the bare loop, that of its fastest form."""
    with ExitStack() as stack:
        jobs = [stack.enter_context(start(name, ranks)) for name in names]
        entrants = {
            nbytes: [Series(job, nbytes, form) for job in jobs for form in forms(job.name, nbytes)]
            for nbytes in sizes
        }
        take_turns(list(entrants.values()), rounds)
    return {nbytes: fastest(group) for nbytes, group in entrants.items()}
