"""Find the sends whose payload lies in the caller's array, and stays there until it is received.

A transport may read such a payload at any time up to then, and so need not copy it.
"""

from collections import defaultdict

from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.races import Precedence
from plait.language.places import SCRATCH, Place
from plait.language.schedule import Action


def find_stable(graph: Graph, order: list[int]) -> dict[int, Place]:
    """The place for each such step. It holds whether the call is in place or not."""
    if graph.schedule.most_chunks > 1:  # Their slices are not one piece of memory.
        return {}
    collective, precedence = graph.schedule.collective, Precedence(graph, order)
    ranks = range(collective.ranks)
    apart = _find(graph, order, precedence, [{} for _ in ranks])
    in_place = _find(graph, order, precedence, [collective.aliases(rank) for rank in ranks])
    return {node: place for node, place in apart.items() if node in in_place}


def _find(
    graph: Graph, order: list[int], precedence: Precedence, aliases: list[dict[Place, Place]]
) -> dict[int, Place]:
    receivers: dict[int, list[int]] = defaultdict(list)
    for send, receive in graph.messages():
        receivers[send].append(receive)

    stable = {}
    later_writers: dict[tuple[int, Place], list[int]] = defaultdict(list)
    for node in reversed(order):
        step, rank = graph.steps[node], graph.sites[node].rank
        same = aliases[rank]
        copied = step.sources if step.action is Action.MOVE and len(step.sources) == 1 else ()
        holders = (each for each in (*copied, *step.targets) if isinstance(each, Place))
        place = next((each for each in holders if each.buffer is not SCRATCH), None)
        if place and step.action is Action.MOVE and receivers[node]:
            writers = later_writers[rank, same.get(place, place)]
            if all(precedence.holds(r, writer) for r in receivers[node] for writer in writers):
                stable[node] = place
        onto_itself = [same.get(source) for source in copied if isinstance(source, Place)]
        for target in step.targets:
            if isinstance(target, Place) and target not in onto_itself:
                later_writers[rank, target].append(node)
    return stable
