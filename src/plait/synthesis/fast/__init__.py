"""The fast search: greedy, for hundreds of ranks, and tried several times where that is cheap."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from plait._util.text import counted
from plait.compiler.passes.pipeline import lower
from plait.language.collectives import AllGather, AllReduce, AllToAll, Broadcast, Collective
from plait.simulator import simulate
from plait.simulator.bounds import lower_bound
from plait.synthesis.errors import OutOfTime
from plait.synthesis.fast import textbook
from plait.synthesis.fast.edges import Edge, Edges, finish_time
from plait.synthesis.fast.matching import Matching
from plait.synthesis.fast.routing import route
from plait.synthesis.moves import Move, backwards, write_program
from plait.topology import Topology

MAX_MOVES = 1 << 22

_CHUNKS = (1, 2, 4, 3, 6, 8, 12)  # For each rank's share.
_ROOTED_CHUNKS = (1, 4, 16, 64, 128)  # A broadcast has only these to fill its pipeline with.
_SEEDS = 8
_CLOSE = 1.02  # To the bound, and likewise what more chunks must gain.

# Effort counts in moves of a matching over plain links. Further attempts stay within about 0.4 s.
_EFFORT = 40_000
_ROUTED, _SWITCHED = 40, 2  # What a move costs in an all-to-all, and where there are switches.
_MAX_SIMULATED = 5000


class Found(NamedTuple):
    collective: Collective
    moves: list[Move]
    seconds: float


class FastSearch:
    """The topology must be connected. Without a deadline, the result is always the same."""

    def __init__(
        self,
        contract: Collective,
        topology: Topology,
        nbytes: int,
        deadline: float,
        progress: Callable[[str], None],
    ) -> None:
        self._kind, self._root, self._ranks = type(contract), contract.root, contract.ranks
        self._topology, self._nbytes = topology, nbytes
        self._deadline, self._progress = deadline, progress
        self._doing = "finding routes"
        self._bound = lower_bound(contract, topology, nbytes).seconds

    def run(self, chunks: int | None) -> Found:
        """`chunks` is for each rank's share, or for a broadcast's whole array."""
        kind, topology = self._kind, self._topology
        counts = (chunks,) if chunks else _ROOTED_CHUNKS if kind.has_root else _CHUNKS
        receivers = self._ranks - 1
        self._check_size(receivers * (1 if kind.has_root else self._ranks) * counts[0])
        self._edges = Edges(topology, self._report)
        if kind is AllToAll:
            self._check_size(self._edges.hops_from(0) * self._ranks * counts[0])
        best = self._attempt(counts[0], 0)
        with suppress(OutOfTime):
            weight = _ROUTED if kind is AllToAll else _SWITCHED if topology.switches else 1
            spent = weight * len(best.moves)
            cost = spent // counts[0]
            for seed, parts in list(product(range(_SEEDS), counts))[1:]:
                if best.seconds <= self._bound * _CLOSE:
                    break
                # A broadcast in few chunks is far from the bound, so it tries more at any size.
                if spent + cost * parts <= _EFFORT or (kind.has_root and not seed):
                    spent += cost * parts
                    found = self._attempt(parts, seed)
                    has_more = found.collective.parts > best.collective.parts
                    if found.seconds * (_CLOSE if has_more else 1) < best.seconds:
                        best = found
            best = self._best_of(best, chunks)
        return best

    def _check_size(self, moves: int) -> None:
        if (moves := moves * (2 if self._kind is AllReduce else 1)) > MAX_MOVES:
            raise ValueError(
                f"this {self._kind.name} on {self._topology} needs about {moves:,} messages, "
                f"and the limit is {MAX_MOVES:,}"
            )

    def _report(self, share: float) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime(f"the time was up at {share:.0%} of {self._doing}")
        self._progress(f"{self._doing}: {share:.0%}")

    def _origins(self, parts: int) -> list[int]:
        if self._kind.has_root:
            return [self._root] * parts
        return [chunk // parts for chunk in range(self._ranks * parts)]

    def _attempt(self, parts: int, seed: int) -> Found:
        kind, origins = self._kind, self._origins(parts)
        manner = f"in {counted(parts, 'chunk')}" + (f", try {seed + 1}" if seed else "")
        edges, moves = self._edges.for_chunks(self._nbytes / len(origins)), []
        if kind is AllToAll:
            self._doing = f"routing {manner}"
            moves = route(self._ranks, edges, parts, seed, self._report)
        if kind not in (AllToAll, AllGather, Broadcast):
            self._doing = f"summing {manner}"
            against = [Edge(b, a, loads[::-1], busy, time) for a, b, loads, busy, time in edges]
            moves = backwards(Matching(self._ranks, against, origins, seed).run(self._report))
        if kind in (AllGather, AllReduce, Broadcast):
            self._doing = f"spreading {manner}"
            moves += Matching(self._ranks, edges, origins, seed).run(self._report)
        return self._found(parts, moves, edges)

    def _found(self, parts: int, moves: list[Move], edges: list[Edge]) -> Found:
        parts *= self._ranks if self._kind is AllReduce else 1
        return Found(self._kind(self._ranks, self._root, parts), moves, finish_time(moves, edges))

    def _best_of(self, greedy: Found, chunks: int | None) -> Found:
        """The simulator judges if it can. It knows what cores cost, and how connections mingle."""
        topology, finalists = self._topology, [greedy]
        if not self._edges.is_plain or greedy.seconds > self._bound * _CLOSE:
            self._doing = "comparing"
            parts = chunks or (greedy.collective.parts if self._kind.has_root else 1)
            finalists += self._textbook(parts)

        def simulated(found: Found) -> float:
            self._report(finalists.index(found) / len(finalists))
            program = write_program("finalist", found.collective, topology, found.moves)
            return simulate(lower(program), topology, self._nbytes).seconds

        is_small = max(len(found.moves) for found in finalists) <= _MAX_SIMULATED
        if finalists[1:] and is_small and not self._edges.is_plain:
            return min(finalists, key=simulated)
        return min(finalists, key=lambda found: found.seconds)

    def _textbook(self, parts: int) -> Iterator[Found]:
        kind, origins, has_link = self._kind, self._origins(parts), self._topology.has_link
        if not all(has_link(rank - 1, rank) for rank in range(1, self._ranks)):
            return
        candidates = textbook.spreads(self._ranks, origins)
        if kind is AllToAll:
            candidates = iter([textbook.exchange(self._ranks)] * (parts == 1))
        edges = self._edges.for_chunks(self._nbytes / len(origins))
        pairs = {edge[:2] for edge in edges}
        for moves in candidates:
            self._report(0)
            if kind not in (AllToAll, AllGather, Broadcast):
                moves = backwards(moves) + moves * (kind is AllReduce)
            if all(move[1:3] in pairs for move in moves):
                yield self._found(parts, moves, edges)
