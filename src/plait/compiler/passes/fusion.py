"""Fuse sends into the steps that make their data, and drop the stores that this leaves unread."""

from plait.compiler.passes.timeline import Draft, Timeline
from plait.language.places import INPUT, OUTPUT, Place
from plait.language.schedule import CAPACITY


def fuse_sends(timeline: Timeline) -> None:
    """A chunk that is written and then sent goes to its wires straight from the writing step."""
    writers: dict[tuple[int, Place], Draft] = {}
    producers: dict[Draft, Draft] = {}
    for draft in timeline.drafts:
        if draft.is_plain_send() and (writer := writers.get((draft.rank, draft.reads()[0]))):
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


def drop_dead_stores(timeline: Timeline) -> None:
    """A partial sum that is only passed on is never stored."""
    live: dict[tuple[int, Place], bool] = {}
    for draft in reversed(timeline.drafts):
        for place in draft.writes():
            # A store to the input stays, for the verifier to report.
            wanted = place.buffer is INPUT or live.get((draft.rank, place), place.buffer is OUTPUT)
            if not wanted and len(draft.targets) > 1:
                draft.targets.remove(place)
            live[draft.rank, place] = False
        for place in draft.reads():
            live[draft.rank, place] = True


def merge_sends(timeline: Timeline) -> None:
    """Sends of one chunk at one tick become one step that stores to many."""
    first: dict[tuple[int, int, Place], Draft] = {}
    kept = []
    for draft in timeline.drafts:
        if draft.is_plain_send():
            leader = first.setdefault((draft.rank, draft.tick, draft.reads()[0]), draft)
            if leader is not draft:
                leader.targets += draft.targets
                continue
        kept.append(draft)
    timeline.drafts = kept
