"""Fuse sends into the steps that make their data, and drop the stores that this leaves unread."""

from plait.compiler.passes.timeline import Draft, Timeline
from plait.language.places import INPUT, OUTPUT, Place, places_from
from plait.language.schedule import CAPACITY, Source


def fuse_sends(timeline: Timeline) -> None:
    """A chunk that is written and then sent goes to its wires straight from the writing step."""
    writers: dict[tuple[int, Place], Draft] = {}
    producers: dict[Draft, Draft] = {}
    for draft in timeline.drafts:
        writer = writers.get((draft.rank, draft.reads()[0])) if draft.is_plain_send() else None
        if writer and (writer.chunks == draft.chunks == 1 or _writes_all(writer, draft, writers)):
            producers[draft] = writer
        for place in draft.writes():
            writers[draft.rank, place] = draft

    fused: dict[Draft, Draft] = {}
    for messages in timeline.connections().values():
        for k, message in enumerate(messages):
            producer = producers.get(message.sender)
            if producer is None:
                continue
            # The send moves to an earlier tick. It may not overtake the message before it, nor
            # find the connection full.
            if k >= 1 and messages[k - 1].sender.tick >= producer.tick:
                continue
            if k >= CAPACITY and messages[k - CAPACITY].receiver.tick >= producer.tick:
                continue
            fused[message.sender] = producer
            message.sender = producer
    for draft in timeline.drafts:  # A step posts to its targets in order, so they keep the sends'.
        if draft in fused:
            fused[draft].targets += draft.targets
    timeline.drafts = [draft for draft in timeline.drafts if draft not in fused]


def _writes_all(writer: Draft, send: Draft, writers: dict[tuple[int, Place], Draft]) -> bool:
    """Whether one of its targets is just what is sent, and nothing has changed that since."""
    is_same = writer.chunks == send.chunks and send.sources[0] in writer.targets
    return is_same and all(writers[send.rank, place] is writer for place in send.reads())


def drop_dead_stores(timeline: Timeline) -> None:
    """A partial sum that is only passed on is never stored."""
    live: dict[tuple[int, Place], bool] = {}
    for draft in reversed(timeline.drafts):
        for first in [target for target in draft.targets if isinstance(target, Place)]:
            wanted = first.buffer is INPUT  # Such a store stays, for the verifier to report.
            for place in places_from(first, draft.chunks) if draft.chunks > 1 else (first,):
                wanted |= live.get((draft.rank, place), place.buffer is OUTPUT)
                live[draft.rank, place] = False
            if not wanted and len(draft.targets) > 1:
                draft.targets.remove(first)
        for place in draft.reads():
            live[draft.rank, place] = True


def merge_sends(timeline: Timeline) -> None:
    """Sends of one chunk at one tick become one step that stores to many."""
    first: dict[tuple[int, int, Source, int], Draft] = {}
    kept = []
    for draft in timeline.drafts:
        if draft.is_plain_send():
            leader = first.setdefault(
                (draft.rank, draft.tick, draft.sources[0], draft.chunks), draft
            )
            if leader is not draft:
                leader.targets += draft.targets
                continue
        kept.append(draft)
    timeline.drafts = kept
