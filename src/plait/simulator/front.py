"""The simulator as users call it."""

import math
import operator
from functools import lru_cache
from typing import SupportsIndex

from plait._util.garbage import no_collection
from plait.compiler.composition_binding import whole_schedule
from plait.compiler.passes.neighbours import join_neighbours
from plait.compiler.passes.pipeline import lower
from plait.compiler.passes.recall import recall_loans
from plait.compiler.plan import Protocol
from plait.compiler.verifier import verify
from plait.compiler.verifier.graph import Graph
from plait.language.composition import Composer, View
from plait.language.places import INPUT, OUTPUT
from plait.language.program import Algorithm
from plait.language.schedule import Schedule
from plait.planner.buffers import usual_slice_bytes
from plait.planner.cost.links import with_links
from plait.simulator.bounds import lower_bound
from plait.simulator.events import Run
from plait.simulator.results import Simulation
from plait.topology import Topology
from plait.topology.placement import check_topology

_MAX_TASKS = 1 << 22  # Steps times slices. So many take about a minute and 2 GiB.
_USUAL_TASKS = 1 << 18


def simulate(
    source: Schedule | Algorithm | Composer,
    topology: Topology,
    nbytes: int,
    *,
    slice_bytes: int | None = None,
    root: int = 0,
) -> Simulation:
    """Predict a call whose larger array has `nbytes`.

    Messages between ranks that share no link are routed. Each lane repeats its steps for every
    `slice_bytes` of a chunk, which pipelines it. By default chunks travel whole, unless the links
    are of Plait's transports, and then in the engine's slices. `root` is for an algorithm.
    """
    if not isinstance(source, Schedule | Algorithm | Composer):
        raise TypeError(f"expected a schedule, or one of plait.algorithms.get, not {source!r}")
    check_topology(topology)
    if not all(isinstance(each, SupportsIndex) for each in (nbytes, slice_bytes or 1)):
        raise TypeError(f"sizes are whole numbers of bytes, not {nbytes!r} and {slice_bytes!r}")
    if operator.index(nbytes) < 0 or (slice_bytes is not None and operator.index(slice_bytes) < 1):
        raise ValueError("a call cannot have fewer than 0 bytes, nor a slice fewer than 1")
    with no_collection():
        schedule, graph = _prepared(source, topology, root)
        machine, collective = _with_links(topology), schedule.collective
        ranks = range(collective.ranks)
        chunks = max(
            collective.chunks(rank, buffer) for rank in ranks for buffer in (INPUT, OUTPUT)
        )
        chunk_bytes, steps = nbytes / max(chunks, 1), max(len(graph.steps), 1)
        slices = max(math.ceil(chunk_bytes / slice_bytes), 1) if slice_bytes else 1
        if not slice_bytes and any(link.transport for link in machine.links or ()):
            usual = usual_slice_bytes(Protocol.simple, topology, schedule.channels())
            usual //= 1 if schedule.terms else min(schedule.most_chunks, usual)
            slices = max(min(math.ceil(chunk_bytes / usual), _USUAL_TASKS // steps), 1)
        if steps * slices > _MAX_TASKS:
            raise ValueError(
                f"{steps:,} steps in {slices:,} slices are more than the limit of {_MAX_TASKS:,} "
                "for both together. Use longer slices"
            )
        run = Run(graph, machine, chunk_bytes, slices)
        return Simulation(
            schedule,
            machine,
            nbytes,
            slices,
            max(run.ends, default=0.0),
            lower_bound(collective, machine, nbytes),
            run.critical_path(),
            run.link_uses(),
            run.messages,
            run.starts,
            run.ends,
        )


_with_links = lru_cache(maxsize=4)(with_links)


@lru_cache(maxsize=1)  # For a sweep over sizes.
def _prepared(
    source: Schedule | Algorithm | Composer, topology: Topology, root: int
) -> tuple[Schedule, Graph]:
    if isinstance(source, Algorithm):
        program = source.trace(topology, root=root)
        program.fuses = topology.links is None
        source = lower(join_neighbours(program), keeps_ranges=True)
    elif isinstance(source, Composer):
        source = whole_schedule(View(source, topology, root))
    if source.collective.ranks != topology.ranks:
        raise ValueError(
            f"{source.name} is a schedule of {source.collective}, but the topology is {topology}"
        )
    schedule = source if source.terms else recall_loans(source)
    if verify(schedule).quantisations:
        raise ValueError(f"{source.name} quantizes its values, and only exact ones are simulated")
    return schedule, Graph(schedule)
