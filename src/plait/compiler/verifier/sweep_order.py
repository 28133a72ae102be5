"""Prove that the lanes and dependencies of a rank's sweeps leave no deadlock and no race.

The list of sweeps is an order in which all ranks can finish. Each lane keeps that order, so there
is no deadlock if every dependency points back in it. A wait for the slice before adds none, since
running the slices one after another meets it.
"""

from itertools import pairwise
from typing import NoReturn

from plait.compiler.verifier.phases import fail
from plait.language.composition import Composition
from plait.language.schedule import Wire
from plait.language.sweeps import Peers, Sweep, conflicts, reuses_scratch


def check_order(whole: Composition, sweeps: list[Sweep]) -> None:
    def refuse(fault: str, problem: str, *numbers: int) -> NoReturn:
        fail(whole, problem + "".join(f"\n  {n}: {sweeps[n]}" for n in numbers), fault)

    if any(one.loop > other.loop for one, other in pairwise(sweeps)):
        refuse("malformed", "its loops are out of order")

    def can_follow(first: int, second: int) -> bool:
        """Within a loop, only the steps on one chunk keep the order of their sweeps."""
        one, other = sweeps[first], sweeps[second]
        return first < second and (one.loop < other.loop or one.keeps_step(other))

    owners: dict[tuple[bool, Wire | Peers], int] = {}
    for number, sweep in enumerate(sweeps):
        if sweep.has_peers != (sweep.lane is None):
            refuse("malformed", "a lane for each chunk goes with a peer for each", number)
        if not all(0 <= other < len(sweeps) for other in sweep.after + sweep.behind):
            refuse("malformed", "it waits for a sweep that does not exist", number)
        for awaited in sweep.after:
            if not can_follow(awaited, number):
                refuse("deadlock", "a sweep waits for one that may come later", number, awaited)
        for sends, side in enumerate((sweep.sources, sweep.targets)):
            for end in side:
                if isinstance(end, Wire | Peers):
                    owner = owners.setdefault((bool(sends), end), number)
                    if owner != number and (sweep.has_peers or sweeps[owner].lane != sweep.lane):
                        refuse("race", "two lanes use one connection", owner, number)
    for (sends, end), number in owners.items():
        if isinstance(end, Wire) and (sends, Peers(end.channel)) in owners:
            refuse("race", "two lanes use one connection", number)

    for first, second, shared in conflicts(sweeps, whole.everyone):
        one, other = sweeps[first], sweeps[second]
        in_one_lane = one.lane is not None and one.lane == other.lane
        if not (can_follow(first, second) and (in_one_lane or first in other.after)):
            refuse("race", "nothing makes one of these wait for the other", first, second)
        if not in_one_lane and reuses_scratch(shared, whole.output) and second not in one.behind:
            refuse("race", "the first may overwrite scratch of the slice before", first, second)
