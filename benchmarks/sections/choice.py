"""The section on the planner: its choice, untuned and tuned, against the best that can be forced.

The fastest of fifty noisy timings is faster than the truth. So heats and a semi-final find the
best forced choice, and only a final on new rounds compares it with the automatic ones.
"""

import tempfile
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from operator import truediv
from typing import NamedTuple

from harness.interleave import Series, paired, take_turns
from harness.jobs import Job, Launcher, direct
from harness.report import Figure, Result

from plait import algorithms
from plait.cli.sizes import size_name
from sections.speed import KIB, MIB

SIZES = [8, 128, KIB, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB, 16 * MIB]
COLLECTIVES = ["all_reduce", "all_gather", "broadcast"]
TARGETS = {"untuned": 1.3, "tuned": 1.1}
SEMI_FINALISTS = 4

Case = tuple[str, int]  # A collective and a size.


class Forced(NamedTuple):
    collective: str
    algorithm: str
    protocol: str
    channels: str


@dataclass(frozen=True)
class Layout:
    name: str
    hosts: tuple[int, ...]

    def start(self, program: str = "every plait", **settings: str) -> Job:
        """Hosts are told apart by PLAIT_HOST_ID, and so are joined by loopback TCP."""
        size = len(self.hosts)
        variables = {f"PLAIT_{name.upper()}": value for name, value in settings.items()}
        launchers = [
            Launcher(plain.command, plain.environment | {"PLAIT_HOST_ID": str(host)})
            for plain, host in zip(direct(size, variables), self.hosts, strict=True)
        ]
        return Job(f"{self.name} {program} {variables}", size, program.split(), launchers)

    @property
    def protocols(self) -> list[str]:
        """They differ in shared memory only."""
        return ["simple"] if len(set(self.hosts)) == len(self.hosts) else ["simple", "ll"]


LAYOUTS = [
    Layout("2 ranks, shared memory", (0, 0)),
    Layout("2 ranks, TCP", (0, 1)),
    Layout("2 hosts x 2 ranks", (0, 0, 1, 1)),
]


def best_forced(layout: Layout, cases: list[Case], rounds: int) -> dict[Case, Forced]:
    with ExitStack() as stack:
        jobs = {
            stack.enter_context(layout.start(protocol=each[0], channels=each[1])): each
            for each in product(layout.protocols, ("1", "2"))
        }
        groups = [
            [
                Series(job, nbytes, form)
                for form in (f"{collective} {name}" for name in algorithms.names(collective))
                for job in jobs
                if all(job.ask("accepts", form))
            ]
            for collective, nbytes in cases
        ]
        take_turns(groups, min(rounds, 3))
        groups = [sorted(group, key=lambda s: s.median)[:SEMI_FINALISTS] for group in groups]
        groups = [[Series(s.job, s.nbytes, s.form) for s in group] for group in groups]
        take_turns(groups, (rounds + 1) // 2)
    # Each against the same rival, round by round, so that drift between rounds cancels.
    winners = [min(group, key=lambda s: paired(truediv, s, group[0])) for group in groups]
    return {
        case: Forced(*series.form.split(), *jobs[series.job])
        for case, series in zip(cases, winners, strict=True)
    }


def final(
    layout: Layout, best: dict[Case, Forced], table: str, rounds: int
) -> dict[Case, dict[str, Series]]:
    """Here a variable forces the algorithm, because `algorithm=` adds to the time of a call."""
    with ExitStack() as stack:
        automatic = {
            "untuned": stack.enter_context(layout.start()),
            "tuned": stack.enter_context(layout.start(tuning=table)),
        }
        forced = {
            each: stack.enter_context(
                layout.start(
                    algorithm=f"{each.collective}={each.algorithm}",
                    protocol=each.protocol,
                    channels=each.channels,
                )
            )
            for each in set(best.values())
        }
        entrants = {
            (collective, nbytes): {
                name: Series(job, nbytes, collective)
                for name, job in ({"forced": forced[each]} | automatic).items()
            }
            for (collective, nbytes), each in best.items()
        }
        take_turns([list(group.values()) for group in entrants.values()], rounds)
    return entrants


def choice(options: Namespace) -> Result:
    collectives, rounds = options.collectives or COLLECTIVES, options.rounds or 21
    cases = list(product(collectives, options.sizes or SIZES))
    columns = ["Layout", "Collective", "Size", "Best forced, with its channels", "Its µs"]
    columns += [f"{name} / forced" for name in TARGETS]
    result = Result("The automatic choice against the best forced one, float32", columns, [])
    note = " (chosen sizes or collectives)" if options.sizes or options.collectives else ""
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            table = f"{folder}/tuning.json"
            with layout.start("tune", tuning=table) as job:
                job.ask("tune", *collectives, "-e", str(max(nbytes for _, nbytes in cases)))
            best = best_forced(layout, cases, rounds)
            timings = final(layout, best, table, rounds)
        ratios: dict[str, dict[str, float]] = {name: {} for name in TARGETS}
        for (collective, nbytes), at in timings.items():
            case = f"{collective}, {size_name(nbytes)}"
            for name in TARGETS:
                ratios[name][case] = paired(truediv, at[name], at["forced"])
            row = [
                layout.name,
                collective,
                size_name(nbytes),
                " ".join(best[collective, nbytes][1:]),
            ]
            result.rows.append([*row, at["forced"].median, *(r[case] for r in ratios.values())])
            result.samples[f"{layout.name}, {case}"] = {name: s.rounds for name, s in at.items()}
        for name, target in TARGETS.items():
            case, worst = max(ratios[name].items(), key=lambda item: item[1])
            title = f"{layout.name}: {name} against the best forced, at its worst: {case}{note}"
            result.figures.append(Figure(title, worst, "at most", target, "x"))
    return result
