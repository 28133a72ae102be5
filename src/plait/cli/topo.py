"""`plait topo`: where a job's ranks are, and how each pair of them is joined."""

import json
from typing import Annotated

import typer

import plait
from plait.cli.exits import needs_engine, reported_errors
from plait.cli.ranks import run_on_local_ranks


def topo(
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Start N local ranks. Without it, join the launcher's job."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
) -> None:
    """Show the hosts, containers, cores, interfaces and GPUs, and the transport between ranks."""
    needs_engine()
    from plait.runtime.survey import as_text, survey

    with reported_errors():
        if ranks is not None:
            run_on_local_ranks(["topo", *["--json"] * as_json], ranks)
        with plait.init() as comm:
            report = survey(comm)
        if comm.rank == 0:
            typer.echo(json.dumps(report, indent=2) if as_json else as_text(report))
