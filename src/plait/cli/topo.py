"""`plait topo`: where a job's ranks are, and how each pair of them is joined."""

import json
import sys
from typing import Annotated

import typer

import plait
from plait.cli.exits import exit_on_signals, fail, reported_errors
from plait.runtime.launcher import launch


def topo(
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Start N local ranks. Without it, join the launcher's job."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
) -> None:
    """Show the hosts, containers, cores and interfaces, and the transport between ranks."""
    with reported_errors():
        if ranks is None:
            _join(as_json)
        else:
            _start(ranks, as_json)


def _start(ranks: int, as_json: bool) -> None:
    from plait.runtime.settings import read_settings

    read_settings()  # Or each rank would print the same complaint.
    exit_on_signals()
    command = [sys.executable, "-P", "-m", "plait", "topo", *["--json"] * as_json]
    outcome = launch(command, ranks, label=False)
    if outcome.failures and outcome.failures[0].returncode < 0:  # It had no time to say why.
        fail(outcome.failures[0], outcome.status)
    raise typer.Exit(outcome.status)


def _join(as_json: bool) -> None:
    from plait.runtime.survey import as_text, survey

    with plait.init() as comm:
        report = survey(comm)
    if comm.rank == 0:
        typer.echo(json.dumps(report, indent=2) if as_json else as_text(report))
