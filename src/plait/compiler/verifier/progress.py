"""Prove that every step gets to run when connections hold no more than they promise to."""

from itertools import groupby

from plait.compiler.verifier.graph import Graph
from plait.errors import VerificationError


def find_order(graph: Graph) -> list[int]:
    """An order in which the steps can run.

    What a step waits for never depends on timing, so if one order finishes, all do.
    """
    return order_steps(graph, remote_waits(graph))


def remote_waits(graph: Graph) -> list[list[int]]:
    """For each step, those that it waits for because of a message, a loan or a full connection."""
    waits: list[list[int]] = [[] for _ in graph.steps]
    for send, receive in graph.messages():
        waits[receive].append(send)
    for lend, reclaim in graph.reclaim.items():
        waits[reclaim].append(graph.borrower[lend])
    for connection, sends in graph.sends.items():
        later = sends[graph.schedule.capacity :]
        for send, earlier, receive in zip(later, sends, graph.receives[connection], strict=False):
            waits[send].append(receive)
            # A reply lies in the same room until it is taken.
            if earlier in graph.reclaim and graph.has_reply(earlier):
                waits[send].append(graph.reclaim[earlier])
    return waits


def order_steps(graph: Graph, remote: list[list[int]]) -> list[int]:
    """An order in which each step follows its `remote` waits, its lane and its dependencies."""
    waits = [local + others for local, others in zip(graph.local, remote, strict=True)]
    missing = [len(before) for before in waits]
    followers: list[list[int]] = [[] for _ in waits]
    for node, before in enumerate(waits):
        for other in before:
            followers[other].append(node)
    order = [node for node, count in enumerate(missing) if count == 0]
    for node in order:
        for follower in followers[node]:
            missing[follower] -= 1
            if missing[follower] == 0:
                order.append(follower)
    if len(order) < len(waits):
        raise _deadlock(graph, waits, missing)
    return order


def _deadlock(graph: Graph, waits: list[list[int]], missing: list[int]) -> VerificationError:
    seen: dict[int, int] = {}
    node = next(node for node, count in enumerate(missing) if count)
    while node not in seen:
        seen[node] = len(seen)
        node = next(other for other in waits[node] if missing[other])
    cycle = list(seen)[seen[node] :]
    # Of a run of steps that each wait for the one before in their lane, only the ends are shown.
    runs = [list(run) for _, run in groupby(cycle, lambda member: graph.sites[member][:2])]
    cycle = [member for run in runs for member in dict.fromkeys((run[0], run[-1]))]
    lines = [f"\n  {graph.describe(member)}, waits for" for member in cycle[:8]]
    if len(cycle) > 8:
        lines.append(f"\n  {len(cycle) - 8} more steps, the last of which waits for")
    room = graph.schedule.capacity
    problem = f"deadlock, with room for {room} messages on a connection{''.join(lines)}"
    return graph.error("deadlock", node, problem)
