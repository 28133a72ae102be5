"""Measure the CPU engine on 2 to 16 ranks with a core each, beside Gloo and the machine's MPI.

    python benchmarks/scaling.py --out results
    python benchmarks/scaling.py --out results --ranks 4 --oversubscribe --sizes 1K --rounds 1

It installs nothing, and needs no network. It writes scaling.json and scaling.txt after every round.
The exit status is 2 if a job fails, gives a wrong value, or has no time left for a case.
benchmarks/README.md describes the method.
"""

import argparse
import json
import os
import platform
import random
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from io import StringIO
from operator import truediv
from pathlib import Path
from statistics import geometric_mean
from typing import Self

from harness import command, peers
from harness.interleave import Series, paired
from harness.jobs import Job, JobError, Launcher, direct, separate_cores
from harness.peers import SystemMpi
from harness.report import cell, show_table
from rich.console import Console
from sections.speed import KIB, MIB

from plait._util.text import counted
from plait.cli.sizes import size_name

RANKS = [2, 4, 8, 16]
CONTENDERS = ["plait", "gloo", "mpi"]
ONE_THREAD = "plait, 1 thread"  # It joins them under --threads.
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
SIZES = [64, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 32 * MIB]  # The least has an element for each rank.

# In seconds. Ending three jobs that hang takes up to half a minute more, which makes under seven.
WHOLE_RUN = 360.0
START = {"plait": 30.0, "mpi": 30.0, "gloo": 60.0}  # PyTorch may come from a cold disk.
BURST = 25.0  # For one burst. A collective's first includes planning it.

# Gloo is measured without the plug-ins that PyTorch would load, and without waking a GPU.
PLAIN_TORCH = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "CUDA_VISIBLE_DEVICES": ""}
TCP = {"PLAIT_TRANSPORT": "tcp", **peers.over_tcp("lo")}  # Gloo has no other way.

Case = dict[str, Series]  # By contender.


@dataclass
class Report:
    """All that has been found so far."""

    folder: Path
    sizes: list[int]
    machine: dict[str, object]
    cases: dict[tuple[int, str, int], Case] = field(default_factory=dict)  # Ranks, name, bytes.
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def fail(self, ranks: int, problem: object) -> None:
        self.failures.append(f"{ranks} ranks: {problem}")
        print(self.failures[-1], file=sys.stderr, flush=True)
        self.save()

    def save(self) -> None:
        rows = [
            {
                "ranks": ranks,
                "collective": collective,
                "bytes": nbytes,
                "microseconds": {name: series.rounds for name, series in case.items()},
                "best peer / plait": gain(case),
            }
            for (ranks, collective, nbytes), case in self.cases.items()
        ]
        facts = {"machine": self.machine, "notes": self.notes, "failures": self.failures}
        for name, text in (
            ("scaling.json", json.dumps(facts | {"cases": rows}) + "\n"),
            ("scaling.txt", "\n".join([*self.failures, self.times(), self.summary()])),
        ):
            draft = self.folder / f"{name}.part"  # A kill must not leave half a file.
            draft.write_text(text, "utf-8")
            draft.replace(self.folder / name)

    def times(self) -> str:
        rows = [
            [collective, ranks, name, *(median(case, name) for case in line)]
            for (collective, ranks), line in self._lines().items()
            for name in sorted({name for case in line for name in case})
        ]
        columns = ["Collective", "Ranks", "Library", *map(size_name, self.sizes)]
        return table("Float32, µs a call", columns, rows)

    def summary(self) -> str:
        rows = []
        for (collective, ranks), line in self._lines().items():
            gains = [gain(case) for case in line]
            cells = [
                cell(median(case, "plait")) + (f" ({cell(ratio)})" if ratio else "")
                for case, ratio in zip(line, gains, strict=True)
            ]
            rows.append([collective, ranks, *cells, geometric_mean(gains) if all(gains) else None])
        columns = ["Collective", "Ranks", *map(size_name, self.sizes), "Mean ratio"]
        lines = [
            table("Plait's µs a call (the best peer's time over Plait's)", columns, rows),
            *self.notes,
            *(f"FAILED at {failure.partition(' Its output:')[0]}" for failure in self.failures),
            ", ".join(f"{key} {value}" for key, value in self.machine.items()),
        ]
        return "\n".join(lines) + "\n"

    def _lines(self) -> dict[tuple[str, int], list[Case]]:
        return {
            (collective, ranks): [self.cases.get((ranks, collective, n), {}) for n in self.sizes]
            for collective, ranks in sorted({(name, ranks) for ranks, name, _ in self.cases})
        }


def median(case: Case, name: str) -> float | None:
    return case[name].median if name in case else None


def gain(case: Case) -> float | None:
    """How many times as fast as the best peer Plait is."""
    if "plait" not in case:
        return None
    rivals = (series for name, series in case.items() if not name.startswith("plait"))
    return min((paired(truediv, rival, case["plait"]) for rival in rivals), default=None)


def table(title: str, columns: list[str], rows: list[list[object]]) -> str:
    text = StringIO()
    show_table(Console(file=text, width=200, force_terminal=False), title, columns, rows)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip()) + "\n"


class Contest:
    """The contenders' jobs at one rank count. One that fails is ended, and the others go on."""

    def __init__(self, ranks: int, report: Report, deadline: float, timeout: float) -> None:
        self.ranks, self.report, self.deadline, self.timeout = ranks, report, deadline, timeout
        self.jobs: list[Job] = []
        self.order = random.Random(0)  # So that nobody always inherits the same one's caches.

    def start(self, name: str, mpi: SystemMpi | None, over_tcp: bool, threads: int) -> None:
        cores, title = processors(), name
        settings = PLAIN_TORCH if name == "gloo" else {"PLAIT_THREADS": str(threads)}
        if name == ONE_THREAD:
            name, settings = "plait", {"PLAIT_THREADS": "1"}
        if name == "mpi" and mpi:
            launchers, title = [mpi.launcher(self.ranks, self.ranks > len(cores))], mpi.name
        else:
            launchers = direct(self.ranks, settings)
        if over_tcp:
            launchers = [Launcher(each.command, each.environment | TCP) for each in launchers]
        program, timeout = ["every", name], self._within_deadline(START[name])
        if not timeout:
            return self.report.fail(self.ranks, f"no time was left to start {title}")
        try:
            job = Job(title, self.ranks, program, launchers, (), cores, timeout, threads)
            self.jobs.append(job)
        except (JobError, OSError) as error:
            self.report.fail(self.ranks, error)

    def take_turns(self, collective: str, nbytes: int) -> None:
        """One burst of each, with its values checked."""
        case = self.report.cases.setdefault((self.ranks, collective, nbytes), {})
        for job in self.order.sample(self.jobs, len(self.jobs)):
            series = case.get(job.name) or Series(job, nbytes, collective)
            try:
                if not series.rounds:  # Gloo's calls are too long for the first use to mislead.
                    job.timeout = self._within_deadline(self.timeout)
                    series.calibrate(tries=1 if job.name == "gloo" else 3)
                job.timeout = self._within_deadline(self.timeout)
                series.rounds.append(series.burst())
                case[job.name] = series
            except JobError as error:
                self.jobs.remove(job)
                job.close(grace=0)
                self.report.fail(self.ranks, f"in {collective} of {size_name(nbytes)}, {error}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with ExitStack() as stack:
            for job in self.jobs:
                stack.callback(job.__exit__, kind)
            self.report.save()

    def _within_deadline(self, seconds: float) -> float:
        return max(0.0, min(seconds, self.deadline - time.monotonic()))


def measure(contest: Contest, options: argparse.Namespace, share: float) -> None:
    """Round after round over all cases, so that a slow machine loses rounds and not cases.

    Rounds after the first end with this rank count's `share` of the time that is left.
    """
    report, ranks, began = contest.report, contest.ranks, time.monotonic()
    last = contest.deadline - min(
        contest.timeout, options.seconds / 4
    )  # The last burst must fit too.
    until = began + share * (last - began)
    for done in range(options.rounds):
        for nbytes in options.sizes:
            for collective in options.collectives if contest.jobs else ():
                if done and time.monotonic() > until:
                    report.notes.append(f"{ranks} ranks had time for {counted(done, 'round')}.")
                    return
                if time.monotonic() > last:
                    report.fail(ranks, f"no time was left for {collective} of {size_name(nbytes)}")
                    return
                contest.take_turns(collective, nbytes)
            if not done:
                report.save()
        report.save()


def processors() -> list[int]:
    """Those that ranks are pinned to. Cores' second threads come last."""
    return list(dict.fromkeys([*separate_cores(), *sorted(os.sched_getaffinity(0))]))


def machine() -> dict[str, object]:
    facts: dict[str, object] = {
        "processor": command.hardware(),
        "cores": len(separate_cores()),
        "threads": len(processors()),
        "python": platform.python_version(),
    }
    for package in ("plait", "numpy", "torch"):
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def find_peers(
    wanted: list[str], over_tcp: bool, report: Report
) -> tuple[list[str], SystemMpi | None]:
    """A peer that is not installed is no failure."""
    names, mpi = list(wanted), None
    if "gloo" in names and not find_spec("torch"):
        names.remove("gloo")
        report.notes.append("Gloo is left out: PyTorch is not installed.")
    if "mpi" in names:
        try:
            mpi = SystemMpi.find(BURST)
            if over_tcp and mpi.name != "openmpi":
                raise JobError(f"--tcp needs Open MPI, and this is {mpi.version}")
            report.machine["mpi"] = mpi.version
        except JobError as reason:
            names.remove("mpi")
            report.notes.append(f"MPI is left out: {reason}.")
    return names, mpi


def rank_counts(text: str) -> list[int]:
    counts = sorted({int(word) for word in text.split(",")})
    if counts[0] < 2:
        raise argparse.ArgumentTypeError("a job needs at least 2 ranks")
    return counts


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FOLDER", help="for the two files of results")
    add("--ranks", type=rank_counts, help="such as 2,6; by default 2, 4, 8 and 16, up to the cores")
    add("--oversubscribe", action="store_true", help="allow more ranks than cores, to rehearse")
    add("--threads", type=command.rounds, default=1, help="cores and PLAIT_THREADS for each rank")
    add("--tcp", action="store_true", help="join the ranks by loopback TCP, as if each were a host")
    add(
        "--contenders",
        type=lambda text: text.split(","),
        default=CONTENDERS,
        help="of plait,gloo,mpi",
    )
    add(
        "--collectives", type=command.collectives, default=COLLECTIVES, help="such as reduce,gather"
    )
    add("--sizes", type=command.sizes, default=SIZES, help="in bytes, such as 64,1K,4M")
    add(
        "--rounds", type=command.rounds, default=11, help="turns for each contender, if time allows"
    )
    add("--seconds", type=float, default=WHOLE_RUN, help="the limit for the whole run")
    add("--timeout", type=float, default=BURST, help="the seconds that one burst may take")
    options, cores = parser.parse_args(), len(processors())
    if options.threads > cores:
        parser.error(f"--threads is {options.threads}, but there are {cores} cores")
    if unknown := [name for name in options.contenders if name not in CONTENDERS]:
        parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(CONTENDERS)}")
    if "send" in options.collectives:
        parser.error("send is measured on two ranks only, by compare.py")
    if not options.ranks:
        most = RANKS[-1] if options.oversubscribe else max(cores // options.threads, 2)
        options.ranks = sorted({min(ranks, most) for ranks in RANKS})
    if options.ranks[-1] * options.threads > cores and not options.oversubscribe:
        each = f" of {options.threads} threads" if options.threads > 1 else ""
        parser.error(f"{options.ranks[-1]} ranks{each} on {cores} cores need --oversubscribe")
    return options


def main() -> int:
    options = parse()
    deadline = time.monotonic() + options.seconds
    options.out.mkdir(parents=True, exist_ok=True)
    report = Report(options.out, options.sizes, machine())
    names, mpi = find_peers(options.contenders, options.tcp, report)
    if options.tcp:
        report.notes.append("The ranks are joined by loopback TCP.")
    if options.threads > 1:
        report.notes.append(f"Each rank has {options.threads} cores, and PLAIT_THREADS as many.")
        names += [ONE_THREAD] if "plait" in names else []
    for position, ranks in enumerate(options.ranks):
        if ranks > len(separate_cores()):
            shared = "are oversubscribed" if ranks > len(processors()) else "are threads of cores"
            report.notes.append(f"{ranks} ranks {shared}, and do not have a core each.")
        # More ranks take longer. What one count does not use goes to the later ones.
        weights = [count**0.5 for count in options.ranks[position:]]
        began = time.monotonic()
        with Contest(ranks, report, deadline, options.timeout) as contest:
            for name in names:
                contest.start(name, mpi, options.tcp, options.threads)
            measure(contest, options, weights[0] / sum(weights))
        print(f"{ranks} ranks took {time.monotonic() - began:.0f} s", flush=True)
    print(report.summary(), end="")
    return 2 if report.failures else 0


if __name__ == "__main__":
    command.run(main)
