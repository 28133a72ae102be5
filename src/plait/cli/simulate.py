"""`plait simulate`: predicted times on a topology."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import plait
from plait._util.units import bandwidth_text, bytes_text, seconds_text
from plait.cli.exits import reported_errors
from plait.cli.progress import progress_line
from plait.cli.sizes import parse_size
from plait.cli.sources import TOPOLOGY_HELP, read_topology, to_simulate

if TYPE_CHECKING:
    from plait.simulator import Simulation
    from plait.topology import Topology

_SWEEP = "1K,32K,1M,32M,1G"


def simulate(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE",
            help="An .xml schedule, a built-in algorithm such as all_gather=ring, "
            "all_gather=synthesized, or a collective alone for its usual algorithms. "
            "Give several to compare them.",
        ),
    ],
    topology: Annotated[str, typer.Option(metavar="T", help=TOPOLOGY_HELP)],
    sizes: Annotated[
        str | None,
        typer.Option(
            "--bytes",
            metavar="SIZE,...",
            help="Lengths of the larger array.",
            show_default=f"1M, or to compare {_SWEEP}",
        ),
    ] = None,
    slice: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Pipeline chunks in such slices.", show_default="whole"),
    ] = None,
    root: Annotated[int | None, typer.Option(help="The root's rank.", show_default="0")] = None,
    links: Annotated[bool, typer.Option("--links", help="List the use of every link.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the times: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Predict a schedule's time on a topology, or compare several."""
    from plait.simulator.comparison import Comparison, check_plot

    with reported_errors():
        machine = read_topology(topology, *sources)
        named = [name for source in sources for name in _expanded(source, machine)]
        sizes = sizes or (_SWEEP if named[1:] or plot else "1M")
        lengths = sorted({parse_size(size) for size in sizes.split(",")})
        slice_bytes = None if slice is None else parse_size(slice)
        if plot:
            check_plot(plot)
        comparison, documents = Comparison(machine, lengths), []
        reports: list[str] = []
        usual = "all_reduce"  # A bare name goes with the first source.
        with progress_line() as progress:
            for name in dict.fromkeys(named):
                for nbytes in lengths:
                    progress(f"{name} at {bytes_text(nbytes)}")
                    if nbytes == lengths[0] or "synthesi" in name.rpartition("=")[2]:
                        source = to_simulate(name, machine, nbytes, root, usual)
                    found = plait.simulate(
                        source, machine, nbytes, slice_bytes=slice_bytes, root=root or 0
                    )
                    if not reports and found.schedule.collective.name != "custom":
                        usual = found.schedule.collective.name
                    comparison.add(name, found)
                    documents += [_document(name, found)] * as_json
                    reports.append(f"{found}\n{_link_table(found)}" if links else str(found))
        if as_json:
            typer.echo(
                json.dumps({"assumptions": machine.assumptions, "runs": documents}, indent=2)
            )
        else:
            typer.echo("\n\n".join(reports) if links or len(reports) == 1 else str(comparison))
        if plot:
            comparison.plot(plot)


def _expanded(source: str, topology: "Topology") -> list[str]:
    from plait.algorithms.ordered import FOLDS
    from plait.language.collectives import COLLECTIVES

    source = {name.replace("_", ""): name for name in COLLECTIVES}.get(source, source)
    if source not in COLLECTIVES:
        return [source]
    has_hosts, names = 1 < topology.most_per_host < topology.ranks, []
    for name in plait.algorithms.names(source, topology):
        algorithm = plait.algorithms.get(source, name)
        is_flat = isinstance(algorithm, plait.Algorithm) and algorithm not in FOLDS
        names += [name] * (is_flat or (has_hosts and name.startswith("hierarchical")))
    names += ["synthesized"] * (source not in ("gather", "scatter"))
    return [f"{source}={name}" for name in names]


def _link_table(found: "Simulation") -> str:
    names = [found.link_name(use.link) for use in found.links]
    width = max(map(len, names), default=0)
    rows = []
    for name, (link, nbytes, messages, busy) in zip(names, found.links, strict=True):
        speed = f"{bandwidth_text(link.bandwidth)}, {seconds_text(link.latency)}"
        carried = f"{bytes_text(nbytes):>10} in {messages:>4} messages"
        rows.append(f"    {name:{width}}  {busy:4.0%} busy  {carried}  ({speed})")
    return "\n".join(rows)


def _document(name: str, found: "Simulation") -> dict[str, Any]:
    path, vertex = found.critical_path, found.topology.vertex_name
    fields = ("sender", "receiver", "nbytes", "start", "arrival")
    return {
        "source": name,
        "collective": found.schedule.collective.name,
        "bytes": found.nbytes,
        "slices": found.slices,
        "seconds": found.seconds,
        "lower_bound": found.bound._asdict(),
        "critical_path": path._asdict()
        | {"messages": [{key: getattr(each, key) for key in fields} for each in path.messages]},
        "links": [
            {"from": vertex(link.source), "to": vertex(link.target), "bytes": nbytes}
            | {"messages": messages, "busy": busy}
            for link, nbytes, messages, busy in found.links
        ],
    }
