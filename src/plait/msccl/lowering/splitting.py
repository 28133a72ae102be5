"""Split steps into several in the same lane."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate

from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.errors import VerificationError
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
    """For a loader without steps that receive and also reduce or send.

    The receive comes first, so a message leaves its connection no later than before, and no
    deadlock is added.
    """
    if not any(_is_fused(step) for _, step in schedule.steps()):
        return schedule
    return replace(schedule, lanes=tuple(map(_unfuse_rank, schedule.lanes)))


def blocking_step(schedule: Schedule) -> VerificationError | None:
    """The deadlock, if any, when a loader sends each chunk of a step alone, as for long arrays."""
    if all(step.chunks == 1 for own in schedule.lanes for lane in own for step in lane):
        return None

    def singles(_: int, step: Step) -> list[Step]:  # Only their messages matter.
        return [replace(step, chunks=1), *[replace(step, chunks=1, after=())] * (step.chunks - 1)]

    try:
        find_order(
            Graph(replace(schedule, lanes=tuple(_split(own, singles) for own in schedule.lanes)))
        )
    except VerificationError as error:
        return error
    return None


def _split(
    lanes: tuple[Lane, ...], parts: Callable[[int, Step], Iterable[Step]]
) -> tuple[Lane, ...]:
    """`parts` gets a step with the number of its lane."""
    split: list[list[Step]] = [[] for _ in lanes]
    last: dict[tuple[int, int], tuple[int, int]] = {}  # Where each step now ends.
    for number, (lane, steps) in enumerate(zip(lanes, split, strict=True)):
        for index, step in enumerate(lane):
            steps += parts(number, step)
            last[number, index] = number, len(steps) - 1
    return tuple(
        tuple(
            replace(s, after=tuple(map(last.__getitem__, s.after))) if s.after else s for s in lane
        )
        for lane in split
    )


def _is_fused(step: Step) -> bool:
    receives = any(isinstance(source, Wire) for source in step.sources)
    return receives and len(step.sources) + len(step.targets) > 2


def _unfuse_rank(lanes: tuple[Lane, ...]) -> tuple[Lane, ...]:
    needs = (max((s.chunks for s in lane if _needs_room(s)), default=0) for lane in lanes)
    spares = [Place(SCRATCH, start) for start in accumulate(needs, initial=scratch_chunks(lanes))]
    return _split(lanes, lambda lane, s: _unfused(s, spares[lane]) if _is_fused(s) else [s])


def _needs_room(step: Step) -> bool:
    return _is_fused(step) and len(step.sources) > 1


def _unfused(step: Step, spare: Place) -> list[Step]:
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
