"""Measurements as text and as JSON.

The text keeps the layout of nccl-tests, with `#` before all but the rows, for scripts that read it.
Only a precision adds to it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from plait._util.text import counted
from plait.bench.loop import Row, Timing
from plait.bench.sweep import Case, Sweep

_CASE = "{:>12} {:>12} {:>13} {:>6} {:>5}"
_TIMING = " {:>9} {:>7} {:>7} {:>6}"
_ERROR = " {:>8}"
_ABSENT = "N/A"


def precision_of(cases: Iterable[Case]) -> str | None:
    """The quantized one that any of them has."""
    return next((case.precision for case in cases if case.precision), None)


def heading(sweep: Sweep, ranks: int, precision: str | None = None) -> str:
    condition = "" if sweep.precision else " where it gains (PLAIT_PRECISION)"
    facts = [
        f"{sweep.collective} on {counted(ranks, 'rank')}",
        *([f"algorithm {sweep.algorithm}"] if sweep.algorithm else []),
        *([f"precision {precision}{condition}"] if precision else []),
        "shared arrays" if sweep.shared else "ordinary arrays",
        f"warm-up iterations: {sweep.warmups}",
        f"iterations: {sweep.iterations}",
        f"checks: {sweep.checks}",
    ]
    names = ["time", "algbw", "busbw", "#wrong", *["error"] * bool(precision)]
    units = ["(us)", "(GB/s)", "(GB/s)", "", *["(rms)"] * bool(precision)]
    timing = _TIMING + _ERROR * bool(precision)
    layout = _CASE + 2 * timing
    forms = (f"{form:^{len(timing.format(*units))}}" for form in ("out-of-place", "in-place"))
    lines = [
        "  " + ", ".join(facts),
        "",
        _CASE.format(*5 * [""]) + "".join(forms),
        layout.format("size", "count", "type", "redop", "root", *2 * names),
        layout.format("(B)", "(elements)", "", "", "", *2 * units),
    ]
    return "\n".join("#" + line[1:].rstrip() for line in lines)


def line(row: Row, precision: str | None = None) -> str:
    """`precision` is the heading's."""
    case = row.case
    root = -1 if case.root is None else case.root
    text = _CASE.format(case.size, case.count, case.dtype.name, case.op or "none", root)
    for timing in (row.out_of_place, row.in_place):
        text += _TIMING.format(*_cells(timing))
        if precision:
            error = timing and timing.error
            text += _ERROR.format(_ABSENT if error is None else f"{error:.2e}")
    return text


def summary(rows: Sequence[Row]) -> str:
    wrong = count_wrong(rows)
    verdict = "not checked" if wrong is None else f"{wrong} {'FAILED' if wrong else 'OK'}"
    return f"# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {_mean_busbw(rows):.4g}"


def document(sweep: Sweep, ranks: int, rows: Sequence[Row]) -> dict[str, Any]:
    """The whole report, for `json.dump`."""
    precision = precision_of(row.case for row in rows)

    def fields(record: Sweep | Timing, but: str) -> dict[str, Any]:
        return {name: value for name, value in asdict(record).items() if precision or name != but}

    return {
        **fields(sweep, but="precision"),
        **({"precision": precision, "forced": bool(sweep.precision)} if precision else {}),
        "ranks": ranks,
        "results": [
            {
                "size": row.case.size,
                "count": row.case.count,
                "dtype": row.case.dtype.name,
                "op": row.case.op,
                "root": row.case.root,
                **({"precision": row.case.precision} if precision else {}),
                "out_of_place": row.out_of_place and fields(row.out_of_place, but="error"),
                "in_place": row.in_place and fields(row.in_place, but="error"),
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
