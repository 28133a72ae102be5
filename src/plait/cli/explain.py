"""`plait explain`: what a call would run, and what the planner passes over."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import plait
from plait.cli.exits import reported_errors
from plait.cli.sizes import parse_size
from plait.cli.sources import TOPOLOGY_HELP, check_algorithm, read_topology

if TYPE_CHECKING:
    from plait.gpu.explanation import GpuExplanation
    from plait.planner.explanation import CpuExplanation, Explanation
    from plait.topology import Topology

_MAX_PRINTED = 128


def explain(
    collective: Annotated[
        str,
        typer.Argument(
            metavar="COLLECTIVE",
            help="all_reduce, reduce, broadcast, all_gather, gather, reduce_scatter, scatter or "
            "all_to_all.",
        ),
    ],
    ranks: Annotated[int, typer.Option(metavar="N", help="How many ranks.")],
    size: Annotated[
        str, typer.Option("--bytes", metavar="SIZE", help="The larger array, such as 256KiB or 4M.")
    ],
    dtype: Annotated[str, typer.Option(help="The element type.")] = "float32",
    op: Annotated[
        str, typer.Option("-o", "--op", help="sum, prod, min, max, avg, band, bor or bxor.")
    ] = "sum",
    counts: Annotated[
        str | None,
        typer.Option(metavar="N,N,...", help="The rows of the larger array for each rank."),
    ] = None,
    root: Annotated[int, typer.Option(help="The root's rank.")] = 0,
    hosts: Annotated[
        int | None,
        typer.Option(metavar="H", help="Spread the ranks over H hosts.", show_default="1"),
    ] = None,
    cores: Annotated[
        int | None,
        typer.Option(metavar="C", help="The cores of each host.", show_default="one for each rank"),
    ] = None,
    gbits: Annotated[
        float | None,
        typer.Option(metavar="G", help="Each host's link, in Gbit/s.", show_default="10"),
    ] = None,
    algorithm: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Consider only this algorithm, or this .xml file."),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="P", help="Force fp8, int8, bf16 or exact, as precision= does."),
    ] = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Plan for a GPU on each rank, and print a rank's batches.")
    ] = False,
    links: Annotated[
        str | None,
        typer.Option(
            "--topology",
            metavar="T",
            help=f"With --gpu, what joins them: {TOPOLOGY_HELP}",
            show_default="an NVSwitch",
        ),
    ] = None,
    rank: Annotated[int, typer.Option(help="With --gpu, whose batches to print.")] = 0,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="ARCH",
            help="With --gpu, compile the kernel for sm_80, sm_90 or gfx942, and print its code.",
        ),
    ] = None,
    schedule: Annotated[
        bool, typer.Option("--schedule", help="Print the chosen schedule.")
    ] = False,
    stages: Annotated[bool, typer.Option("--stages", help="Print every compiler stage.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
) -> None:
    """Show what a call would run, and the runners-up."""
    from plait.bench.dtypes import find_dtype
    from plait.bootstrap.transports import tuning
    from plait.cli.explain_precision import with_precision
    from plait.msccl.xml import name_or_schedule
    from plait.planner.spec import CallSpec
    from plait.settings import read_settings

    with reported_errors():
        plait.algorithms.names(collective)  # Refuses an unknown one.
        check_algorithm(collective, algorithm)
        settings = read_settings()
        topology = _topology(ranks, hosts, cores, gbits, settings.transport)
        if (schedule or stages) and ranks > _MAX_PRINTED:
            raise ValueError(f"a schedule is printed for up to {_MAX_PRINTED} ranks, not {ranks}")
        element = find_dtype(dtype)
        spec = CallSpec(collective, element.name, op, counts is not None)
        if op != "sum" and not spec.reduces:
            raise ValueError(f"--op is for reductions, and {collective} is none")
        if gpu and (hosts or cores or gbits or stages):
            raise ValueError("--hosts, --cores, --gbits and --stages do not go with --gpu")
        if not gpu and (links or rank or target is not None):
            raise ValueError("--topology, --rank and --target are for --gpu")
        machine = read_topology(links) if links else None
        if machine and machine.ranks != ranks:
            raise ValueError(f"--ranks is {ranks}, but the topology is {machine}")
        timings = tuning.accept(tuning.offer(settings, ranks), topology).get(collective)
        threads = settings.threads
        if cores is not None:
            threads = min(threads, max(cores // topology.most_per_host, 1))
        planner: Callable[..., Any] = (
            partial(plait.gpu.explain, collective, machine or ranks)
            if gpu
            else partial(plait.explain, collective, topology, threads=threads, _timings=timings)
        )
        plan = partial(
            planner,
            parse_size(size),
            root=root,
            dtype=element.name,
            op=op,
            counts=None if counts is None else _counts(counts),
            reproducible=settings.reproducible,
            algorithm=name_or_schedule(algorithm)
            if algorithm
            else settings.algorithm_for(collective, spec.is_alltoallv),
            protocol=None if settings.protocol is None else settings.protocol.name,
            channels=settings.channels,
        )
        explanation, reason = with_precision(plan, collective, element, op, precision, settings)
        kernel = cast("GpuExplanation", explanation).kernel(rank) if gpu else None
        compiled = None if target is None else cast("GpuExplanation", explanation).compile(target)
        if as_json:
            document = _document(explanation, reason, schedule, stages)
            document |= {"kernel": kernel} if kernel else {}
            document |= {"compiled": compiled._asdict()} if compiled else {}
            typer.echo(json.dumps(document | {"settings": settings.agreed()}, indent=2))
        else:
            typer.echo(_text(explanation, reason, settings.agreed(), schedule, stages))
            typer.echo(f"\n== kernel ==\n{kernel}" if kernel else "", nl=False)
            typer.echo(f"\n== compiled ==\n{compiled}" if compiled else "", nl=False)


def _counts(text: str) -> list[int]:
    try:
        return list(map(int, text.strip("[] ").replace(",", " ").split()))
    except ValueError:
        raise ValueError(f"--counts takes whole numbers, as in 3,0,5, not {text!r}") from None


def _topology(
    ranks: int, hosts: int | None, cores: int | None, gbits: float | None, transport: str | None
) -> "Topology":
    """Consecutive ranks share a host, as launchers place them."""
    from plait.topology.transports import NETWORK_TRANSPORTS

    if gbits is not None and not gbits > 0:
        raise ValueError(f"--gbits must be positive, not {gbits}")
    network = plait.topology.Network(speed=gbits and gbits * 1e9)
    if transport in NETWORK_TRANSPORTS:
        network = network._replace(kind=transport)
    if hosts is None:
        hosts = ranks if transport in NETWORK_TRANSPORTS else 1
        if gbits is None:
            network = network._replace(speed=math.inf, virtual=True)
    if ranks < 1:
        raise ValueError(f"a collective needs at least one rank, not {ranks}")
    if not 1 <= hosts <= ranks:
        raise ValueError(f"--hosts must be from 1 to the number of ranks, {ranks}, not {hosts}")
    if transport == "shm" and hosts > 1:
        raise ValueError(f"PLAIT_TRANSPORT is shm, which cannot join {hosts} hosts")
    if cores is not None and cores < 1:
        raise ValueError(f"a host needs at least one core, not {cores}")
    most_per_host = -(-ranks // hosts)
    return plait.topology.Topology(
        tuple(rank * hosts // ranks for rank in range(ranks)),
        crowding=1.0 if cores is None else max(most_per_host / cores, 1.0),
        network=network,
    )


def _text(
    explanation: "Explanation[Any]",
    reason: str | None,
    settings: dict[str, str],
    schedule: bool,
    stages: bool,
) -> str:
    sections = [str(explanation), *([reason] if reason else []), f"Proved: {explanation.verdict}"]
    if settings:
        sections.append("Settings: " + " ".join(f"{k}={value}" for k, value in settings.items()))
    if stages:
        texts = cast("CpuExplanation", explanation).stages()
        sections += [f"== {name} ==\n{text}" for name, text in texts.items()]
    if schedule:
        sections.append(f"== schedule ==\n{explanation.schedule}")
    return "\n\n".join(sections)


def _document(
    explanation: "Explanation[Any]", reason: str | None, schedule: bool, stages: bool
) -> dict[str, Any]:
    chosen, *others = (option._asdict() for option in explanation.options)
    verdict = explanation.verdict
    document = {
        "collective": explanation.collective,
        "bytes": explanation.nbytes,
        "ranks": explanation.topology.ranks,
        "hosts": explanation.topology.hosts,
        "reproducible": explanation.reproducible,
        "precision": chosen["precision"] if verdict.quantisations else "exact",
        "precision_reason": reason,
        "chosen": chosen | {"slice_bytes": explanation.slice_bytes},
        "runners_up": others,
        "remarks": explanation.remarks,
        "verdict": {
            "same_bits": verdict.same_bits,
            "rounds_once": verdict.rounds_once,
            "in_place": verdict.in_place,
            "in_rank_order": verdict.in_rank_order,
            "quantisations": verdict.quantisations,
        },
    }
    if schedule:
        document["schedule"] = str(explanation.schedule)
    if stages:
        document["stages"] = cast("CpuExplanation", explanation).stages()
    return document
