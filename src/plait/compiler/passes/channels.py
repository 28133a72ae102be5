"""Split a schedule across parallel connections."""

from dataclasses import replace
from typing import TypeVar

from plait.language.places import Place
from plait.language.schedule import Back, Lane, Schedule, Source, Step, Target, Wire

_Operand = TypeVar("_Operand", Source, Target)


def split_channels(schedule: Schedule, copies: int) -> Schedule:
    """Cut every chunk into `copies`, each with lanes and channels of its own.

    While one copy waits for a reply, another has something to send.
    """
    if copies == 1:
        return schedule
    assert schedule.most_chunks == 1  # Within one copy, a range's chunks are no longer adjacent.
    lanes = tuple(_split_lanes(own, copies) for own in schedule.lanes)
    collective = replace(schedule.collective, parts=schedule.collective.parts * copies)
    return replace(schedule, collective=collective, lanes=lanes, terms=None)


def _split_lanes(own: tuple[Lane, ...], copies: int) -> tuple[Lane, ...]:
    """One rank's. A channel's copies have consecutive numbers, and so take different interfaces."""

    def moved(operand: _Operand, copy: int) -> _Operand:
        if isinstance(operand, Wire | Back):
            return type(operand)(operand.peer, operand.channel * copies + copy)
        return Place(operand.buffer, operand.position * copies + copy)

    def copied(lane: Lane, copy: int) -> Lane:
        return tuple(
            Step(
                step.action,
                tuple(moved(source, copy) for source in step.sources),
                tuple(moved(target, copy) for target in step.targets),
                tuple((copy * len(own) + other, index) for other, index in step.after),
                quantizes=step.quantizes,
            )
            for step in lane
        )

    return own if copies == 1 else tuple(copied(lane, c) for c in range(copies) for lane in own)
