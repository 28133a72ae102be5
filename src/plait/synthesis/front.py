"""Synthesis as users call it."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import replace

from plait._util.garbage import no_collection
from plait.compiler import verify
from plait.compiler.passes.pipeline import lower
from plait.errors import name_ranks
from plait.language.collectives import (
    COLLECTIVES,
    AllReduce,
    Collective,
    Gather,
    Reduce,
    Scatter,
    max_blocks,
)
from plait.language.program import Program
from plait.language.schedule import Schedule
from plait.planner.cost.links import with_links
from plait.synthesis import exact
from plait.synthesis.errors import Infeasible, OutOfTime
from plait.synthesis.fast import FastSearch
from plait.synthesis.fast.edges import Edges, finish_time
from plait.synthesis.moves import write_program
from plait.topology import Topology
from plait.topology.placement import check_topology

USUAL_BYTES = 64 << 20

Progress = Callable[[str], None]


def synthesize(
    collective: str,
    topology: Topology,
    nbytes: int = USUAL_BYTES,
    *,
    root: int = 0,
    chunks: int | None = None,
    steps: int | None = None,
    rounds: int | None = None,
    time_limit: float = math.inf,
    progress: Progress | None = None,
) -> Schedule:
    """A verified schedule that uses only the topology's links, and suits arrays of `nbytes`.

    The search is greedy, unless `steps` asks the solver for exactly so many steps, `rounds` and
    `chunks`. It raises Infeasible if there is no schedule, and OutOfTime if it has found none in
    `time_limit` seconds. `progress` is called often, with a line about the search.
    """
    search = Search(collective, topology, root, time_limit, progress)
    with no_collection():
        verify(schedule := lower(search.program(nbytes, chunks, steps, rounds)))
    return schedule


def frontier(
    collective: str,
    topology: Topology,
    *,
    root: int = 0,
    most_chunks: int | None = None,
    time_limit: float = math.inf,
    progress: Progress | None = None,
) -> exact.Frontier:
    """The solver's best trades of steps against bandwidth. `synthesize` takes any of its points."""
    return Search(collective, topology, root, time_limit, progress).frontier(most_chunks)


class Search:
    """A request whose arguments have been checked, and whose time has begun."""

    def __init__(
        self,
        collective: str,
        topology: Topology,
        root: int,
        time_limit: float,
        progress: Progress | None,
    ) -> None:
        kinds = {name: k for name, k in COLLECTIVES.items() if k not in (Gather, Scatter)}
        if collective not in kinds:
            raise ValueError(f"cannot synthesise {collective!r}: choose from {', '.join(kinds)}")
        check_topology(topology)
        if not time_limit > 0:
            raise ValueError(f"the time limit must be positive, not {time_limit}")
        self._deadline, self._progress = time.monotonic() + time_limit, progress or (lambda _: None)
        self._kind, self._topology = kinds[collective], with_links(topology)
        if root and not self._kind.has_root:
            raise ValueError(f"{collective} has no root")
        self._root = self._kind(topology.ranks, root).root
        _check_connected(self._kind(topology.ranks, root), self._topology)

    def program(
        self, nbytes: int, chunks: int | None, steps: int | None, rounds: int | None
    ) -> Program:
        if operator.index(nbytes) < 1 or (chunks is not None and operator.index(chunks) < 1):
            raise ValueError("synthesis needs at least one byte and one chunk")
        shares = self._topology.ranks if self._kind is AllReduce else 1
        if (chunks or shares) % shares:
            raise ValueError(
                f"the chunks of an all-reduce must be a multiple of its {shares} ranks"
            )
        if steps is None and rounds is not None:
            raise ValueError("rounds belong to an exact search, which also needs steps")
        problem = self._kind, self._topology
        if steps is None:
            contract = self._kind(self._topology.ranks, self._root)
            search = FastSearch(contract, self._topology, nbytes, self._deadline, self._progress)
            with no_collection():
                found = search.run(chunks and chunks // shares)
            return write_program("synthesized", found.collective, self._topology, found.moves)
        point = exact.Point(steps, steps if rounds is None else rounds, chunks or shares)
        return self._written(
            exact.solve(
                *problem, point, root=self._root, deadline=self._deadline, progress=self._progress
            )
        )

    def frontier(self, most_chunks: int | None) -> exact.Frontier:
        found = exact.frontier(
            self._kind,
            self._topology,
            root=self._root,
            deadline=self._deadline,
            progress=self._progress,
            most_chunks=most_chunks,
        )
        if not found.solutions:
            raise OutOfTime("the time was up before the solver had found any schedule")
        return found

    def best_of(self, found: exact.Frontier, nbytes: int) -> Program:
        """The point that is quickest at this length."""
        routes = Edges(self._topology)

        def seconds(solution: exact.Solution) -> float:
            collective = solution.collective
            edges = routes.for_chunks(nbytes / max_blocks(collective) / collective.parts)
            return finish_time(solution.moves, edges)

        return self._written(min(found.solutions, key=seconds))

    def _written(self, solution: exact.Solution) -> Program:
        name = "synthesized_{}_{}_{}".format(*solution.point)
        return write_program(name, solution.collective, self._topology, solution.moves)


def _turned(topology: Topology) -> Topology:
    links = tuple(
        link._replace(source=link.target, target=link.source) for link in topology.links or ()
    )
    return replace(topology, links=links)


def _check_connected(collective: Collective, topology: Topology) -> None:
    root, edges = collective.root, [(topology, False), (_turned(topology), True)]
    if collective.has_root:
        edges = [edges[isinstance(collective, Reduce)]]
    for machine, inwards in edges:
        if cut := [r for r in range(topology.ranks) if machine.routes.between(root, r) is None]:
            ends = [f"rank {root}", name_ranks(cut)][:: -1 if inwards else 1]
            raise Infeasible(
                f"there is no {collective.name} on {topology}, because it is disconnected: "
                f"no way leads from {ends[0]} to {ends[1]}"
            )
