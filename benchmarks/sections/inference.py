"""The sections on low precision, and on routing with counts that are known only at run time."""

import random
from argparse import Namespace
from contextlib import ExitStack
from operator import truediv

from harness import peers
from harness.interleave import Series, paired, take_turns
from harness.jobs import Job, direct
from harness.layouts import new_cluster, placed
from harness.report import Figure, Result

from plait.cli.sizes import size_name
from sections.network import RATE
from sections.speed import MIB, chosen

QUANTIZED = ("bf16", "int8", "fp8")
GAINS = {"float32": 3.3, "bfloat16": 1.7}
ERRORS = {"bf16": None, "int8": 1.2, "fp8": 4}
SCALES = [10.0**power for power in range(-20, 21)]
ROWS = (1, 4, 16, 64)


def precision(options: Namespace) -> Result:
    columns = ["Layout", "Size", "Type", "Exact, ms", *(f"Exact / {each}" for each in QUANTIZED)]
    result = Result("All-reduce on links of 1 Gbit/s, by precision", columns, [])
    gains: dict[str, list[tuple[float, str]]] = {name: [] for name in GAINS}
    for hosts, each in ((2, 1), (4, 1), (2, 2)):
        layout = f"{hosts} hosts x {each} rank{'s' * (each > 1)}"
        with new_cluster() as cluster:
            places = [
                host
                for host in [cluster.host(rate=RATE) for _ in range(hosts)]
                for _ in range(each)
            ]
            with Job("plait", len(places), ["quantized"], placed(places)) as job:
                for nbytes in options.sizes or [16 * MIB, 64 * MIB]:
                    for name in GAINS:
                        exact, quantized = _in_turns(job, nbytes, name, options.rounds or 5)
                        ratios = {
                            p: paired(truediv, exact, series) for p, series in quantized.items()
                        }
                        where = [layout, size_name(nbytes)]
                        result.rows.append(
                            [*where, name, exact.median / 1e3, *map(ratios.get, QUANTIZED)]
                        )
                        gains[name].append((ratios["fp8"], ", ".join(where)))
    for name, target in GAINS.items():
        worst, where = min(gains[name])
        title = f"FP8 against exact {name}, at the worst: {where}"
        result.figures.append(Figure(title, worst, "at least", target, "x"))
    return result


def _in_turns(job: Job, nbytes: int, name: str, rounds: int) -> tuple[Series, dict[str, Series]]:
    shorter = QUANTIZED if name == "float32" else QUANTIZED[1:]
    group = {each: Series(job, nbytes, f"{name} {each}", calls=2) for each in ("exact", *shorter)}
    for series in group.values():
        series.burst()  # This one plans, and opens connections.
    order = random.Random(0)
    for _ in range(rounds):
        for series in order.sample(list(group.values()), len(group)):
            series.rounds.append(series.burst())
    return group.pop("exact"), group


def errors(options: Namespace) -> Result:
    columns = ["Hosts x ranks", *(f"{each}, %" for each in ERRORS)]
    title = "Relative RMS error of a float32 all-reduce, at the worst scale from 1e-20 to 1e20"
    result = Result(title, columns, [])
    for hosts, each in ((1, 2), (2, 1), (3, 1), (4, 1), (8, 1), (16, 1), (1, 16), (4, 4)):
        launchers = direct(hosts * each)
        for rank, launcher in enumerate(launchers):
            launcher.environment["PLAIT_HOST_ID"] = str(rank // each)
        with Job("plait", len(launchers), ["quantized"], launchers) as job:
            worst = [100 * max(max(job.ask("error", p, s)) for s in SCALES) for p in ERRORS]
        result.rows.append([f"{hosts} x {each}", *worst])
    for column, (name, target) in enumerate(ERRORS.items(), 1):
        if target:
            worst = max(row[column] for row in result.rows)
            result.figures.append(Figure(f"Error of {name}", worst, "at most", target, "%"))
    return result


def routing(options: Namespace) -> Result:
    ours = ["plait", "plait-shared"]
    names = chosen(options, [*ours, *peers.MPI], [*ours, *peers.MPI])
    ours, rivals = [n for n in names if n in ours], [n for n in names if n not in ours]
    forms = [f"{element} {layout}" for layout in ("sorted", "indexed") for element in (2, 4)]
    with ExitStack() as stack:
        jobs = [
            stack.enter_context(
                Job(name, 2, ["routing", "mpi"], [peers.launcher(name, 2, oversubscribed=False)])
                if name in rivals
                else Job(name, 2, ["routing", name])
            )
            for name in names
        ]
        cases = {
            (form, rows): {job.name: Series(job, rows, form) for job in jobs}
            for form in forms
            for rows in ROWS
        }
        take_turns([list(case.values()) for case in cases.values()], options.rounds or 31)
    columns = ["µs a call", *names, *(f"best MPI / {name}" for name in ours if rivals)]
    result = Result("Dispatch of each rank's rows of 1,024 elements, 2 ranks", columns, [])
    worst: dict[str, tuple[float, str]] = {}
    for (form, rows), case in cases.items():
        element, layout = form.split()
        what = f"{rows} row{'s' * (rows > 1)} of {8 * int(element)} bits"
        ratios = {
            name: min(paired(truediv, case[rival], case[name]) for rival in rivals)
            for name in ours
            if rivals
        }
        result.rows.append(
            [f"{what}, {layout}", *(s.median for s in case.values()), *ratios.values()]
        )
        if "plait" in ratios:
            worst[layout] = min(worst.get(layout, (ratios["plait"], what)), (ratios["plait"], what))
    for layout, (ratio, what) in worst.items():
        title = f"Dispatch of {layout} rows against the best MPI, at the worst: {what}"
        result.figures.append(Figure(title, ratio, "at least", 1.5, "x"))
    return result
