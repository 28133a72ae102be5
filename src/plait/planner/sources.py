"""An algorithm as it is compiled for one call, before any target has a say."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

from plait.compiler import Verdict, verify
from plait.compiler.binding import goes_straight
from plait.compiler.composition_binding import composition_goes_straight, whole_schedule
from plait.compiler.expansion import prove
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.verifier.phases import check_phases
from plait.language import Collective, Schedule
from plait.language.collectives import max_blocks
from plait.language.composition import View
from plait.language.symmetry import written_out


class Source(ABC):
    """What a target makes candidates from. None of them changes the arithmetic stated here."""

    widens = False  # Its partial sums have a type twice as long as the caller's.

    def __init__(self, name: str, collective: Collective, is_tuned: bool) -> None:
        self.name = name
        self.blocks = max_blocks(collective)  # In the call's longest array.
        self.is_tuned = is_tuned  # `plait tune` measures it whatever the settings.

    @property
    @abstractmethod
    def schedule(self) -> Schedule:
        """Of all ranks, on one channel and with its loans."""

    @abstractmethod
    def verdict(self) -> Verdict: ...

    @abstractmethod
    def goes_straight(self) -> bool:
        """Whether an all-to-all forwards no block, and so can take any counts."""

    @property
    def in_rank_order(self) -> bool:
        return self.verdict().in_rank_order

    @property
    @abstractmethod
    def roundings(self) -> int | None:
        """How often a sum is rounded. None if that is more than once within a phase."""


class FlatSource(Source):
    """One schedule for all ranks. Where it is symmetric, `compact` has rank 0's lanes alone.

    Its steps have one chunk each. `join` gives the same with messages of several, if there is one.
    """

    def __init__(
        self, schedule: Schedule, is_tuned: bool, join: Callable[[], Schedule | None] = lambda: None
    ) -> None:
        super().__init__(schedule.name, schedule.collective, is_tuned)
        self.compact, self.join = schedule, join

    @cached_property
    def schedule(self) -> Schedule:
        return written_out(self.compact)

    def verdict(self) -> Verdict:
        return verify(self.compact)

    def goes_straight(self) -> bool:
        return goes_straight(self.compact)

    @cached_property
    def roundings(self) -> int | None:
        return 1 if self.verdict().rounds_once else None


class ComposedSource(Source):
    """A composition for each rank. Choosing needs only the root's, which is in every level."""

    def __init__(self, view: View, is_tuned: bool) -> None:
        self.view, self.at_root, self.widens = view, view(view.root), view.conversions.widens
        super().__init__(view.composer.name, self.at_root.collective, is_tuned)

    @cached_property
    def schedule(self) -> Schedule:
        return whole_schedule(self.view)

    def verdict(self) -> Verdict:
        return prove(self.at_root)

    def goes_straight(self) -> bool:
        return composition_goes_straight(self.at_root)

    @property
    def in_rank_order(self) -> bool:
        """The contracts rule out most hierarchies, before any phase has to be compiled."""
        return check_phases(self.at_root).in_rank_order and self.verdict().in_rank_order

    @cached_property
    def roundings(self) -> int | None:
        sums = [phase for phase in self.at_root.phases if phase.reduces]
        schedules = (phase_schedule(each.algorithm, len(each.group), each.root) for each in sums)
        if not all(verify(schedule).rounds_once for schedule in schedules):
            return None
        # A root that is alone on its host has no phase where the other hosts add their own.
        return 1 if self.verdict().rounds_once else max(len(sums), 2)
