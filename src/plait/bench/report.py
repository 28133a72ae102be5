"""Measurements as text and as JSON.

The text keeps the layout of nccl-tests, with `#` before all but the rows, for scripts that read it.
"""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from plait.bench.loop import Row, Timing
from plait.bench.sweep import Sweep

_CASE = "{:>12} {:>12} {:>13} {:>6} {:>5}"
_TIMING = " {:>9} {:>7} {:>7} {:>6}"
_ROW = _CASE + 2 * _TIMING
_ABSENT = "N/A"


def heading(sweep: Sweep, ranks: int) -> str:
    facts = [
        f"{sweep.collective} on {ranks} rank{'s' * (ranks != 1)}",
        *([f"algorithm {sweep.algorithm}"] if sweep.algorithm else []),
        "shared arrays" if sweep.shared else "ordinary arrays",
        f"warm-up iterations: {sweep.warmups}",
        f"iterations: {sweep.iterations}",
        f"checks: {sweep.checks}",
    ]
    forms = (f"{form:^{len(_TIMING.format(*4 * ['']))}}" for form in ("out-of-place", "in-place"))
    lines = [
        "  " + ", ".join(facts),
        "",
        _CASE.format(*5 * [""]) + "".join(forms),
        _ROW.format(
            "size", "count", "type", "redop", "root", *2 * ["time", "algbw", "busbw", "#wrong"]
        ),
        _ROW.format("(B)", "(elements)", "", "", "", *2 * ["(us)", "(GB/s)", "(GB/s)", ""]),
    ]
    return "\n".join("#" + line[1:].rstrip() for line in lines)


def line(row: Row) -> str:
    case = row.case
    root = -1 if case.root is None else case.root
    cells = (*_cells(row.out_of_place), *_cells(row.in_place))
    return _ROW.format(case.size, case.count, case.dtype.name, case.op or "none", root, *cells)


def summary(rows: Sequence[Row]) -> str:
    wrong = count_wrong(rows)
    verdict = "not checked" if wrong is None else f"{wrong} {'FAILED' if wrong else 'OK'}"
    return f"# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {_mean_busbw(rows):.4g}"


def document(sweep: Sweep, ranks: int, rows: Sequence[Row]) -> dict[str, Any]:
    """The whole report, for `json.dump`."""
    return {
        **asdict(sweep),
        "ranks": ranks,
        "results": [
            {
                "size": row.case.size,
                "count": row.case.count,
                "dtype": row.case.dtype.name,
                "op": row.case.op,
                "root": row.case.root,
                "out_of_place": row.out_of_place and asdict(row.out_of_place),
                "in_place": row.in_place and asdict(row.in_place),
            }
            for row in rows
        ],
        "wrong": count_wrong(rows),
        "mean_busbw": _mean_busbw(rows),
    }


def count_wrong(rows: Sequence[Row]) -> int | None:
    """None if nothing was checked."""
    counts = [timing.wrong for row in rows for timing in row.timings if timing.wrong is not None]
    return sum(counts) if counts else None


def _mean_busbw(rows: Sequence[Row]) -> float:
    return fmean(timing.busbw for row in rows for timing in row.timings)


def _cells(timing: Timing | None) -> tuple[object, ...]:
    if timing is None:
        return 4 * (_ABSENT,)
    microseconds = timing.seconds * 1e6
    return (
        f"{microseconds:.{2 if microseconds < 1000 else 0}f}",
        f"{timing.algbw:.2f}",
        f"{timing.busbw:.2f}",
        _ABSENT if timing.wrong is None else timing.wrong,
    )
