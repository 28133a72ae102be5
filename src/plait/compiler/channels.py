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
    channels = schedule.channels()

    def moved(operand: _Operand, copy: int) -> _Operand:
        if isinstance(operand, Wire | Back):
            return replace(operand, channel=operand.channel + copy * channels)
        return Place(operand.buffer, operand.position * copies + copy)

    def copied(lane: Lane, copy: int, first_lane: int) -> Lane:
        return tuple(
            Step(
                step.action,
                tuple(moved(source, copy) for source in step.sources),
                tuple(moved(target, copy) for target in step.targets),
                tuple((first_lane + other, index) for other, index in step.after),
            )
            for step in lane
        )

    lanes = tuple(
        tuple(copied(lane, copy, copy * len(own)) for copy in range(copies) for lane in own)
        for own in schedule.lanes
    )
    collective = replace(schedule.collective, parts=schedule.collective.parts * copies)
    return Schedule(schedule.name, collective, lanes)
