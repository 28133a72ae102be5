"""Turn sends into loans, so that a peer which can map the memory works on it where it is."""

from collections import defaultdict
from functools import cache
from itertools import pairwise

from plait.compiler.passes.timeline import Draft, Message, Timeline
from plait.language.places import SCRATCH, Place
from plait.language.schedule import Action, Connection, Wire


class _Uses:
    """Who touches each chunk, with chunks that an in-place call overlays counted as one."""

    def __init__(self, timeline: Timeline) -> None:
        collective = timeline.collective
        ranks = {draft.rank for draft in timeline.drafts}
        self._aliases = {rank: collective.aliases(rank) for rank in ranks}
        self._readers: dict[tuple[int, Place], list[Draft]] = defaultdict(list)
        self._writers: dict[tuple[int, Place], list[Draft]] = defaultdict(list)
        for draft in timeline.drafts:
            for place in draft.reads():
                self.readers(draft.rank, place).append(draft)
            for place in draft.real_writes(self._aliases[draft.rank]):
                self.writers(draft.rank, place).append(draft)

    def readers(self, rank: int, place: Place) -> list[Draft]:
        return self._readers[rank, self._aliases[rank].get(place, place)]

    def writers(self, rank: int, place: Place) -> list[Draft]:
        return self._writers[rank, self._aliases[rank].get(place, place)]


def lend_for_replies(timeline: Timeline) -> None:
    """A send whose receiver answers at once becomes a loan that the receiver writes back into."""
    connections = timeline.connections()
    replies = {
        (message.sender, message.receiver.rank): message
        for messages in connections.values()
        for message in messages
        if message.receiver.is_plain_receive()
    }
    loans: dict[Message, Message] = {}
    uses = cache(lambda: _Uses(timeline))  # Most programs have no reply at all.
    for messages in connections.values():
        for request in messages:
            key = (request.receiver, request.sender.rank)
            if key in replies and _left_alone(request.sender, replies[key].receiver, uses()):
                loans[request] = replies.pop(key)
    # A loan that is given up puts its reply back on a connection, where it may be in another's way.
    while crowded := _crowded(connections, loans):
        del loans[crowded]
    for request, reply in loans.items():
        _lend(request, reply)


def _can_lend(draft: Draft) -> bool:
    """A loan is one piece of memory, which the slices of several chunks are not."""
    return draft.is_plain_send() and draft.chunks == 1


def _left_alone(send: Draft, receive: Draft, uses: _Uses) -> bool:
    """Whether nothing else touches the loan's chunks while they are out, on loan or otherwise."""
    if not _can_lend(send):
        return False
    rank, source, target = send.rank, send.reads()[0], receive.writes()[0]
    rivals = (*uses.writers(rank, source), *uses.writers(rank, target), *uses.readers(rank, target))
    if any(send.tick <= r.tick <= receive.tick and r not in (send, receive) for r in rivals):
        return False
    uses.writers(rank, target).append(send)
    uses.readers(rank, source).append(receive)
    return True


def _crowded(
    connections: dict[Connection, list[Message]], loans: dict[Message, Message]
) -> Message | None:
    """A loan that is still out, and so keeps its room, when its connection's next message goes."""
    answered = set(loans.values())
    for messages in connections.values():
        for request, following in pairwise(m for m in messages if m not in answered):
            if request in loans and following.sender.tick <= loans[request].receiver.tick:
                return request
    return None


def _lend(request: Message, reply: Message) -> None:
    send, borrower, receive = request.sender, request.receiver, reply.receiver
    borrower.targets[borrower.targets.index(reply.to_receiver)] = request.back
    send.action = Action.LEND
    send.targets += receive.targets
    receive.action = Action.RECLAIM
    receive.sources = [request.to_receiver]
    receive.loan = send


def lend_for_reading(timeline: Timeline) -> None:
    """A send of a caller's chunk that nothing overwrites becomes a loan until the very end."""
    uses = _Uses(timeline)
    last_loan: dict[Connection, int] = {
        next(draft.ends()): draft.tick for draft in timeline.drafts if draft.action is Action.LEND
    }
    end = 1 + max((draft.tick for draft in timeline.drafts), default=0)
    reclaims = []
    for draft in timeline.drafts:
        if not _can_lend(draft) or draft.reads()[0].buffer is SCRATCH:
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
