"""Give one rank's sweeps their lanes and dependencies."""

from plait.compiler.passes.lanes import deal
from plait.compiler.passes.timeline import Draft
from plait.language.composition import Composition
from plait.language.schedule import Wire
from plait.language.sweeps import Sweep, conflicts, reuses_scratch


def assign_sweep_lanes(whole: Composition, sweeps: list[Sweep]) -> list[Sweep]:
    after: list[dict[int, None]] = [{} for _ in sweeps]
    behind: list[dict[int, None]] = [{} for _ in sweeps]
    for first, second, shared in conflicts(sweeps, whole.everyone):
        after[second][first] = None
        if reuses_scratch(shared, whole.output):
            behind[first][second] = None

    drafts: dict[int, Draft] = {}
    for number, sweep in enumerate(sweeps):
        if not sweep.has_peers:
            drafts[number] = Draft(
                whole.rank,
                0,
                [source for source in sweep.sources if isinstance(source, Wire)],
                [target for target in sweep.targets if isinstance(target, Wire)],
                after=[drafts[other] for other in after[number] if other in drafts],
            )
    dealt = {draft: lane for lane, own in enumerate(deal([*drafts.values()])) for draft in own}
    lanes = [dealt[drafts[number]] if number in drafts else None for number in range(len(sweeps))]

    def elsewhere(others: dict[int, None], lane: int | None) -> tuple[int, ...]:
        return tuple([other for other in others if lane is None or lanes[other] != lane])

    return [
        sweep._replace(lane=lane, after=elsewhere(now, lane), behind=elsewhere(before, lane))
        for sweep, lane, now, before in zip(sweeps, lanes, after, behind, strict=True)
    ]
