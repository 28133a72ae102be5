"""Find the steps of its own rank that each step must follow."""

from collections import defaultdict

from plait.compiler.passes.timeline import Draft, Timeline
from plait.language.places import Place


def find_dependencies(timeline: Timeline) -> None:
    """Order every two steps that conflict, whether the call is in place or not.

    One rank may call in place while its peer does not, and both must have the same schedule.
    """
    aliases = {r: timeline.collective.aliases(r) for r in {draft.rank for draft in timeline.drafts}}
    _order_conflicts(timeline, {rank: {} for rank in aliases})
    if any(aliases.values()):
        _order_conflicts(timeline, aliases)


def _order_conflicts(timeline: Timeline, aliases: dict[int, dict[Place, Place]]) -> None:
    writer: dict[tuple[int, Place], Draft] = {}
    readers: dict[tuple[int, Place], list[Draft]] = defaultdict(list)
    for draft in timeline.drafts:
        rank, same = draft.rank, aliases[draft.rank]
        read = [(rank, same.get(place, place)) for place in draft.reads()]
        written = [(rank, same.get(place, place)) for place in draft.real_writes(same)]
        draft.after += [writer[chunk] for chunk in (*read, *written) if chunk in writer]
        for chunk in written:
            draft.after += readers.pop(chunk, ())
            writer[chunk] = draft
        for chunk in read:
            if chunk not in written:
                readers[chunk].append(draft)
