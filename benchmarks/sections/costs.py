"""The sections that hold Plait to its own times: across types, and as things become many."""

import math
from argparse import Namespace
from itertools import product
from operator import truediv

from harness.interleave import Series, paired, start, take_turns
from harness.jobs import Job
from harness.report import Figure, Result
from harness.sweep import selected, series, sweep, tabulate
from ranks.sweep import arithmetic, many

from plait.cli.sizes import size_name

MAX_SLOWDOWN = 2.0  # Of any type and operator, against a sum of float32.
MAX_GROWTH = 3.0  # Of an item's time. Caches explain this much; a quadratic cost gives 10.
MAX_SECONDS = 5.0  # A count is left out if its call is expected to take longer.
TIMEOUT = 60.0


def types(options: Namespace) -> list[Result]:
    cases = selected(options, arithmetic.CASES)
    sizes = options.sizes or arithmetic.SIZES
    names = list(dict.fromkeys(case.group for case in cases.values()))
    with start("plait", 2, "sweep.arithmetic") as job:
        rows = {
            (nbytes, name): {"plain": Series(job, nbytes, arithmetic.PLAIN)}
            | {
                op: Series(job, nbytes, form)
                for op in arithmetic.OPERATORS
                if (form := f"{name} {op}") in cases
            }
            for nbytes, name in product(sizes, names)
        }
        take_turns([list(row.values()) for row in rows.values()], options.rounds or 5)
    return [matrix(n, {name: rows[n, name] for name in names}) for n in sizes]


def matrix(nbytes: int, rows: dict[str, dict[str, Series]]) -> Result:
    ratios = {
        (name, op): paired(truediv, row[op], row["plain"])
        for name, row in rows.items()
        for op in arithmetic.OPERATORS
        if op in row
    }
    worst = max(ratios, key=ratios.__getitem__)
    name = f"The slowest type and operator at {size_name(nbytes)} ({' '.join(worst)})"
    return Result(
        f"All-reduce of {size_name(nbytes)}, as a multiple of the time of a float32 sum, 2 ranks",
        ["Type", *arithmetic.OPERATORS],
        [[name, *(ratios.get((name, op)) for op in arithmetic.OPERATORS)] for name in rows],
        [Figure(name, ratios[worst], "at most", MAX_SLOWDOWN, "x")],
        {name: {op: each.rounds for op, each in row.items()} for name, row in rows.items()},
    )


def affordable(job: Job, name: str) -> list[Series]:
    """The counts up to the first that would take too long, if times went on growing alike."""
    found, seconds = [], []
    for count in many.COUNTS:
        if len(seconds) > 1 and seconds[-1] ** 2 / seconds[-2] > MAX_SECONDS:
            break
        found.append(series(job, count, name))
        if count != many.COUNTS[-1]:
            seconds.append(min(found[-1].burst() for _ in range(2)) / 1e6)
    return found


def growth(options: Namespace, names: list[str]) -> Result:
    title = "Time for each item, by the number of items at once, 2 ranks"
    result = Result(title, ["µs an item", *(f"{count:,}" for count in many.COUNTS), "Growth"], [])
    with Job("plait", 2, ["sweep.many", "plait"], timeout=TIMEOUT) as job:
        rows = {name: affordable(job, name) for name in names}
        take_turns(list(rows.values()), options.rounds or 3, calibrate=False)
    for name, row in rows.items():
        times = [each.median / each.nbytes for each in row]
        missing = len(many.COUNTS) - len(row)
        ratio = math.inf if missing else times[-1] / max(times[:-1])
        result.rows.append([name, *times, *["too slow"] * missing, ratio])
        figure = f"Growth of an item's time up to {many.COUNTS[-1]:,}: {name}"
        result.figures.append(Figure(figure, ratio, "at most", MAX_GROWTH, "x"))
        result.samples[name] = {each.nbytes: each.rounds for each in row}
    return result


def many_at_once(options: Namespace) -> list[Result]:
    cases, results = selected(options, many.CASES), []
    if names := [name for name, case in cases.items() if case.group == many.GROWTH]:
        results.append(growth(options, names))
    if fresh := {name: case for name, case in cases.items() if case.group == many.FRESH}:
        cells = sweep(options, "sweep.many", fresh, [])
        results.append(tabulate("A new array for each call, 2 ranks", cells, plain="np.empty"))
    return results
