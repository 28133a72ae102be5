"""Split every step that receives and also reduces or sends, for a loader without such steps.

The receive comes first and the rest follows in the same lane. A message then leaves its connection
no later than before, so no deadlock is added.
"""

from dataclasses import replace

from plait.language.places import SCRATCH, Place
from plait.language.schedule import (
    Action,
    Lane,
    Schedule,
    Source,
    Step,
    Target,
    Wire,
    scratch_chunks,
)


def unfuse(schedule: Schedule) -> Schedule:
    if not any(_is_fused(step) for _, step in schedule.steps()):
        return schedule
    return replace(schedule, lanes=tuple(map(_unfuse_rank, schedule.lanes)))


def _is_fused(step: Step) -> bool:
    receives = any(isinstance(source, Wire) for source in step.sources)
    return receives and len(step.sources) + len(step.targets) > 2


def _unfuse_rank(lanes: tuple[Lane, ...]) -> tuple[Lane, ...]:
    spare = scratch_chunks(lanes)
    split: list[list[Step]] = []
    last: dict[tuple[int, int], tuple[int, int]] = {}  # Where each step now ends.
    for number, lane in enumerate(lanes):
        split.append(steps := [])
        for index, step in enumerate(lane):
            steps += _split(step, Place(SCRATCH, spare)) if _is_fused(step) else [step]
            last[number, index] = number, len(steps) - 1
        spare += max((s.chunks for s in lane if _is_fused(s) and len(s.sources) > 1), default=0)
    return tuple(
        tuple(
            replace(s, after=tuple(map(last.__getitem__, s.after))) if s.after else s for s in lane
        )
        for lane in split
    )


def _split(step: Step, spare: Place) -> list[Step]:
    *local, wire = step.sources
    place = next((target for target in step.targets if isinstance(target, Place)), None)
    moves: list[tuple[tuple[Source, ...], Target]]
    if not local:
        moves = [((wire,), place or spare)]
    elif local == [place] and place:
        moves = [((wire,), spare), ((place, spare), place)]
    else:
        # In place, the target may be the local operand under another name.
        moves = [((wire,), spare), ((spare, *local), spare)]
        moves += [((spare,), place)] if place else []
    moves += [((place or spare,), target) for target in step.targets if isinstance(target, Wire)]
    return [
        Step(Action.MOVE, sources, (target,), () if k else step.after, step.chunks, step.origin)
        for k, (sources, target) in enumerate(moves)
    ]
