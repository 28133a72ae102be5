"""`plait tune`: measure the planner's alternatives, in a job of its own or in the launcher's."""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import plait
from plait.cli.exits import needs_engine, reported_errors
from plait.cli.ranks import run_on_local_ranks
from plait.cli.sizes import parse_size, size_name

if TYPE_CHECKING:
    from plait.bench.tuner import Finding

_LINE_SECONDS = 2.0  # Between two bars, where one cannot be drawn over the other.


def tune(
    collectives: Annotated[
        list[str] | None,
        typer.Argument(metavar="COLLECTIVE", help="Which to tune.", show_default="all"),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Start N local ranks. Without it, join the launcher's job."),
    ] = None,
    maxbytes: Annotated[
        str, typer.Option("-e", "--maxbytes", metavar="SIZE", help="The last size.")
    ] = "64M",
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="The table, in place of PLAIT_TUNING."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
    terminal: Annotated[bool, typer.Option("--terminal", hidden=True)] = False,
) -> None:
    """Measure every algorithm, protocol and channel count here, for later jobs to choose by."""
    needs_engine()
    from plait.bench import tuner
    from plait.bench.loop import check_memory
    from plait.language.collectives import COLLECTIVES
    from plait.planner.tuning import table_path
    from plait.settings import read_settings

    with reported_errors():
        names, max_bytes = collectives or list(COLLECTIVES), parse_size(maxbytes)
        path = output.expanduser().absolute() if output else table_path(read_settings().tuning)
        if ranks is not None:
            # The ranks check all this too, but each would then print the same complaint.
            tuner.check_request(names, ranks, max_bytes)
            check_memory(max_bytes, ranks)
            tuner.check_table(path)
            flags = ["--json"] * as_json + ["--terminal"] * os.isatty(2)
            run_on_local_ranks(["tune", *names, "-e", maxbytes, "-o", str(path), *flags], ranks)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*untuned")  # The table need not exist yet.
            comm = plait.init()
        with comm, _bars(comm.rank == 0, terminal) as progress:
            findings = tuner.tune(comm, names, max_bytes=max_bytes, path=path, progress=progress)
        if comm.rank == 0:
            layout = str(comm.internal.topology)
            document = {"table": str(path), "layout": layout, "findings": [*map(asdict, findings)]}
            summary = f"{_text(findings)}\nStored for {layout} in {path}"
            typer.echo(json.dumps(document, indent=2) if as_json else summary)


@contextmanager
def _bars(shown: bool, terminal: bool) -> Iterator[Callable[[str, float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    # No thread redraws it: that would take a core from a rank that is being timed.
    console = Console(file=sys.stderr, force_terminal=terminal or None)
    bar = Progress(console=console, auto_refresh=False, disable=not shown)
    next_line = time.monotonic() + _LINE_SECONDS

    def show(collective: str, done: float) -> None:
        nonlocal next_line
        if not bar.tasks:
            bar.start()
            bar.add_task(f"{collective:14}", total=1)
        bar.update(bar.task_ids[0], completed=done, refresh=True)
        if shown and not console.is_terminal and 0 < done < 1 and time.monotonic() > next_line:
            console.print(bar.get_renderable())
            next_line = time.monotonic() + _LINE_SECONDS
        if done == 1:
            bar.stop()
            bar.remove_task(bar.task_ids[0])

    try:
        yield show
    finally:
        if bar.tasks:
            bar.stop()


def _text(findings: list["Finding"]) -> str:
    lines = [f"{'collective':14}  {'sizes':19}  {'algorithm, protocol, channels':31}  most gained"]
    for (collective, choice), same in groupby(findings, lambda f: (f.collective, f.choice)):
        run = list(same)
        sizes = " to ".join(dict.fromkeys(size_name(f.nbytes) for f in (run[0], run[-1])))
        gain = f"{max(f.untuned_seconds / f.seconds for f in run):.2f}x"
        lines.append(f"{collective:14}  {sizes:19}  {choice:31}  {gain}")
    return "\n".join(lines)
