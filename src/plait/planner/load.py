"""What one slice of a schedule asks of cores and wires. Times are in nanoseconds."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from plait.compiler.plan import Protocol
from plait.compiler.verifier.graph import Graph
from plait.language.places import Place
from plait.language.schedule import Action, Back
from plait.planner.links import LOCAL_BYTE, SHARED_MEMORY, STEP, network_cost, slowdown
from plait.topology import Topology

_BACK_BYTE = 0.01  # To write into lines just read: a reply, or the loan that follows one.
_SWITCH = 1500.0  # For a core to change from one rank to another.


class Load(NamedTuple):
    span: float  # From the first step to the last, if every rank has a core.
    core: float  # The most that any rank has to do.
    mean: float  # The same on average.
    wire: float  # The most that any host's interface has to carry, one way.
    calls: float  # The part of `core` that a batch of short messages pays only once.


def local_sum(operands: int, length: int) -> Load:
    """One step on a rank's own memory."""
    work = STEP + LOCAL_BYTE * length * (operands + 1)
    return Load(work, work, work, 0, 0)


def slice_load(
    graph: Graph,
    order: list[int],
    protocol: Protocol,
    topology: Topology,
    length: int,
    lasting: Container[int] = (),
) -> Load:
    """For chunks of this length. The steps in `lasting` do not copy what they send to the wire."""
    hosts = topology.hosts
    near, far = SHARED_MEMORY[protocol], network_cost(topology.network)
    switch = (topology.crowding > 1) * _SWITCH * topology.crowding
    free, busy, calls = ([0.0] * topology.ranks for _ in range(3))
    carried: Counter[tuple[int, bool]] = Counter()  # Messages, by host and direction.
    partners: set[tuple[int, int]] = set()
    end = [0.0] * len(order)
    for node in order:
        step, rank = graph.steps[node], graph.sites[node].rank
        start = max([free[rank], *(end[other] for other in graph.local[node])])
        work = STEP
        targets = step.targets[:1] if step.action is Action.LEND else step.targets
        for position, operand in enumerate((*step.sources, *targets)):
            if isinstance(operand, Place):
                work += LOCAL_BYTE * length
                continue
            link = near if hosts[rank] == hosts[operand.peer] else far
            sends = position >= len(step.sources)
            if isinstance(operand, Back):
                work += _BACK_BYTE * length
            elif sends and graph.has_reply(node):
                work += link.post + _BACK_BYTE * length
            elif sends:
                work += (
                    link.post
                    + (link.hand if link is far and node in lasting else link.write) * length
                )
            elif step.action is Action.MOVE or step.targets:
                if step.action is Action.MOVE:
                    sender = graph.senders[node][position]
                else:
                    sender = graph.borrower[graph.lend[node]]
                start = max(start, end[sender] + link.latency + link.wire * length + switch)
                work += link.take + link.read * length
            if link is far:
                carried[hosts[rank], sends] += 1
                if sends:
                    partners.add((hosts[rank], hosts[operand.peer]))
                calls[rank] += link.batches * (link.post if sends else link.take)
        busy[rank] += work
        free[rank] = end[node] = start + work
    flows = max(Counter(host for host, _ in partners).values(), default=1)
    wire = max(carried.values(), default=0) * far.wire * length * slowdown(flows)
    # However little a rank has to do in a slice, it must get its core back for it.
    # Cells let a sender run twice as far ahead, so where it can, that is needed half as often.
    if graph.schedule.collective.has_root and protocol is not Protocol.simple:
        switch /= 2
    return Load(max(free), max(busy) + switch, sum(busy) / len(busy), wire, max(calls) + switch)
