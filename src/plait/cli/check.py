"""`plait check`: verify a schedule file."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from plait._util.garbage import stop_collection
from plait.cli.exits import FAULT_FOUND, reported_errors
from plait.cli.sources import TOPOLOGY_HELP, read_topology, refuse_script

if TYPE_CHECKING:
    from plait.msccl.xml import Report


def check(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="MSCCL-IR XML, or - for standard input.")
    ],
    topology: Annotated[
        str | None,
        typer.Option(help=f"Allow only its links: {TOPOLOGY_HELP}"),
    ] = None,
    dialect: Annotated[
        str | None,
        typer.Option(
            help="Check it for this loader: msccl, azure or rccl.", show_default="the file's"
        ),
    ] = None,
    root: Annotated[
        int | None,
        typer.Option(help="The root of every call.", show_default="the one that is right"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Prove a schedule right, or exit with 1 if it is wrong or unsafe under a loader."""
    from plait.msccl import xml

    stop_collection()
    with reported_errors():
        refuse_script(file)
        shape = None if topology is None else read_topology(topology, file)
        report = xml.check(file, topology=shape, dialect=dialect, root=root)
        typer.echo(json.dumps(_document(report), indent=2) if as_json else str(report))
        for warning in () if as_json else report.warnings:
            kind = "hazard" if warning in report.hazards else "warning"
            typer.echo(f"{kind}: {warning}", err=True)
    if not report.is_safe:
        raise typer.Exit(FAULT_FOUND)


def _document(report: "Report") -> dict[str, object]:
    if not report.schedule:
        where = {name: getattr(report.error, name) for name in ("rank", "lane", "step", "chunk")}
        fault = report.error and report.error.fault
        return {
            "right": False,
            "safe": False,
            "fault": fault,
            **where,
            "message": str(report.error),
        }
    collective = report.schedule.collective
    claims = ("same_bits", "rounds_once", "in_rank_order", "in_place")
    return {
        "right": True,
        "safe": report.is_safe,
        "name": report.schedule.name,
        "collective": collective.name,
        "ranks": collective.ranks,
        "root": collective.root if collective.has_root else None,
        **{claim: getattr(report.verdict, claim) for claim in claims},
        "warnings": report.warnings,
        "hazards": report.hazards,
        "refusals": report.refusals,
    }
