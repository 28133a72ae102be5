"""Which schedule a kernel runs, in which protocol, on how many lanes and channels."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from plait.compiler import verify
from plait.compiler.binding import bind
from plait.compiler.joining import join_lanes
from plait.compiler.plan import Plan, Precision, Protocol
from plait.compiler.verifier.graph import Graph
from plait.gpu import layout
from plait.language.schedule import Schedule, scratch_chunks
from plait.planner.choice import WORTH_NARROWING, Constraints, find_candidates, planned_length
from plait.planner.narrowing import ALWAYS_EXACT_BYTES, Narrowing
from plait.topology import Topology

# A kernel has every step written out, and one of this many takes about a minute to compile.
_MOST_STEPS = 128

_MOST_LANES = 8
_LEAST_SLICE = 4096

# Seconds for a step with nothing to move, and for a thread block to load or store a byte.
_STEP = {Protocol.ll: 0.7e-6, Protocol.simple: 2.0e-6}
_BYTE = {Protocol.ll: 1 / 30e9, Protocol.simple: 1 / 60e9}

# One more channel is worth its flags once each has so many bytes of a chunk.
_PER_CHANNEL = {Protocol.ll: 4096, Protocol.simple: 8192}


class Unsuitable(ValueError):
    """No kernel can run the call."""


@dataclass(frozen=True, eq=False)
class Way:
    """`schedule` has no loans, and its lanes are joined."""

    schedule: Schedule
    protocol: Protocol
    topology: Topology
    narrowing: Narrowing | None
    private_lengths: bool
    forced_channels: int | None

    @cached_property
    def lanes(self) -> int:
        return max(*map(len, self.schedule.lanes), 1)

    @cached_property
    def wire_channels(self) -> int:
        return self.schedule.channels()

    @cached_property
    def _scratch(self) -> int:
        return max(*map(scratch_chunks, self.schedule.lanes), 1)

    @cached_property
    def most_channels(self) -> int:
        """Zero if it does not fit at all."""
        return min(
            layout.MOST_BLOCKS // self.lanes,
            layout.CONNECTIONS // self.wire_channels,
            layout.SCRATCH_BYTES // (self._scratch * layout.SLICE_BYTES[Protocol.ll]),
        )

    @cached_property
    def slice_bytes(self) -> int:
        room = layout.SCRATCH_BYTES // (self._scratch * self.most_channels)
        return min(layout.SLICE_BYTES[self.protocol], room // _LEAST_SLICE * _LEAST_SLICE)

    def channels(self, block_bytes: int) -> int:
        """With private lengths no rank knows what the others have, so length cannot count."""
        wanted = math.ceil(
            block_bytes / self.schedule.collective.parts / _PER_CHANNEL[self.protocol]
        )
        wanted = self.forced_channels or (self.most_channels if self.private_lengths else wanted)
        return max(min(wanted, self.most_channels), 1)

    def plan(self, rank: int) -> Plan:
        precision = self.narrowing.precision if self.narrowing else Precision.exact
        arguments = self.protocol, self.slice_bytes, self.private_lengths, None, precision
        return bind(self.schedule, rank, *arguments)

    def time(self, block_bytes: int) -> float:
        """Seconds: the longest chain of steps in each turn, or else the busiest link."""
        graph, channels = _graph(self.schedule), self.channels(block_bytes)
        chunk = block_bytes / self.schedule.collective.parts
        turns = max(math.ceil(chunk / channels / self.slice_bytes), 1)
        ends = [0.0] * len(graph.steps)
        for node in verify(self.schedule)._order:
            step, rank = graph.steps[node], graph.sites[node].rank
            arrivals = [
                ends[sender] + self._latency(graph.sites[sender].rank, rank)
                for sender in graph.senders.get(node, {}).values()
            ]
            start = max([0.0, *arrivals, *(ends[before] for before in graph.local[node])])
            moved = chunk / channels / turns * (len(step.sources) + len(step.targets))
            ends[node] = start + _STEP[self.protocol] + moved * _BYTE[self.protocol]
        chain = max(ends, default=0.0)
        return max(turns * chain, chunk * self._link_time + chain / 2)

    def _route(self, sender: int, receiver: int) -> list[int]:
        return list(self.topology.routes.between(sender, receiver) or ())

    def _latency(self, sender: int, receiver: int) -> float:
        links = self.topology.links or ()
        return sum(links[number].latency for number in self._route(sender, receiver))

    @cached_property
    def _link_time(self) -> float:
        """The busiest link's seconds for each byte of a chunk."""
        graph, links = _graph(self.schedule), self.topology.links or ()
        loads: Counter[int] = Counter()
        for (sender, receiver, _), sends in graph.sends.items():
            loads.update(self._route(sender, receiver) * len(sends))
        busiest = max((count / links[k].bandwidth for k, count in loads.items()), default=0.0)
        wire = self.narrowing.wire if self.narrowing else 2 if self.protocol is Protocol.ll else 1
        return busiest * wire


_graph = lru_cache(maxsize=256)(Graph)
_joined = lru_cache(maxsize=256)(join_lanes)


def ranked_ways(
    collective: str, topology: Topology, root: int, constraints: Constraints, block_bytes: int
) -> list[tuple[Way, float]]:
    """Each with its predicted seconds, and the one to take first. All ranks find the same."""
    length = planned_length(1 << 62 if constraints.private_lengths else block_bytes)
    return _ranked(collective, topology, root, constraints, length)


@lru_cache(maxsize=1024)
def _ranked(
    collective: str, topology: Topology, root: int, constraints: Constraints, length: int
) -> list[tuple[Way, float]]:
    def rank(wanted: Constraints) -> list[tuple[Way, float]]:
        # A call with private lengths may well be short, so lanes count as much as links.
        sample = 64 << 10 if wanted.private_lengths else length
        timed = [(way, way.time(sample)) for way in _ways(collective, topology, root, wanted)]
        return sorted(timed, key=lambda row: row[1])

    exact, narrowing = replace(constraints, narrowing=None), constraints.narrowing
    if not narrowing or narrowing.wire >= 1 or topology.ranks == 1:
        return rank(exact)
    if not constraints.may_be_exact:
        return rank(constraints)
    blocks = 1 if collective == "all_reduce" else topology.ranks
    if constraints.in_rank_order or length <= planned_length(ALWAYS_EXACT_BYTES // blocks):
        return rank(exact)
    first, second = rank(exact), rank(constraints)
    return second + first if first[0][1] > WORTH_NARROWING * second[0][1] else first + second


@lru_cache(maxsize=256)
def _ways(collective: str, topology: Topology, root: int, wanted: Constraints) -> list[Way]:
    protocols = list(layout.SLOTS)
    if wanted.protocol is Protocol.simple or wanted.narrowing or wanted.private_lengths:
        protocols = [Protocol.simple]
    elif wanted.protocol is not None:
        protocols = [Protocol.ll]
    # The engine's `ll` has no loans either.
    plain = replace(wanted, protocol=Protocol.ll, channels=1)
    ways = []
    for candidate in find_candidates(collective, topology, root, plain, seals=False):
        together, apart = _joined(candidate.schedule, 1), _joined(candidate.schedule, _MOST_LANES)
        if max(len(lane) for own in together.lanes for lane in own or [()]) > _MOST_STEPS:
            continue
        narrowing = wanted.narrowing if together.narrows else None
        ways += [
            Way(schedule, protocol, topology, narrowing, wanted.private_lengths, wanted.channels)
            for schedule in [together, apart][: 1 + (apart.lanes != together.lanes)]
            for protocol in protocols
        ]
    if not (ways := [way for way in ways if way.most_channels]):
        raise Unsuitable(
            f"a kernel runs up to {_MOST_STEPS} steps on up to {layout.CONNECTIONS} channels"
        )
    return ways
