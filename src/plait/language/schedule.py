"""Schedules: for each rank, lanes of ordered steps with dependencies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from plait.language.cells import Cells, cells_apart, cells_in_one_array
from plait.language.collectives import Collective
from plait.language.places import SCRATCH, Place, name_range

# Messages that a connection is sure to hold. Every transport has at least this much room, so a
# schedule that finishes with it finishes anywhere.
CAPACITY = 2

# An MSCCL connection has this many slots. A message takes four under Simple, and else one.
_SLOTS = 8

Connection = tuple[int, int, int]  # sender, receiver, channel


@dataclass(frozen=True, slots=True)
class Wire:
    """As a source, the next message from a peer; as a target, a message to it."""

    peer: int
    channel: int

    def __str__(self) -> str:
        return f"rank {self.peer}" + (f"/{self.channel}" if self.channel else "")


@dataclass(frozen=True, slots=True)
class Back:
    """A target: the loan that the same step reads from this peer and channel."""

    peer: int
    channel: int

    def __str__(self) -> str:
        return f"back to {Wire(self.peer, self.channel)}"


Source = Place | Wire
Target = Place | Wire | Back


class Action(Enum):
    """What a step does.

    MOVE reduces its sources in order and stores the result to all its targets. Send, receive, copy,
    reduce and their fusions are all moves; one with no operands only waits for its dependencies.

    LEND has a place as its source. Its targets are a wire and, if the borrower is to write back,
    the place for the reply. The borrower may touch both places until the loan is reclaimed.

    RECLAIM waits for the end of the oldest loan on the outgoing wire that is its source. Its target
    is that loan's place for the reply, if it has one.
    """

    MOVE = 0
    LEND = 1
    RECLAIM = 2


@dataclass(unsafe_hash=True, slots=True)  # Never changed, but a frozen one is slow to make.
class Step:
    action: Action
    sources: tuple[Source, ...]
    targets: tuple[Target, ...]
    after: tuple[tuple[int, int], ...] = ()  # (lane, step) on the same rank
    chunks: int = 1  # Each place is the first of so many, which travel as one message.
    origin: str = field(default="", compare=False)  # The file and line that it comes from.
    # It quantizes its result. Such a value stays so in scratch and on wires, and is dequantized
    # where it is added or stored to the output.
    quantizes: bool = False

    def __str__(self) -> str:
        sources = " + ".join([name_range(source, self.chunks) for source in self.sources])
        targets = ", ".join([name_range(target, self.chunks) for target in self.targets])
        if self.action is Action.LEND and self.targets:
            reply = "".join(f", reply in {place}" for place in self.targets[1:])
            text = f"lend {sources} -> {self.targets[0]}{reply}"
        elif self.action is Action.RECLAIM:
            text = f"reclaim from {sources}" + (f" -> {targets}" if targets else "")
        elif not self.sources and not self.targets:
            text = "wait"
        else:
            text = f"{self._verb()} {sources} {'quantized ' if self.quantizes else ''}-> {targets}"
        waits = ", ".join(f"{lane}.{step}" for lane, step in self.after)
        return f"{text}  (after {waits})" if waits else text

    @property
    def forwards(self) -> bool:
        """It both receives and sends."""
        return all(
            any(isinstance(each, Wire) for each in side) for side in (self.sources, self.targets)
        )

    def _verb(self) -> str:
        if len(self.sources) > 1:
            return "reduce"
        if any(isinstance(source, Wire) for source in self.sources):
            return "receive"
        return "copy" if all(isinstance(target, Place) for target in self.targets) else "send"


class Form(NamedTuple):
    """Which of a step's values are quantized."""

    sources: tuple[bool, ...]
    result: bool


Lane = tuple[Step, ...]


def scratch_chunks(lanes: tuple[Lane, ...]) -> int:
    """How long a rank's scratch must be."""
    ends = [
        operand.position + step.chunks
        for lane in lanes
        for step in lane
        for operand in step.sources + step.targets
        if isinstance(operand, Place) and operand.buffer is SCRATCH
    ]
    return max(ends, default=0)


class Site(NamedTuple):
    """Where a step stands in a schedule."""

    rank: int
    lane: int
    step: int

    def __str__(self) -> str:
        return f"rank {self.rank}, lane {self.lane}, step {self.step}"


class MscclAttributes(NamedTuple):
    """The calls that an MSCCL loader may run a schedule for, and how it does.

    A loader gives all chunks one length, so any place may hold any of them. In place it has one
    array, which the steps may write by either name. Both ends of the range of sizes are inclusive.
    """

    in_place: bool
    out_of_place: bool
    protocol: str = "Simple"
    min_bytes: int = 0
    max_bytes: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """What every rank does in one collective. `lanes[r]` are the lanes of rank r.

    `terms` holds its MSCCL attributes: the modes, protocol and sizes for which a loader may run it.
    One that has them is written for MSCCL's loaders, and is proved in those modes. The engine
    runs its dataflow, lowered once more.
    """

    name: str
    collective: Collective
    lanes: tuple[tuple[Lane, ...], ...]
    terms: MscclAttributes | None = None

    @property
    def capacity(self) -> int:
        return _SLOTS if self.terms and self.terms.protocol != "Simple" else CAPACITY

    @property
    def quantizes(self) -> bool:
        return any(step.quantizes for own in self.lanes for lane in own for step in lane)

    @property
    def most_chunks(self) -> int:
        """In one step."""
        steps = (step for own in self.lanes for lane in own for step in lane)
        return max((step.chunks for step in steps), default=1)

    def cells(self) -> Cells:
        """Apart, unless it is written for one array alone."""
        is_apart = not self.terms or self.terms.out_of_place
        return (cells_apart if is_apart else cells_in_one_array)(self.collective)

    def steps(self) -> Iterator[tuple[Site, Step]]:
        for rank, lanes in enumerate(self.lanes):
            for lane, steps in enumerate(lanes):
                for index, step in enumerate(steps):
                    yield Site(rank, lane, index), step

    def channels(self) -> int:
        """One more than the highest channel in use."""
        operands = (o for _, step in self.steps() for o in (*step.sources, *step.targets))
        return 1 + max((o.channel for o in operands if not isinstance(o, Place)), default=0)

    def __str__(self) -> str:
        lines = [f"schedule {self.name}: {self.collective}"]
        for rank, lanes in enumerate(self.lanes):
            lines.append(f"rank {rank}")
            for lane, steps in enumerate(lanes):
                lines.extend(f"  {lane}.{index}  {step}" for index, step in enumerate(steps))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<schedule {self.name}: {self.collective}>"
