"""The section on how soon a fault is reported, and how long `shrink` takes.

Each time runs from the event to the last survivor's exception or return, and each target applies
to the worst of all trials.
"""

import random
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from statistics import median

from harness.jobs import Job, Launcher, direct
from harness.layouts import new_cluster, placed
from harness.report import Figure, Result

from plait.cli.sizes import size_name

SMALL, LARGE = 8, 16 << 20
ROUNDS, SILENT_ROUNDS = 5, 3
MISMATCHES = {"length": "one rank's length", "root": "every rank's root"}

# An empty value is the default. The timeout only bounds a trial that goes wrong.
COMMON = {"PLAIT_HEARTBEAT_TIMEOUT": "", "PLAIT_TIMEOUT": "60"}
TRANSPORTS = {
    "shm": {"PLAIT_TRANSPORT": "shm"},
    "tcp": {"PLAIT_TRANSPORT": "tcp"},
    "mixed": {},
    "fabric": {"PLAIT_TRANSPORT": "fabric", "FI_PROVIDER": "tcp"},
}

Times = list[dict[str, float]]  # What each rank noted.
Samples = dict[tuple[str, int, str], list[float]]  # Seconds, by layout, rank count and case.


@contextmanager
def start(layout: str, size: int) -> Iterator[Job]:
    """In "mixed" and "hosts", each half of the ranks shares memory."""
    halves = [2 * rank // size for rank in range(size)]
    with ExitStack() as stack:
        if layout == "hosts":
            cluster = stack.enter_context(new_cluster())
            hosts = [cluster.host(), cluster.host()]
            launchers = placed([hosts[half] for half in halves], COMMON)
        else:
            launchers = direct(size, COMMON | TRANSPORTS[layout])
        if layout == "mixed":
            launchers = [
                Launcher(each.command, each.environment | {"PLAIT_HOST_ID": str(half)})
                for each, half in zip(launchers, halves, strict=True)
            ]
        yield stack.enter_context(Job(f"{size} ranks on {layout}", size, ["faults"], launchers))


def trial(job: Job, name: str, argument: object, victim: int | None = None) -> Times:
    job.ask("begin", name, argument)
    time.sleep(random.uniform(0.02, 0.05))  # So that a kill lands anywhere in a call.
    times = job.ask("outcome", victim)
    job.ask("close")
    return times


def span(times: Times, first: str, last: str) -> float:
    """From the first rank to note one thing, to the last to note the other."""
    return max(t[last] for t in times if last in t) - min(t[first] for t in times if first in t)


def summarise(title: str, case: str, samples: Samples, targets: dict[str, float]) -> Result:
    """`targets` has seconds for the cases whose names end with each key."""
    result = Result(title, ["Layout", "Ranks", case, "Trials", "Median, ms", "Worst, ms"], [])
    for key, seconds in samples.items():
        result.rows.append([*key, len(seconds), 1e3 * median(seconds), 1e3 * max(seconds)])
        result.samples[", ".join(map(str, key))] = seconds
    for ending, target in targets.items():
        worst = max((row for row in result.rows if row[2].endswith(ending)), key=lambda r: r[-1])
        name = f"{title}, at the worst: {worst[0]}, {worst[1]} ranks, {worst[2]}"
        result.figures.append(Figure(name, worst[-1] / 1e3, "under", target, "s"))
    return result


def mismatch(count: int | None) -> Result:
    """Another length shows in a header. With other roots, ranks wait on different connections."""
    samples: Samples = {}
    for layout, size in product(["shm", "tcp"], [2, 8]):
        with start(layout, size) as job:
            for how, case in MISMATCHES.items():
                trials = [trial(job, "mismatch", how) for _ in range(count or ROUNDS)]
                samples[layout, size, case] = [span(t, "called", "raised") for t in trials]
    return summarise("A mismatch", "What differs", samples, dict.fromkeys(MISMATCHES, 1.0))


def kill(count: int | None) -> Result:
    samples: Samples = {}
    for layout, size in product(TRANSPORTS, [2, 4, 8]):
        if (layout, size) == ("mixed", 2):  # That is "tcp".
            continue
        with start(layout, size) as job:
            for nbytes in (SMALL, LARGE):
                trials = [trial(job, "loss", nbytes, n % size) for n in range(count or ROUNDS)]
                seconds = [span(times, "killed", "raised") for times in trials]
                samples[layout, size, size_name(nbytes)] = seconds
    return summarise("A killed rank", "All-reduce of", samples, {"": 0.1})


def silence(count: int | None) -> Result:
    """The time includes that of the command that cuts the link."""
    seconds, nbytes = [], 1 << 20
    for _ in range(count or SILENT_ROUNDS):
        with new_cluster() as cluster:
            here, there = cluster.host(), cluster.host()
            launchers = placed([here, here, there, there], COMMON)
            with Job("4 ranks on hosts", 4, ["faults"], launchers) as job:
                job.ask("begin", "loss", nbytes)
                time.sleep(random.uniform(0.1, 0.5))
                cut = {"cut": time.monotonic()}
                cluster.unplugging(there)()
                seconds.append(span([cut, *job.ask("outcome")], "cut", "raised"))
    samples = {("hosts", 4, size_name(nbytes)): seconds}
    return summarise("An unresponsive host", "All-reduce of", samples, {"": 10.0})


def shrink(count: int | None) -> Result:
    """The first all-reduce opens connections and makes plans, which `shrink` leaves for later."""
    samples: Samples = {}
    for layout in ("shm", "tcp", "hosts"):
        with start(layout, 8) as job:
            trials = [trial(job, "shrink", 1 << 20, victim=0) for _ in range(count or ROUNDS)]
        samples[layout, 8, "shrink"] = [span(t, "called", "shrunk") for t in trials]
        samples[layout, 8, "first all-reduce"] = [span(t, "shrunk", "summed") for t in trials]
    return summarise("Going on without rank 0", "Step", samples, {"shrink": 1.0, "reduce": 1.0})


def faults(options: Namespace) -> list[Result]:
    return [part(options.rounds) for part in (mismatch, kill, silence, shrink)]
