"""The cost model: a schedule's time, from a simulation of one slice. Times are in nanoseconds."""

import math
from typing import NamedTuple

from plait.compiler.plan import Protocol
from plait.compiler.verifier.graph import Graph
from plait.language.places import Place
from plait.language.schedule import Action, Back, Schedule, Wire
from plait.topology import Topology


class Link(NamedTuple):
    latency: float  # From the end of a send until its receive can start.
    message: float  # A core's time for a message, at each end.
    write: float  # A core's time for a byte, at the sender.
    read: float  # The same at the receiver.


# Set from all-reduces with each algorithm and protocol forced, on two cores of an AMD EPYC. The
# figures for TCP are estimates. Only the ratios decide anything.
_SHARED_MEMORY = {
    Protocol.ll: Link(latency=170, message=20, write=0.12, read=0.12),
    Protocol.ll128: Link(latency=180, message=20, write=0.11, read=0.11),
    Protocol.simple: Link(latency=200, message=20, write=0.08, read=0.04),
}
_TCP = Link(latency=5000, message=4000, write=0.15, read=0.15)
_STEP = 45.0
_LOCAL_BYTE = 0.015  # To read or write a rank's own memory.
_BACK_BYTE = 0.01  # To write into lines just read: a reply, or the loan that follows one.
_SWITCH = 1500.0  # For a core to change from one rank to another.


class _Slice(NamedTuple):
    span: float  # From the first step to the last.
    busiest: float  # The most that any core has to do.


class Cost:
    """The time of a schedule as a function of its lengths."""

    def __init__(
        self,
        graph: Graph,
        order: list[int],
        protocol: Protocol,
        topology: Topology,
        slice_bytes: int,
    ) -> None:
        schedule = graph.schedule
        self._parts = schedule.collective.parts
        self._slice_bytes = slice_bytes
        self._empty = _simulate(graph, order, protocol, topology, 0)
        self._full = _simulate(graph, order, protocol, topology, slice_bytes)
        self._round_trips = _has_round_trips(schedule)

    def time(self, block_bytes: int, channels: int) -> float:
        chunk = math.ceil(block_bytes / self._parts)
        slices = max(1, math.ceil(chunk / self._slice_bytes))
        filled = chunk / slices / self._slice_bytes
        span, busiest = (e + (f - e) * filled for e, f in zip(self._empty, self._full, strict=True))
        # Each further channel repeats every step on a share of the bytes.
        repeats = (channels - 1) * self._empty.busiest
        # A lane that waits for an answer starts its next slice only then. Meanwhile the lanes of
        # other channels can use the core.
        waiting = (span - busiest) / channels if self._round_trips else 0.0
        return span + repeats + (slices - 1) * (busiest + repeats + max(waiting, 0.0))


def _simulate(
    graph: Graph, order: list[int], protocol: Protocol, topology: Topology, length: int
) -> _Slice:
    crowded = topology.crowding > 1
    free = [0.0] * topology.ranks
    busy = [0.0] * topology.ranks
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
            near = topology.shares_memory(rank, operand.peer)
            link = _SHARED_MEMORY[protocol] if near else _TCP
            if isinstance(operand, Back):
                work += _BACK_BYTE * length
            elif position >= len(step.sources):
                per_byte = _BACK_BYTE if graph.has_reply(node) else link.write
                work += link.message + per_byte * length
            elif step.action is Action.MOVE or step.targets:
                moves = step.action is Action.MOVE
                sender = graph.sender[node, operand] if moves else graph.borrower[graph.lend[node]]
                delay = link.latency + crowded * _SWITCH * topology.crowding
                start = max(start, end[sender] + delay)
                work += link.message + link.read * length
        work *= topology.crowding
        busy[rank] += work
        free[rank] = end[node] = start + work
    # However little a rank has to do in a slice, it must get its core back for it.
    return _Slice(max(free), max(busy) + crowded * _SWITCH * topology.crowding)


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
