"""The form that passes work on before there are lanes: all steps in one global order.

Run in that order, one at a time, the steps compute the program and never overfill a connection.
Every pass keeps this true. Lanes and dependencies only drop ordering that nothing needs, so the
schedule that they make cannot deadlock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from plait.language.collectives import Collective
from plait.language.places import Place, places_from
from plait.language.schedule import Action, Back, Connection, Source, Step, Target, Wire


@dataclass(eq=False, slots=True)
class Draft:
    """A step that passes may still change. Drafts of one tick keep the order of their list."""

    rank: int
    tick: int
    sources: list[Source]
    targets: list[Target]
    action: Action = Action.MOVE
    loan: Draft | None = None  # For a reclaim, the lend that it ends.
    after: list[Draft] = field(default_factory=list)
    quantizes: bool = False
    chunks: int = 1  # As in a Step.

    def reads(self) -> list[Place]:
        sources = self.loan.sources if self.loan else self.sources
        return self._each_chunk([source for source in sources if isinstance(source, Place)])

    def writes(self) -> list[Place]:
        return self._each_chunk([target for target in self.targets if isinstance(target, Place)])

    def _each_chunk(self, firsts: list[Place]) -> list[Place]:
        if self.chunks == 1:
            return firsts
        return [place for first in firsts for place in places_from(first, self.chunks)]

    def real_writes(self, aliases: dict[Place, Place]) -> list[Place]:
        """Its writes, less a copy that an in-place call would make from a chunk to itself."""
        if self.action is not Action.MOVE or len(self.sources) != 1 or not aliases:
            return self.writes()
        itself = [aliases.get(place) for place in self.reads()] or [None] * self.chunks
        return [place for k, place in enumerate(self.writes()) if place != itself[k % self.chunks]]

    def is_plain_send(self) -> bool:
        return self._moves(Place, Wire)

    def is_plain_receive(self) -> bool:
        return self._moves(Wire, Place)

    def _moves(self, source: type, target: type) -> bool:
        return (
            self.action is Action.MOVE
            and len(self.sources) == len(self.targets) == 1
            and isinstance(self.sources[0], source)
            and isinstance(self.targets[0], target)
        )

    def ends(self) -> Iterator[Connection]:
        """The connections of which this step uses an end."""
        if self.loan:
            yield from self.loan.ends()
            return
        for source in self.sources:
            if isinstance(source, Wire):
                yield source.peer, self.rank, source.channel
        for target in self.targets:
            if isinstance(target, Wire):
                yield self.rank, target.peer, target.channel


@dataclass(eq=False, slots=True)
class Message:
    sender: Draft
    receiver: Draft
    channel: int

    @property
    def to_receiver(self) -> Wire:
        return Wire(self.receiver.rank, self.channel)

    @property
    def back(self) -> Back:
        return Back(self.sender.rank, self.channel)


@dataclass
class Timeline:
    name: str
    collective: Collective
    drafts: list[Draft]  # In order of tick.

    def connections(self) -> dict[Connection, list[Message]]:
        """The messages of each connection, in order."""
        senders: dict[Connection, list[Draft]] = defaultdict(list)
        receivers: dict[Connection, list[Draft]] = defaultdict(list)
        for draft in self.drafts:
            if draft.action is not Action.RECLAIM:
                for end in draft.ends():
                    (senders if end[0] == draft.rank else receivers)[end].append(draft)
        return {
            end: [Message(s, r, end[2]) for s, r in zip(sent, receivers[end], strict=True)]
            for end, sent in senders.items()
        }

    def __str__(self) -> str:
        lines = [f"timeline {self.name}: {self.collective}"]
        for draft in self.drafts:
            step = Step(draft.action, tuple(draft.sources), tuple(draft.targets), (), draft.chunks)
            lines.append(f"  tick {draft.tick}  rank {draft.rank}  {step}")
        return "\n".join(lines)
