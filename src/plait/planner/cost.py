"""The cost model: a schedule's time, from a simulation of one slice. Times are in nanoseconds."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from plait.compiler.expansion import phase_schedule
from plait.compiler.plan import Protocol
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.language.composition import Bundle, Composition
from plait.language.places import Place
from plait.language.program import Algorithm
from plait.language.schedule import Action, Back, Schedule, Wire
from plait.planner.links import SHARED_MEMORY, network_link
from plait.topology import Topology

_STEP = 45.0
_LOCAL_BYTE = 0.015  # To read or write a rank's own memory.
_BACK_BYTE = 0.01  # To write into lines just read: a reply, or the loan that follows one.
_EXPOSED = 0.25  # Of a core's work and a wire's, the share of the lesser that the greater leaves.
_SWITCH = 1500.0  # For a core to change from one rank to another.


class _Slice(NamedTuple):
    span: float  # From the first step to the last.
    core: float  # The most that any core has to do.
    wire: float  # The most that any host's interface has to carry, one way.
    calls: float  # The part of `core` that a batch of short messages pays only once.


@dataclass(frozen=True)
class Cost:
    """The time of a schedule as a function of its lengths."""

    empty: _Slice
    full: _Slice
    slice_bytes: int
    parts: int
    round_trips: bool
    interfaces: int

    def time(self, block_bytes: int, channels: int) -> float:
        chunk = math.ceil(block_bytes / self.parts)
        slices = max(1, math.ceil(chunk / self.slice_bytes))
        filled = chunk / slices / self.slice_bytes
        span, core, wire, _ = (
            e + (f - e) * filled for e, f in zip(self.empty, self.full, strict=True)
        )
        striped = wire / min(channels, self.interfaces)
        span = max(span - (wire - striped), self.empty.span + striped, core)
        # Each further channel repeats every step on a share of the bytes.
        repeats = (channels - 1) * self.empty.core
        # A lane that waits for an answer starts its next slice only then. Meanwhile the lanes of
        # other channels can use the core and the wire.
        busiest = max(core + repeats, striped) + _EXPOSED * min(core + repeats, striped)
        waiting = max(span - max(core, striped), 0.0) / channels if self.round_trips else 0.0
        return span + repeats + (slices - 1) * (busiest + waiting)


def schedule_cost(
    schedule: Schedule, protocol: Protocol, topology: Topology, slice_bytes: int
) -> Cost:
    empty, full = (_simulate(*_ordered(schedule), protocol, topology, n) for n in (0, slice_bytes))
    parts, interfaces = schedule.collective.parts, topology.network.interfaces
    return Cost(empty, full, slice_bytes, parts, _has_round_trips(schedule), interfaces)


def composition_cost(
    composition: Composition, protocol: Protocol, topology: Topology, slice_bytes: int
) -> Cost:
    """As the composition's rank sees it. A root, or rank 0, takes part in every level."""
    kinds: Counter[tuple[int, Cost, int, int]] = Counter()
    for phase in composition.own_phases():
        ranks = len(phase.group)
        hosts = (0,) * ranks if topology.shares_memory(*phase.group[:2]) else tuple(range(ranks))
        cost = _phase_cost(phase.algorithm, hosts, protocol, topology, slice_bytes)
        runs = math.ceil(max(map(Bundle.chunks, phase.bundles)) / cost.parts)
        kinds[phase.stage, cost, runs, phase.sharing] += 1

    def total(is_full: bool) -> _Slice:
        stages: dict[int, list[_Slice]] = defaultdict(list)
        for (stage, cost, runs, sharing), phases in kinds.items():
            span, core, wire, calls = cost.full if is_full else cost.empty
            later = core if is_full or cost.round_trips else core - calls
            span += (runs - 1) * (span if cost.round_trips else later)
            stages[stage] += [
                _Slice(span, core + (runs - 1) * later, runs * wire * sharing, 0)
            ] * phases
        span = core = wire = 0.0
        for loads in stages.values():
            work, carried = sum(load.core for load in loads), sum(load.wire for load in loads)
            span += max(work + max(load.span - load.core for load in loads), carried)
            core, wire = core + work, wire + carried
        return _Slice(span, core, wire, 0)

    # Stages have lanes of their own, so one waits for answers while the others work.
    parts, interfaces = composition.collective.parts, topology.network.interfaces
    return Cost(total(False), total(True), slice_bytes, parts, False, interfaces)


@lru_cache(maxsize=256)
def _phase_cost(
    algorithm: Algorithm,
    hosts: tuple[int, ...],
    protocol: Protocol,
    job: Topology,
    slice_bytes: int,
) -> Cost:
    schedule = phase_schedule(algorithm, len(hosts))
    if hosts[-1] and protocol is not Protocol.simple:  # Only the slice's length differs.
        protocol = Protocol.simple
    return schedule_cost(schedule, protocol, replace(job, hosts=hosts, nodes=()), slice_bytes)


@lru_cache(maxsize=32)
def _ordered(schedule: Schedule) -> tuple[Graph, list[int]]:
    graph = Graph(schedule)
    return graph, find_order(graph)


def _simulate(
    graph: Graph, order: list[int], protocol: Protocol, topology: Topology, length: int
) -> _Slice:
    hosts, crowding = topology.hosts, topology.crowding
    near, far = SHARED_MEMORY[protocol], network_link(topology.network)
    switch = (crowding > 1) * _SWITCH * crowding
    free, busy, calls = ([0.0] * topology.ranks for _ in range(3))
    carried: Counter[tuple[int, bool]] = Counter()  # Messages, by host and direction.
    end = [0.0] * len(order)
    for node in order:
        step, rank = graph.steps[node], graph.sites[node].rank
        start = max([free[rank], *(end[other] for other in graph.local[node])])
        work = _STEP
        targets = step.targets[:1] if step.action is Action.LEND else step.targets
        for position, operand in enumerate((*step.sources, *targets)):
            if isinstance(operand, Place):
                work += _LOCAL_BYTE * length
                continue
            link = near if hosts[rank] == hosts[operand.peer] else far
            sends = position >= len(step.sources)
            if isinstance(operand, Back):
                work += _BACK_BYTE * length
            elif sends:
                work += link.post + (_BACK_BYTE if graph.has_reply(node) else link.write) * length
            elif step.action is Action.MOVE or step.targets:
                moves = step.action is Action.MOVE
                sender = graph.sender[node, operand] if moves else graph.borrower[graph.lend[node]]
                start = max(start, end[sender] + link.latency + link.wire * length + switch)
                work += link.take + link.read * length
            if link is far:
                carried[hosts[rank], sends] += 1
                calls[rank] += link.batches * (link.post if sends else link.take) * crowding
        work *= crowding
        busy[rank] += work
        free[rank] = end[node] = start + work
    wire = max(carried.values(), default=0) * far.wire * length
    # However little a rank has to do in a slice, it must get its core back for it.
    return _Slice(max(free), max(busy) + switch, wire, max(calls) + switch)


def _has_round_trips(schedule: Schedule) -> bool:
    for lanes in schedule.lanes:
        for lane in lanes:
            sent = False
            for step in lane:
                receives = any(isinstance(source, Wire) for source in step.sources)
                if sent and receives and step.targets:
                    return True
                sent |= any(isinstance(target, Wire) for target in step.targets)
    return False
