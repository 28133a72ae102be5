"""Turn operations into fused steps in lanes.

As on a timeline, a round's sends have an even tick and its other steps the next. Run by tick, the
steps never overfill a connection, and every lane keeps that order. So nothing deadlocks, whichever
lanes the program names.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from plait.compiler.passes.rounds import find_rounds
from plait.language.cells import Cells
from plait.language.places import OUTPUT, SCRATCH, Place
from plait.language.program import ANY, Operation, Program
from plait.language.schedule import (
    CAPACITY,
    Action,
    Lane,
    MscclAttributes,
    Schedule,
    Source,
    Step,
    Target,
    Wire,
)
from plait.msccl.lowering.wiring import End


class _Lane:
    __slots__ = ("awaited", "drafts", "named", "number")

    def __init__(self, named: int = ANY) -> None:
        self.named = named
        self.number = 0
        self.drafts: list[_Draft] = []
        self.awaited: dict[_Lane, int] = {}


class _Connection:
    __slots__ = ("received", "receiver", "sender", "sent", "to_receiver", "to_sender")

    def __init__(self, sender: int, receiver: int, channel: int) -> None:
        self.to_receiver, self.to_sender = Wire(receiver, channel), Wire(sender, channel)
        self.sender: _Lane | None = None
        self.receiver: _Lane | None = None
        self.sent = -1  # The tick of the last send.
        self.received = [-1] * CAPACITY


@dataclass(eq=False, slots=True)
class _Draft:
    operation: Operation
    rank: int
    tick: int
    reads: tuple[Place, ...]
    writes: Place | None = None
    incoming: _Connection | None = None
    outgoing: _Connection | None = None
    is_read: bool = False  # Something needs what it stores.
    lane: _Lane | None = None
    index: int = 0
    after: tuple[tuple[_Lane, int], ...] = ()


class Lowering:
    """The program means `cells`, and its steps must also be ordered for `overlaid`.

    With `joins`, both ways to a peer share a lane, which saves lanes but makes them take turns.
    """

    def __init__(
        self, cells: Cells, overlaid: Cells, owners: dict[End, int], fuses: bool, joins: bool
    ) -> None:
        self._cells, self._overlaid, self._owners = cells, overlaid, owners
        self._fuses = fuses
        self._drafts: list[list[_Draft]] = [[] for _ in cells]
        self._writers: dict[int, _Draft] = {}
        self._named = cache(lambda rank, number: _Lane(number))
        self._lane_to: Callable[[int, Wire], _Lane] = lambda rank, wire: _Lane()
        if joins:
            self._lane_to = cache(self._lane_to)
        self._connection = cache(self._open)

    def run(
        self, program: Program, operations: list[Operation], attributes: MscclAttributes
    ) -> Schedule:
        if any(operation.channel == ANY for operation in operations):
            operations = [op if op.channel >= 0 else op.on_channel(0) for op in operations]
        for turn, batch in enumerate(
            find_rounds(operations, self._cells, self._overlaid, program.is_ordered)
        ):
            connections = [self._send(operation, 2 * turn) for operation in batch]
            for operation, connection in zip(batch, connections, strict=True):
                self._store(operation, connection, 2 * turn + 1)
        for rank in program.ranks:
            self._read(rank, Place(OUTPUT, 0), program.collective.chunks(rank, OUTPUT))
        lanes = tuple(_freeze(self._deal(rank, attributes)) for rank in program.ranks)
        return Schedule(program.name, program.collective, lanes, attributes)

    def _open(self, sender: int, receiver: int, channel: int) -> _Connection:
        connection = _Connection(sender, receiver, channel)
        if (number := self._owners.get((sender, receiver, channel, True))) is not None:
            connection.sender = self._named(sender, number)
        if (number := self._owners.get((receiver, sender, channel, False))) is not None:
            connection.receiver = self._named(receiver, number)
        return connection

    def _send(self, operation: Operation, tick: int) -> _Connection | None:
        source = operation.sources[-1]
        rank, place = source.rank, source.place
        if rank == operation.target.rank:
            return None
        connection = self._connection(rank, operation.target.rank, operation.channel)
        producer = self._writers.get(self._cells[rank][place.buffer] + place.position)
        if producer and self._fuses and self._fuse(producer, operation, connection):
            producer.outgoing, connection.sent = connection, producer.tick
        else:
            self._read(rank, place, operation.chunks)
            self._drafts[rank].append(_Draft(operation, rank, tick, (place,), outgoing=connection))
            connection.sent = tick
        connection.received.append(tick + 1)
        return connection

    def _fuse(self, producer: _Draft, send: Operation, outgoing: _Connection) -> bool:
        """Whether the step that received the data can send it on. If so, they now share a lane."""
        incoming, place = producer.incoming, send.sources[-1].place
        if (
            not incoming
            or producer.outgoing
            or incoming.to_sender.channel != send.channel
            or (producer.writes, producer.operation.chunks) != (place, send.chunks)
            # The send moves to an earlier tick. It may not overtake the message before it, nor
            # find the connection full.
            or outgoing.sent >= producer.tick
            or outgoing.received[-CAPACITY] >= producer.tick
        ):
            return False
        first = self._cells[producer.rank][place.buffer] + place.position
        if send.chunks > 1 and any(
            self._writers[cell] is not producer for cell in range(first, first + send.chunks)
        ):
            return False
        if incoming.receiver is None and outgoing.sender is None:
            incoming.receiver = outgoing.sender = _Lane()
        return incoming.receiver is outgoing.sender

    def _store(self, operation: Operation, incoming: _Connection | None, tick: int) -> None:
        rank, place, chunks = operation.target.rank, operation.target.place, operation.chunks
        local = operation.sources[:-1] if incoming else operation.sources
        for source in local:
            self._read(rank, source.place, chunks)
        draft = _Draft(operation, rank, tick, tuple([s.place for s in local]), place, incoming)
        self._drafts[rank].append(draft)
        first = self._cells[rank][place.buffer] + place.position
        for cell in range(first, first + chunks):
            self._writers[cell] = draft

    def _read(self, rank: int, place: Place, chunks: int) -> None:
        first = self._cells[rank][place.buffer] + place.position
        for cell in range(first, first + chunks):
            if cell in self._writers:
                self._writers[cell].is_read = True

    def _deal(self, rank: int, attributes: MscclAttributes) -> list[_Lane]:
        """Give each of a rank's steps its lane, and the steps of other lanes that it waits for."""
        bases = self._overlaid[rank]
        writer: dict[int, _Draft] = {}
        readers: dict[int, list[_Draft]] = defaultdict(list)
        lanes, local = [], _Lane()
        for draft in self._drafts[rank]:
            chunks, place = draft.operation.chunks, draft.writes
            if draft.outgoing and draft.reads and not draft.is_read:
                place = draft.writes = None  # A partial sum that is only passed on.
            read = [bases[source.buffer] + source.position for source in draft.reads]
            written = place and bases[place.buffer] + place.position
            if read == [written] and not draft.incoming and not attributes.out_of_place:
                continue  # A copy onto itself.
            earlier = []
            for first in read:
                for cell in range(first, first + chunks):
                    if cell in writer:
                        earlier.append(writer[cell])
                    readers[cell].append(draft)
            for cell in range(written, written + chunks) if written is not None else ():
                earlier += readers.pop(cell, ())
                if cell in writer:
                    earlier.append(writer[cell])
                writer[cell] = draft

            lane = self._lane_of(draft) or (earlier and earlier[0].lane) or local
            if not lane.drafts:
                lanes.append(lane)
            draft.lane, draft.index = lane, len(lane.drafts)
            lane.drafts.append(draft)
            # A lane need not wait again for what one of its earlier steps has waited for.
            after = {}
            for other in earlier:
                theirs = other.lane
                if theirs and theirs is not lane and other.index > lane.awaited.get(theirs, -1):
                    after[theirs] = lane.awaited[theirs] = other.index
            if after:
                draft.after = tuple(after.items())
        return sorted(lanes, key=lambda lane: (lane.named == ANY, lane.named))

    def _lane_of(self, draft: _Draft) -> _Lane | None:
        if incoming := draft.incoming:
            incoming.receiver = incoming.receiver or self._lane_to(draft.rank, incoming.to_sender)
            return incoming.receiver
        if outgoing := draft.outgoing:
            outgoing.sender = outgoing.sender or self._lane_to(draft.rank, outgoing.to_receiver)
            return outgoing.sender
        number = draft.operation.send_lane
        return None if number == ANY else self._named(draft.rank, number)


def _freeze(lanes: list[_Lane]) -> tuple[Lane, ...]:
    """Scratch that no step names any more is left out."""
    used: set[int] = set()
    for number, lane in enumerate(lanes):
        lane.number = number
        for draft in lane.drafts:
            for place in (*draft.reads, draft.writes):
                if place and place.buffer is SCRATCH:
                    used.update(range(place.position, place.position + draft.operation.chunks))
    packed = {Place(SCRATCH, old): Place(SCRATCH, new) for new, old in enumerate(sorted(used))}

    def step(draft: _Draft) -> Step:
        sources: tuple[Source, ...] = draft.reads
        targets: tuple[Target, ...] = (draft.writes,) if draft.writes else ()
        if packed:
            sources = tuple([packed.get(place, place) for place in draft.reads])
            targets = (packed.get(draft.writes, draft.writes),) if draft.writes else ()
        if draft.incoming:
            sources += (draft.incoming.to_sender,)
        if draft.outgoing:
            targets += (draft.outgoing.to_receiver,)
        after = tuple(sorted([(lane.number, k) for lane, k in draft.after])) if draft.after else ()
        operation = draft.operation
        return Step(Action.MOVE, sources, targets, after, operation.chunks, operation.origin)

    return tuple(tuple(map(step, lane.drafts)) for lane in lanes)
