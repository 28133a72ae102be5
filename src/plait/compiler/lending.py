"""Turn sends into loans, so that a peer which can map the memory works on it where it is."""

from collections import defaultdict

from plait.compiler.timeline import Connection, Draft, Message, Timeline
from plait.language.places import SCRATCH, Place
from plait.language.schedule import CAPACITY, Action, Wire


class _Uses:
    """Who touches each chunk, with chunks that an in-place call overlays counted as one."""

    def __init__(self, timeline: Timeline) -> None:
        collective = timeline.collective
        self._aliases = [collective.aliases(rank) for rank in range(collective.ranks)]
        self._readers: dict[tuple[int, Place], list[Draft]] = defaultdict(list)
        self._writers: dict[tuple[int, Place], list[Draft]] = defaultdict(list)
        for draft in timeline.drafts:
            for place in draft.reads():
                self.readers(draft.rank, place).append(draft)
            for place in real_writes(draft, self._aliases[draft.rank]):
                self.writers(draft.rank, place).append(draft)

    def readers(self, rank: int, place: Place) -> list[Draft]:
        return self._readers[rank, self._aliases[rank].get(place, place)]

    def writers(self, rank: int, place: Place) -> list[Draft]:
        return self._writers[rank, self._aliases[rank].get(place, place)]


def real_writes(draft: Draft, aliases: dict[Place, Place]) -> list[Place]:
    """The draft's writes, less a copy that an in-place call would make from a chunk to itself."""
    source = draft.sources[0]
    copies = draft.action is Action.MOVE and len(draft.sources) == 1 and isinstance(source, Place)
    itself = aliases.get(source) if copies and isinstance(source, Place) else None
    return [place for place in draft.writes() if place != itself]


def lend_for_replies(timeline: Timeline) -> None:
    """A send whose receiver answers at once becomes a loan that the receiver writes back into."""
    connections = timeline.connections()
    uses = _Uses(timeline)
    replies = {
        (message.sender, message.receiver.rank): message
        for messages in connections.values()
        for message in messages
        if message.receiver.is_plain_receive()
    }
    for messages in connections.values():
        for k, request in enumerate(messages):
            key = (request.receiver, request.sender.rank)
            reply = replies.get(key)
            if reply and _can_lend(request, reply, messages[k + 1 : k + 1 + CAPACITY], uses):
                del replies[key]
                _lend(request, reply, uses)


def _can_lend(request: Message, reply: Message, following: list[Message], uses: _Uses) -> bool:
    send, receive = request.sender, reply.receiver
    if not send.is_plain_send():
        return False
    # The loan keeps its room on the connection until it is reclaimed, and loans end in order: so
    # only one may be out at a time.
    if any(later.sender.tick <= receive.tick for later in following):
        return False
    rank, source, target = send.rank, send.reads()[0], receive.writes()[0]
    rivals = (*uses.writers(rank, source), *uses.writers(rank, target), *uses.readers(rank, target))
    return not any(
        send.tick <= rival.tick <= receive.tick and rival not in (send, receive) for rival in rivals
    )


def _lend(request: Message, reply: Message, uses: _Uses) -> None:
    send, borrower, receive = request.sender, request.receiver, reply.receiver
    borrower.targets[borrower.targets.index(reply.to_receiver)] = request.back
    send.action = Action.LEND
    send.targets += receive.targets
    receive.action = Action.RECLAIM
    receive.sources = [request.to_receiver]
    receive.loan = send
    uses.writers(send.rank, send.writes()[0]).append(send)
    uses.readers(send.rank, send.reads()[0]).append(receive)


def lend_for_reading(timeline: Timeline) -> None:
    """A send of a caller's chunk that nothing overwrites becomes a loan until the very end."""
    uses = _Uses(timeline)
    last_loan: dict[Connection, int] = {
        next(draft.ends()): draft.tick for draft in timeline.drafts if draft.action is Action.LEND
    }
    end = 1 + max((draft.tick for draft in timeline.drafts), default=0)
    reclaims = []
    for draft in timeline.drafts:
        if not draft.is_plain_send() or draft.reads()[0].buffer is SCRATCH:
            continue
        if any(writer.tick >= draft.tick for writer in uses.writers(draft.rank, draft.reads()[0])):
            continue
        connection = next(draft.ends())
        if last_loan.get(connection, -1) > draft.tick:  # Loans end in the order they began.
            continue
        draft.action = Action.LEND
        wire = Wire(connection[1], connection[2])
        reclaims.append(Draft(draft.rank, end, [wire], [], Action.RECLAIM, loan=draft))
    timeline.drafts += reclaims
