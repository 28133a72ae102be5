"""Turn loans back into messages between peers that cannot, or should not, map each other."""

from collections.abc import Callable
from dataclasses import replace

from plait.language.schedule import Action, Back, Lane, Schedule, Step, Wire


def recall_loans(
    schedule: Schedule, may_lend: Callable[[int, int], bool] = lambda lender, borrower: False
) -> Schedule:
    """A lend becomes a send, and its reply a message on a channel that only replies use.

    The loans that `may_lend` allows stay, and by default none does.
    """
    replies = schedule.channels()

    def recalled(rank: int, step: Step) -> Step:
        if step.action is Action.MOVE:
            targets = tuple(
                Wire(target.peer, target.channel + replies)
                if isinstance(target, Back) and not may_lend(target.peer, rank)
                else target
                for target in step.targets
            )
            return step if targets == step.targets else replace(step, targets=targets)
        wire = step.targets[0] if step.action is Action.LEND else step.sources[0]
        assert isinstance(wire, Wire)
        if may_lend(rank, wire.peer):
            return step
        if step.action is Action.LEND:
            return Step(Action.MOVE, step.sources, (wire,), step.after)
        reply = (Wire(wire.peer, wire.channel + replies),) if step.targets else ()
        return Step(Action.MOVE, reply, step.targets, step.after)

    lanes = tuple(
        _trim([tuple(recalled(rank, step) for step in lane) for lane in own])
        for rank, own in enumerate(schedule.lanes)
    )
    return schedule if lanes == schedule.lanes else replace(schedule, lanes=lanes)


def _trim(lanes: list[Lane]) -> tuple[Lane, ...]:
    """Drop the empty steps at the end of each lane, unless another step waits for them."""
    awaited = {other for lane in lanes for step in lane for other in step.after}
    trimmed = []
    for number, lane in enumerate(lanes):
        end = len(lane)
        while end and not lane[end - 1].sources and (number, end - 1) not in awaited:
            end -= 1
        trimmed.append(lane[:end])
    return tuple(trimmed)
