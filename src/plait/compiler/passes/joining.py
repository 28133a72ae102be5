"""Join lanes until none waits for another, for an executor in which that would be slow."""

from collections import defaultdict
from dataclasses import replace

from plait._util.union_find import Partition
from plait.compiler.verifier import analyze
from plait.language.cells import cells_overlaid
from plait.language.places import Place
from plait.language.schedule import Lane, Schedule, Step


def join_lanes(schedule: Schedule, most: int) -> Schedule:
    """Each rank is left with up to `most` lanes, none of which writes what another touches.

    Steps keep the order in which the proof ran them, which is as early as each can. That is one
    order for all ranks, so no deadlock is added. The schedule must have no loans.
    """
    groups = [_groups(schedule, rank, most) for rank in range(len(schedule.lanes))]
    joined: list[dict[int, list[Step]]] = [defaultdict(list) for _ in groups]
    steps = list(schedule.steps())
    for site, step in map(steps.__getitem__, analyze(schedule).order):
        if step.sources:
            joined[site.rank][groups[site.rank][site.lane]].append(replace(step, after=()))
    lanes: tuple[tuple[Lane, ...], ...] = tuple(
        tuple(tuple(own[group]) for group in sorted(own)) for own in joined
    )
    return replace(schedule, lanes=lanes)


def _groups(schedule: Schedule, rank: int, most: int) -> list[int]:
    """For each lane, the one that it becomes part of."""
    lanes, cells = schedule.lanes[rank], cells_overlaid(schedule.collective)[rank]
    ties: list[set[int]] = []
    users: dict[int, set[int]] = defaultdict(set)
    written = set()
    for number, lane in enumerate(lanes):
        for step in lane:
            ties.append({number, *(other for other, _ in step.after)})
            for place in (*step.sources, *step.targets):
                if isinstance(place, Place):
                    users[cell := cells[place.buffer] + place.position].add(number)
                    written |= {cell} if place in step.targets else set()
    tied = Partition[int]()
    for first, *others in ties + [users[cell] for cell in written]:
        for other in others:
            tied.join(first, other)
    groups: dict[int, int] = {}
    return [groups.setdefault(tied.leader(lane), len(groups)) % most for lane in range(len(lanes))]
