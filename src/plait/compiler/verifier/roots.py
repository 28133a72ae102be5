"""Find the root of a schedule whose source does not state one."""

from dataclasses import replace

from plait.compiler.verifier import verify
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.errors import VerificationError
from plait.language.collectives import Broadcast, Scatter
from plait.language.schedule import Schedule

_MOST_TRIES = 8  # More than one only where data also flows away from the root.


def verify_with_any_root(schedule: Schedule) -> Schedule:
    """The schedule with the root for which it is right, or the likeliest root's error."""
    errors = []
    for root in _likely_roots(schedule)[:_MOST_TRIES]:
        rooted = replace(schedule, collective=replace(schedule.collective, root=root))
        try:
            verify(rooted)
        except VerificationError as error:
            error.args = (f"{error}\nThe root is taken to be rank {root}.",)
            errors.append(error)
        else:
            return rooted
    raise errors[0]


def _likely_roots(schedule: Schedule) -> list[int]:
    graph, ranks = Graph(schedule), range(schedule.collective.ranks)
    order = [node for node in find_order(graph) if graph.steps[node].sources]
    if isinstance(schedule.collective, Broadcast | Scatter):  # Only the root has data to start on.
        return [graph.sites[order[0]].rank if order else 0]
    heard = [1 << rank for rank in ranks]  # From whom, as a mask.
    known: dict[int, int] = {}  # The same at each step.
    for node in order:
        rank = graph.sites[node].rank
        for send in graph.senders[node].values():
            heard[rank] |= known[send]
        known[node] = heard[rank]
    most = max(mask.bit_count() for mask in heard)
    return [rank for rank in ranks if heard[rank].bit_count() == most]
