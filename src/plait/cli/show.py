"""`plait show`: a picture of a schedule on a topology."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import plait
from plait.cli.exits import reported_errors
from plait.cli.sizes import parse_size
from plait.cli.sources import TOPOLOGY_HELP, is_xml, read_topology, refuse_script, to_simulate


def show(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An .xml schedule, a built-in algorithm such as all_gather=ring, "
            "or all_gather=synthesized.",
        ),
    ],
    topology: Annotated[
        str | None,
        typer.Option(metavar="T", help=TOPOLOGY_HELP, show_default="for a file, all pairs linked"),
    ] = None,
    size: Annotated[
        str, typer.Option("--bytes", metavar="SIZE", help="The length of the larger array.")
    ] = "1M",
    slice: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Pipeline chunks in such slices.", show_default="whole"),
    ] = None,
    root: Annotated[int | None, typer.Option(help="The root's rank.", show_default="0")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="FILE",
            help="An .html page or an .svg figure.",
            show_default="the page, on standard output",
        ),
    ] = None,
) -> None:
    """Draw the chunks moving over a topology, with a timeline for each rank."""
    with reported_errors():
        refuse_script(source)
        suffix = output.suffix.lower() if output else ".html"
        if suffix not in (".html", ".htm", ".svg"):
            raise ValueError(f"{output} must end in .html or .svg")
        if not output and sys.stdout.isatty():
            raise ValueError("give -o FILE.html or -o FILE.svg, or redirect the page to a file")
        nbytes, slice_bytes = parse_size(size), None if slice is None else parse_size(slice)
        if topology is not None:
            machine = read_topology(topology, source)
            found = to_simulate(source, machine, nbytes, root)
        elif is_xml(source):
            found = plait.load(source, root=root)
            machine = plait.topology.full(found.collective.ranks)
        else:
            raise ValueError(f"{source} needs --topology")
        simulation = plait.simulate(found, machine, nbytes, slice_bytes=slice_bytes, root=root or 0)
        picture = plait.show(simulation, "svg" if suffix == ".svg" else "html").encode()
        if output:
            output.write_bytes(picture)
        else:
            sys.stdout.buffer.write(picture)
            sys.stdout.flush()
