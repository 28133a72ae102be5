"""Deal each rank's steps into lanes that can advance independently."""

from plait._util.union_find import Partition
from plait.compiler.passes.timeline import Draft, Timeline
from plait.language.schedule import Connection, Lane, Schedule, Step


def assign_lanes(timeline: Timeline) -> Schedule:
    by_rank: list[list[Draft]] = [[] for _ in range(timeline.collective.ranks)]
    for draft in timeline.drafts:
        by_rank[draft.rank].append(draft)
    lanes = tuple(freeze(drafts, deal(drafts)) for drafts in by_rank)
    return Schedule(timeline.name, timeline.collective, lanes)


def deal(drafts: list[Draft]) -> list[list[Draft]]:
    """One rank's lanes. Steps that share a connection share a lane, which keeps them in order."""
    tied = Partition[Connection]()
    for draft in drafts:
        ends = list(draft.ends())
        for end in ends[1:]:
            tied.join(ends[0], end)

    # Lanes that start with a send come first, so that peers have work while this rank has its own.
    numbers: dict[Connection | None, int] = {}
    lanes: dict[Draft, int] = {}
    for draft in drafts:
        if first := next(draft.ends(), None):
            lanes[draft] = numbers.setdefault(tied.leader(first), len(numbers))
        elif draft.after:
            lanes[draft] = lanes[draft.after[0]]
        else:
            lanes[draft] = numbers.setdefault(None, len(numbers))
    dealt: list[list[Draft]] = [[] for _ in numbers]
    for draft, lane in lanes.items():
        dealt[lane].append(draft)
    return dealt


def freeze(drafts: list[Draft], dealt: list[list[Draft]]) -> tuple[Lane, ...]:
    lane_of = {draft: number for number, lane in enumerate(dealt) for draft in lane}
    lanes: list[list[Step]] = [[] for _ in dealt]
    awaited: list[dict[int, int]] = [{} for _ in dealt]
    index_of: dict[Draft, int] = {}
    for draft in drafts:
        lane = lane_of[draft]
        index_of[draft] = len(lanes[lane])
        # A lane need not wait again for what one of its earlier steps has waited for.
        after = {}
        for other in draft.after:
            if lane_of[other] != lane and index_of[other] > awaited[lane].get(lane_of[other], -1):
                after[lane_of[other]] = awaited[lane][lane_of[other]] = index_of[other]
        waits = tuple(sorted(after.items()))
        operands = tuple(draft.sources), tuple(draft.targets)
        lanes[lane].append(
            Step(draft.action, *operands, waits, draft.chunks, quantizes=draft.quantizes)
        )
    return tuple(tuple(steps) for steps in lanes)
