"""`plait bench`: measure a collective, in a job of its own or in the launcher's."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import plait
from plait._util.text import counted
from plait.cli.exits import FAULT_FOUND, fail, needs_engine, reported_errors
from plait.cli.ranks import run_on_local_ranks
from plait.cli.sizes import parse_size
from plait.cli.sources import check_algorithm

if TYPE_CHECKING:
    from plait.bench import Sweep


def bench(
    context: typer.Context,
    collective: Annotated[
        str,
        typer.Argument(
            metavar="COLLECTIVE",
            help="all_reduce, reduce, broadcast, all_gather, gather, reduce_scatter, scatter, "
            "all_to_all or sendrecv.",
        ),
    ],
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Start N local ranks. Without it, join the launcher's job."),
    ] = None,
    minbytes: Annotated[
        str | None,
        typer.Option("-b", "--minbytes", metavar="SIZE", help="The first size.", show_default="8"),
    ] = None,
    maxbytes: Annotated[
        str | None,
        typer.Option("-e", "--maxbytes", metavar="SIZE", help="The last size.", show_default="32M"),
    ] = None,
    stepfactor: Annotated[
        int, typer.Option("-f", "--stepfactor", help="The factor between sizes.")
    ] = 2,
    iters: Annotated[int, typer.Option("-n", "--iters", help="Timed calls of each size.")] = 20,
    warmup_iters: Annotated[
        int, typer.Option("-w", "--warmup_iters", help="Untimed calls before them.")
    ] = 5,
    datatype: Annotated[
        str,
        typer.Option(
            "-d", "--datatype", "--dtype", help="An element type, such as bfloat16, or all."
        ),
    ] = "float32",
    op: Annotated[
        str, typer.Option("-o", "--op", help="sum, prod, min, max, avg, band, bor, bxor or all.")
    ] = "sum",
    root: Annotated[str, typer.Option("-r", "--root", help="The root's rank, or all.")] = "0",
    check: Annotated[
        int, typer.Option("-c", "--check", help="Checked calls of each size; 0 for none.")
    ] = 1,
    algorithm: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Use this one, or this .xml file, not the planner's choice."
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="P", help="Send fp8, int8 or bf16, and show the error too; or stay exact."
        ),
    ] = None,
    shared: Annotated[bool, typer.Option("--shared", help="Use arrays from comm.empty.")] = False,
    output_file: Annotated[
        Path | None,
        typer.Option("-J", "--output_file", metavar="FILE", help="Also write JSON to this file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Time a collective over a range of sizes, and check its results."""
    needs_engine()
    from plait.bench import Sweep

    with reported_errors():
        check_algorithm(collective, algorithm)
        # A default gives way to the other end of the range, so that `-b 1G` needs no `-e`.
        first = Sweep.min_bytes if minbytes is None else parse_size(minbytes)
        last = max(Sweep.max_bytes, first) if maxbytes is None else parse_size(maxbytes)
        sweep = Sweep(
            collective,
            min_bytes=min(first, last) if minbytes is None else first,
            max_bytes=last,
            factor=stepfactor,
            iterations=iters,
            warmups=warmup_iters,
            dtype=datatype,
            op=op,
            root=int(root) if root.isdecimal() else root,
            checks=check,
            algorithm=algorithm,
            shared=shared,
            precision=precision,
        )
        if ranks is None:
            _join(sweep, output_file, as_json)
        else:
            _start(sweep, ranks, output_file, _rank_arguments(context))


def _start(sweep: "Sweep", ranks: int, output_file: Path | None, arguments: list[str]) -> None:
    from plait.bench.loop import check_memory
    from plait.language import Schedule
    from plait.planner.selection import check_fit
    from plait.settings import read_settings

    # The ranks check all this too, but each would then print the same complaint.
    settings = read_settings()
    cases = sweep.cases(ranks, settings if sweep.precision else None)
    forced = (settings.algorithm or {}).get(sweep.collective)
    if sweep.algorithm is None and isinstance(forced, Schedule):
        for root in {case.root or 0 for case in cases}:
            check_fit(forced, sweep.collective, ranks, root)
    check_memory(max(case.size for case in cases), ranks)
    _check_writable(output_file)
    run_on_local_ranks(["bench", *arguments], ranks)


def _rank_arguments(context: typer.Context) -> list[str]:
    """This call without `--ranks`."""
    arguments = [context.params["collective"]]
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        if parameter.name not in ("collective", "ranks") and not (value is None or value is False):
            arguments += [parameter.opts[0]] if value is True else [parameter.opts[0], str(value)]
    return arguments


def _join(sweep: "Sweep", output_file: Path | None, as_json: bool) -> None:
    from plait.bench import measure, report

    with plait.init() as comm:
        reports = comm.rank == 0
        if reports:
            _check_writable(output_file)
        if comm.size == 1 and not as_json:
            typer.echo("plait: one rank has nobody to send to: --ranks N starts more", err=True)
        rows, measured = [], measure(comm, sweep)
        precision = report.precision_of(sweep.cases(comm.size, comm.internal.settings))
        if reports and not as_json:
            typer.echo(report.heading(sweep, comm.size, precision))
        for row in measured:
            rows.append(row)
            if reports and not as_json:
                typer.echo(report.line(row, precision))
        if reports:
            document = json.dumps(report.document(sweep, comm.size, rows), indent=2)
            typer.echo(document if as_json else report.summary(rows))
        # A launcher ends the job at the first bad status, so none leaves before the report is out.
        comm.barrier()
    if reports and output_file is not None:
        output_file.write_text(document + "\n")
    if wrong := report.count_wrong(rows):
        if reports:
            fail(f"{sweep.collective} left {counted(wrong, 'wrong element')}", FAULT_FOUND)
        raise typer.Exit(FAULT_FOUND)


def _check_writable(path: Path | None) -> None:
    """Before the measurements are made, and without emptying an earlier report."""
    if path is None:
        return
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise ValueError(f"the report cannot be written to {path}")
