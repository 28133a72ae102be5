"""Find the root of a schedule whose source does not state one."""

from contextlib import suppress
from dataclasses import replace

from plait.compiler.verifier import verify
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.compiler.verifier.results import count_finished
from plait.errors import VerificationError
from plait.language.cells import cells_apart, cells_in_one_array
from plait.language.collectives import Broadcast, Scatter
from plait.language.schedule import Schedule


def verify_with_any_root(schedule: Schedule) -> Schedule:
    """The schedule with the root for which it is right, or the likeliest root's error."""
    root = _likeliest_root(schedule)
    rooted = replace(schedule, collective=replace(schedule.collective, root=root))
    try:
        verify(rooted)
    except VerificationError as error:
        error.args = (f"{error}\nThe root is taken to be rank {root}.",)
        raise
    return rooted


def _likeliest_root(schedule: Schedule) -> int:
    graph, collective, attributes = Graph(schedule), schedule.collective, schedule.terms
    order = find_order(graph)
    if isinstance(collective, Broadcast | Scatter):  # Only the root has data to start on.
        return next((graph.sites[node].rank for node in order if graph.steps[node].sources), 0)
    assert attributes
    modes = [cells_apart] * attributes.out_of_place + [cells_in_one_array] * attributes.in_place
    with suppress(VerificationError):  # Then it is wrong for any root.
        counts = [count_finished(graph, order, cells(collective)) for cells in modes]
        return max(range(collective.ranks), key=lambda rank: sum(each[rank] for each in counts))
    return 0
