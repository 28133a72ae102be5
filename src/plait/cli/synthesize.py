"""`plait synthesize`: search for a schedule that suits a topology."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

import plait
from plait._util.garbage import stop_collection
from plait.cli.exits import FAULT_FOUND, fail, reported_errors
from plait.cli.progress import progress_line
from plait.cli.sizes import parse_size
from plait.cli.sources import TOPOLOGY_HELP, read_topology

if TYPE_CHECKING:
    from plait.language import Program
    from plait.synthesis.exact import Frontier

_MAX_SIMULATED = 40_000  # Operations. More would take longer to simulate than to find.


def _exact(*names: str, **facts: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Exact search, with a solver", **facts)


def synthesize(
    collective: Annotated[
        str,
        typer.Argument(
            metavar="COLLECTIVE",
            help="all_gather, reduce_scatter, all_reduce, broadcast, reduce or all_to_all.",
        ),
    ],
    topology: Annotated[str, typer.Option(metavar="T", help=TOPOLOGY_HELP)],
    size: Annotated[
        str, typer.Option("--bytes", metavar="SIZE", help="The length of array to suit.")
    ] = "64M",
    chunks: Annotated[
        int | None,
        typer.Option(
            help="Cut each block into so many; for a frontier, at most.",
            show_default="the best found",
        ),
    ] = None,
    root: Annotated[int, typer.Option(help="The root's rank.")] = 0,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="Then take the best so far, or give up.")
    ] = 300,
    dialect: Annotated[
        str | None,
        typer.Option(
            help="msccl, azure or rccl, within its limits.",
            show_default="msccl, with a warning beyond them",
        ),
    ] = None,
    exact: Annotated[
        bool, _exact("--exact", help="Take the point of the frontier that suits --bytes.")
    ] = False,
    frontier: Annotated[
        bool, _exact("--frontier", help="Print only the frontier of steps against bandwidth.")
    ] = False,
    steps: Annotated[int | None, _exact(help="Ask for one point: so many steps,")] = None,
    rounds: Annotated[
        int | None, _exact(help="lasting so many rounds.", show_default="--steps")
    ] = None,
    as_json: Annotated[bool, _exact("--json", help="Print the frontier as JSON.")] = False,
) -> None:
    """Find a schedule for a topology, verify it, and print it as MSCCL-IR XML."""
    from plait.msccl.xml.loaders import find_loader
    from plait.synthesis.front import Search

    if frontier and (steps, rounds) != (None, None):
        fail("--steps and --rounds ask for one point, and --frontier for all")
    if as_json and not frontier:
        fail("--json is for --frontier. A schedule is printed as XML")
    stop_collection()
    with reported_errors():
        find_loader(dialect or "msccl")
        machine, nbytes = read_topology(topology), parse_size(size)
        with progress_line() as progress:
            search = Search(collective, machine, root, time_limit, progress)
            found = (
                search.frontier(chunks) if frontier or (exact and steps is rounds is None) else None
            )
            if not frontier:
                program = (
                    search.best_of(found, nbytes)
                    if found
                    else search.program(nbytes, chunks, steps, rounds)
                )
        if found:
            print(
                _json(found) if as_json else _table(found),
                file=sys.stdout if frontier else sys.stderr,
            )
        if not frontier:
            _write(program, dialect, nbytes)


def _write(program: "Program", dialect: str | None, nbytes: int) -> None:
    from plait.compiler.passes.pipeline import lower
    from plait.msccl.xml.writing import LimitError

    if len(program.operations) <= _MAX_SIMULATED:
        print(plait.simulate(lower(program), program.topology, nbytes), file=sys.stderr)
    else:
        print(f"Found {len(program.operations):,} operations. Verifying them...", file=sys.stderr)
    try:
        text = plait.to_xml(program, dialect or "msccl")
    except LimitError as error:
        if dialect:
            fail(f"{error}. Without --dialect it is written all the same", FAULT_FOUND)
        print(f"warning: {error}", file=sys.stderr)
        text = plait.to_xml(program, limits=False)
    print(text, flush=True)


def _table(found: "Frontier") -> str:
    rows = ["steps  rounds  chunks  rounds/chunks"]
    for point in (solution.point for solution in found.solutions):
        rows.append("{:5}  {:6}  {:6}".format(*point) + f"  {float(point.ratio):13.4g}")
    return "\n".join([*rows, *found.claims()])


def _json(found: "Frontier") -> str:
    pairs = zip(found.solutions, found.optimal, strict=True)
    points = [solution.point._asdict() | {"optimal": optimal} for solution, optimal in pairs]
    return json.dumps(
        {"points": points, "complete": found.complete, "claims": found.claims()}, indent=2
    )
