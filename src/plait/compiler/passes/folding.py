"""Fold the steps of all ranks for one owner into the steps of rank 0 for all owners."""

from plait.compiler.passes.timeline import Draft, Timeline
from plait.language.places import SCRATCH, Place
from plait.language.schedule import Target, Wire
from plait.language.symmetry import Rotation


def fold_orbit(timeline: Timeline, rotation: Rotation) -> None:
    """What rank r does for owner 0, rank 0 does for owner -r, at the same tick."""
    ranks = timeline.collective.ranks
    scratch: dict[tuple[int, Place], Place] = {}

    def own(rank: int, place: Place) -> Place:
        if place.buffer is not SCRATCH:
            return place
        return scratch.setdefault((rank, place), Place(SCRATCH, len(scratch)))

    for draft in timeline.drafts:
        rank, draft.rank = draft.rank, 0
        sources = tuple(own(rank, s) if isinstance(s, Place) else s for s in draft.sources)
        targets: list[Target] = [own(rank, t) if isinstance(t, Place) else t for t in draft.targets]
        draft.sources = list(rotation.sources(sources, -rank % ranks, 0))
        draft.targets = [rotation.operand(target, -rank % ranks) for target in targets]
    timeline.drafts.sort(key=_turn)


def _turn(draft: Draft) -> tuple[int, int]:
    """Within a tick, a rank sends to the next rank first, so no two start with the same."""
    peers = (each.peer for each in (*draft.targets, *draft.sources) if isinstance(each, Wire))
    return draft.tick, next(peers, 0)
