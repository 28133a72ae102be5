"""`plait optimize`: run the graph passes on a StableHLO file."""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from plait.cli.exits import reported_errors


def optimize(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="StableHLO as text, bytecode or an artifact of jax.export; - for standard input.",
        ),
    ],
    devices: Annotated[
        int | None,
        typer.Option(min=1, help="How many devices it is for, where the module does not say."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write here, in FILE's own form, instead of as text."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Give the report as JSON.")] = False,
) -> None:
    """Remove the collectives that do not communicate. The report goes to standard error."""
    from plait.graph import require_jax

    with reported_errors():
        require_jax()
        from plait.graph.stablehlo import files

        source = "standard input" if file == "-" else file
        with open(0 if file == "-" else file, "rb") as opened:
            data = files.read(opened, source)
        result = files.optimize(data, devices, source, as_text=output is None)
        if output:
            _write(output, result.graph)
        else:
            sys.stdout.buffer.write(result.graph)
            sys.stdout.flush()
        findings = [dataclasses.asdict(finding) for finding in result.findings]
        typer.echo(json.dumps(findings, indent=2) if as_json else result.report, err=True)


def _write(path: Path, data: bytes) -> None:
    """A file that is there, and may be the input, stays whole until its successor is."""
    if not path.is_file():
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
