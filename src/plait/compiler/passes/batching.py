"""Gather each lane's independent steps into batches, which a thread block runs side by side."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from plait.compiler.verifier import analyze
from plait.compiler.verifier.batches import BatchSizes
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import remote_waits
from plait.language.cells import Cells, cells_apart, cells_overlaid
from plait.language.places import Place
from plait.language.schedule import Schedule, Step


def batch_steps(schedule: Schedule, most: int) -> tuple[Schedule, BatchSizes]:
    """The schedule with its lanes in a new order, and batches of up to `most` steps.

    A step's level is one more than that of anything it must follow, on any rank. The steps of a
    batch have one level, so a batch waits only for lower ones and no deadlock is added. They also
    have equally many sources. The lanes must have been joined. Neither result is verified yet.
    """
    levels = iter(_levels(schedule))
    lanes, sizes = [], []
    for own in schedule.lanes:
        keyed = [[((next(levels), *_shape(step)), step) for step in lane] for lane in own]
        for lane in keyed:
            lane.sort(key=lambda entry: entry[0])
        lanes.append(tuple(tuple(step for _, step in lane) for lane in keyed))
        runs = [[len(list(run)) for _, run in groupby(key for key, _ in lane)] for lane in keyed]
        sizes.append(tuple(tuple(n for run in lane for n in _cut(run, most)) for lane in runs))
    return replace(schedule, lanes=tuple(lanes)), tuple(sizes)


def share_rows(loads: Sequence[int], rows: int) -> list[int]:
    """How many rows each step of a batch gets, so that the busiest row has the least to do."""
    shares = [1] * len(loads)
    for _ in range(rows - len(loads) if loads else 0):
        shares[max(range(len(loads)), key=lambda k: loads[k] / shares[k])] += 1
    return shares


def _shape(step: Step) -> tuple[int, bool]:
    return len(step.sources), step.quantizes


def _cut(count: int, most: int) -> list[int]:
    """Into as few runs as it takes, of nearly equal length."""
    runs = -(-count // most)
    return [(count + k) // runs for k in range(runs)]


def _levels(schedule: Schedule) -> list[int]:
    graph = Graph(schedule)
    waits, levels = remote_waits(graph), [0] * len(graph.steps)
    views = cells_apart(schedule.collective), cells_overlaid(schedule.collective)
    # The least level at which something may next be read, and written.
    readable: dict[object, int] = defaultdict(int)
    writable: dict[object, int] = defaultdict(int)
    for node in analyze(schedule).order:
        reads, writes = _uses(graph.steps[node], graph.sites[node].rank, views)
        level = levels[node] = max(
            *(levels[other] + 1 for other in waits[node]),
            *(readable[each] for each in reads),
            *(writable[each] for each in writes),
        )
        for each in reads:
            writable[each] = max(writable[each], level + 1)
        for each in writes:
            readable[each] = writable[each] = level + 1
    return levels


def _uses(step: Step, rank: int, views: tuple[Cells, ...]) -> tuple[list[object], list[object]]:
    """What it reads and writes, in place and out of place. Using a connection writes that end."""
    reads: list[object] = []
    writes: list[object] = []
    for side, operands in enumerate((step.sources, step.targets)):
        writes += [(rank, side, each) for each in operands if not isinstance(each, Place)]
    for number, cells in enumerate(views):
        sources, targets = (
            [(number, cells[rank][p.buffer] + p.position) for p in side if isinstance(p, Place)]
            for side in (step.sources, step.targets)
        )
        copies = len(step.sources) == 1 and not step.quantizes
        reads += sources
        writes += [cell for cell in targets if not (copies and cell in sources)]
    return reads, writes
