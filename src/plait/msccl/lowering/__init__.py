"""Lowering for MSCCL's loaders, which take less than the engine does.

A lane has one channel, and at most one peer to receive from and one to send to. A step has at most
two sources, and there are no loans. In return, a step may move several adjacent chunks.
"""

from typing import NamedTuple

from plait._util.garbage import no_collection
from plait.compiler.verifier import verify
from plait.errors import VerificationError
from plait.language.cells import cells_apart, cells_in_one_array
from plait.language.program import Operation, Program
from plait.language.schedule import MscclAttributes, Schedule
from plait.msccl.lowering.instances import Instances
from plait.msccl.lowering.pairs import copy_inputs_first, in_pairs
from plait.msccl.lowering.splitting import blocking_step, unfuse
from plait.msccl.lowering.steps import Lowering
from plait.msccl.lowering.wiring import Flows, least_spread, place_lanes

__all__ = ["Options", "Room", "blocking_step", "lower_for_loaders", "unfuse"]

_USUAL_CHANNELS = 32


class Room(NamedTuple):
    """What the lowering stays within where the program lets it."""

    steps: int  # In a lane.
    lanes: int  # Of a rank.
    channels: int
    peers: int  # That a rank sends to, or receives from, on one channel.
    chunks: int  # In a step.
    fused_steps: bool


class Options(NamedTuple):
    attributes: MscclAttributes
    room: Room | None = None
    instances: int = 1
    interleaved: bool = True
    fuses: bool = True
    one_array: bool = False  # The program itself takes input and output for one array.
    keeps_channels: bool = False  # Only an operation on channel `ANY` may be given another.


def lower_for_loaders(program: Program, options: Options) -> Schedule:
    """A verified schedule. A wrong program raises VerificationError."""
    with no_collection():
        instances = Instances(program, options.instances, options.interleaved)
        longest = options.room.chunks if options.room else None
        operations = instances.cut(in_pairs(program), longest)
        # Before it is copied, so that an error names the author's chunks.
        schedule = _proved(program, operations, options)
        if blocking_step(schedule):
            # Lanes that only send or only receive never wait in a circle. Nor do single chunks.
            schedule = _proved(program, operations, options._replace(fuses=False))
            if blocking_step(schedule) or not _fits(schedule, options):
                # Even beyond the limits: a file that is refused is better than one that hangs.
                schedule = _proved(program, instances.cut(operations, 1), options)
        schedule = instances.copy(schedule)
        verify(schedule)
        return schedule


def _proved(program: Program, operations: list[Operation], options: Options) -> Schedule:
    try:
        verify(schedule := _lower(program, operations, options))
    except VerificationError:
        if options.one_array or not options.attributes.in_place:
            raise
        # The program may be right, and only read its input too late for one array.
        apart = options.attributes._replace(in_place=False, out_of_place=True)
        verify(_lower(program, operations, options._replace(attributes=apart)))
        verify(schedule := _lower(program, copy_inputs_first(operations), options))
    return schedule


def _lower(program: Program, operations: list[Operation], options: Options) -> Schedule:
    collective, attributes, room = program.collective, options.attributes, options.room
    cells = (cells_in_one_array if options.one_array else cells_apart)(collective)
    overlaid = cells_in_one_array(collective) if attributes.in_place else cells
    fuses = options.fuses and (not room or room.fused_steps)
    flows = Flows(operations, cells, options.keeps_channels)

    def attempt(spread: int, joins: bool = False) -> Schedule:
        placed, owners = place_lanes(program.name, flows.spread(spread))
        schedule = Lowering(cells, overlaid, owners, fuses, joins).run(program, placed, attributes)
        return unfuse(schedule) if room and not room.fused_steps else schedule

    named = 1 + max(0, max((operation.channel for operation in operations), default=0))
    most = max((room.channels if room else _USUAL_CHANNELS) // options.instances // named, 1)
    steps = room and room.steps // (1 if fuses else 2)
    spread = min(least_spread(operations, steps, room.peers), most) if room and steps else 1
    # MSCCLang's authors count on the compiler for the channels that let their flows fuse.
    if fuses and options.keeps_channels and spread < (abreast := flows.abreast()) <= most:
        schedule = attempt(abreast)
        if _fits(schedule, options):
            return schedule
    schedule = attempt(spread)
    while room and spread < most and _longest_lane(schedule) > room.steps:
        schedule = attempt(spread := min(2 * spread, most))
    if room and max(map(len, schedule.lanes)) * options.instances > room.lanes:
        schedule = attempt(spread, joins=True)
    return schedule


def _fits(schedule: Schedule, options: Options) -> bool:
    room, lanes = options.room, max(map(len, schedule.lanes)) * options.instances
    return not room or (_longest_lane(schedule) <= room.steps and lanes <= room.lanes)


def _longest_lane(schedule: Schedule) -> int:
    """A step with several dependencies is written as that many."""
    lanes = (lane for own in schedule.lanes for lane in own)
    return max((sum([len(step.after) or 1 for step in lane]) for lane in lanes), default=0)
