"""Prove that a schedule stays right when runs of a lane's steps are carried out as batches.

A batch waits for all its messages and for room on all its connections, moves the data of all its
steps at the same time, and only then tells its peers. That keeps every order between batches, so
what remains to be shown is that no batch races with itself, and that the longer waits can end.
"""

from itertools import pairwise

from plait.compiler.verifier import analyze
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import order_steps, remote_waits
from plait.compiler.verifier.races import Precedence, find_race
from plait.errors import VerificationError
from plait.language.cells import cells_apart, cells_overlaid
from plait.language.schedule import Schedule

# For each rank and lane, how many steps each of its batches has.
BatchSizes = tuple[tuple[tuple[int, ...], ...], ...]


class _BetweenBatches(Precedence):
    """What the ordinary proof has found ordered still is, unless it lies in one batch."""

    def __init__(self, batch_of: list[range]) -> None:
        self._batch_of = batch_of

    def holds(self, first: int, second: int) -> bool:
        return second not in self._batch_of[first]


def verify_batches(schedule: Schedule, sizes: BatchSizes) -> list[range]:
    """The batches in an order in which they can run, each as the numbers of its steps."""
    analysis, graph = analyze(schedule), Graph(schedule)
    lengths = [[len(lane) for lane in own] for own in schedule.lanes]
    if [[sum(lane) for lane in own] for own in sizes] != lengths:
        raise VerificationError(f"the batches of {schedule.name} do not cover its lanes")
    batch_of: list[range] = []
    for size in (size for own in sizes for lane in own for size in lane):
        batch_of += [range(len(batch_of), len(batch_of) + size)] * size

    for users in (*graph.sends.values(), *graph.receives.values()):
        for earlier, node in pairwise(users):
            if earlier in batch_of[node]:
                problem = f"its batch uses the same connection in\n  {graph.describe(earlier)}"
                raise graph.error("race", node, problem)
    views = [cells_apart, cells_overlaid] if analysis.verdict.in_place else [cells_apart]
    for view in views:
        cells = view(schedule.collective)
        if race := find_race(graph, analysis.order, _BetweenBatches(batch_of), cells, False):
            raise race

    waits: list[list[int]] = [[] for _ in graph.steps]
    for node, awaited in enumerate(remote_waits(graph)):
        waits[batch_of[node][0]] += [batch_of[other][-1] for other in awaited]
    return [batch_of[node] for node in order_steps(graph, waits) if node == batch_of[node][-1]]
