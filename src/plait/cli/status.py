"""`plait status`: where every rank of the jobs on this host is."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from plait.cli.exits import needs_engine, reported_errors
from plait.errors import name_ranks


def status(
    pid: Annotated[
        int | None,
        typer.Argument(metavar="PID", help="Show only this rank, or the ranks of this launcher."),
    ] = None,
    calls: Annotated[
        int,
        typer.Option(metavar="N", min=0, max=64, help="List the last N calls of each local rank."),
    ] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
) -> None:
    """Show where the ranks of your running jobs are, and who is waiting for whom."""
    needs_engine()
    from plait._util.text import visible
    from plait.runtime.monitor.status import status

    with reported_errors():
        if pid is not None and not os.path.exists(f"/proc/{pid}"):
            raise ValueError(f"there is no process {pid}")
        found = status(pid)
        if pid is not None and not found:
            raise ValueError(
                f"process {pid} is no rank of yours that has peers, and has started none. "
                "Leave it out to see all"
            )
        if as_json:
            typer.echo(json.dumps(found, indent=2))
        elif found:
            sections = ("\n".join(map(visible, _lines(each, calls))) for each in found)
            typer.echo("\n\n".join(sections))
        else:
            typer.echo("No job of yours has a rank on this host, or in this container.")


def _lines(communicator: Mapping[str, Any], calls: int) -> Iterator[str]:
    ranks, name = communicator["ranks"], communicator["name"]
    title = "A communicator" if name is None else f'Communicator "{name}"'
    if any(rank["state"] == "starting" for rank in ranks):
        title = "A start-up"
    longest = max(rank["waited"] or 0 for rank in ranks)
    who = name_ranks(communicator["awaited"])
    wait = f": waiting for {who}, for {longest:.1f} s" if communicator["awaited"] else ""
    yield f"{title} of {len(ranks)} ranks{wait}"
    keys = ("rank", "host", "pid")
    cells = [list(keys), *([str("?" if r[k] is None else r[k]) for k in keys] for r in ranks)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *starts = ("  " + "  ".join(map(str.ljust, row, widths)) + "  " for row in cells)
    yield f"{heading}state"
    for start, rank in zip(starts, ranks, strict=True):
        yield start + rank["description"]
        for call in rank["calls"][-calls:] if calls else ():
            yield " " * (len(start) + 2) + call
