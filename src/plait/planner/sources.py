"""An algorithm as it is compiled for one call, before any target has a say."""

from abc import ABC, abstractmethod
from functools import cached_property, lru_cache

from plait.compiler import Verdict, verify
from plait.compiler.expansion import prove, whole_schedule
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.passes.quantization import quantize_composition
from plait.language import Schedule
from plait.language.composition import Composer, Composition
from plait.topology import Topology


class Source(ABC):
    """What a target makes candidates from. None of them changes the arithmetic stated here."""

    def __init__(self, name: str, is_tuned: bool) -> None:
        self.name = name
        self.is_tuned = is_tuned  # `plait tune` measures it whatever the settings.

    @property
    @abstractmethod
    def schedule(self) -> Schedule:
        """Of all ranks, on one channel and with its loans."""

    @abstractmethod
    def verdict(self) -> Verdict: ...

    @property
    @abstractmethod
    def roundings(self) -> int | None:
        """How often a sum is rounded. None if that is more than once within a phase."""


class FlatSource(Source):
    """One schedule for all ranks."""

    def __init__(self, schedule: Schedule, is_tuned: bool) -> None:
        super().__init__(schedule.name, is_tuned)
        self._schedule = schedule

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    def verdict(self) -> Verdict:
        return verify(self._schedule)

    @cached_property
    def roundings(self) -> int | None:
        return 1 if self.verdict().rounds_once else None


class ComposedSource(Source):
    """A composition for each rank. Planning needs only the root's, and binding the rank's own."""

    def __init__(
        self, composer: Composer, topology: Topology, root: int, quantizes: bool, is_tuned: bool
    ) -> None:
        super().__init__(composer.name, is_tuned)
        self._composer, self._topology = composer, topology
        self._root, self._quantizes = root, quantizes

    def composition(self, rank: int) -> Composition:
        return _composed(self._composer, self._topology, self._root, rank, self._quantizes)

    @cached_property
    def schedule(self) -> Schedule:
        return whole_schedule(self._composer, self._topology, self._root, self._quantizes)

    def verdict(self) -> Verdict:
        """The root's proof. It fails unless all get the same bits, in place or not."""
        proof = prove(self.composition(self._root))
        return Verdict(
            same_bits=True,
            rounds_once=proof.rounds_once,
            in_place=True,
            in_rank_order=proof.in_rank_order,
            quantisations=proof.quantisations,
        )

    @cached_property
    def roundings(self) -> int | None:
        sums = [phase for phase in self.composition(self._root).phases if phase.reduces]
        kinds = {(phase.algorithm, len(phase.group)) for phase in sums}
        if all(verify(phase_schedule(*kind)).rounds_once for kind in kinds):
            return max(len({phase.stage for phase in sums}), 1)
        return None


@lru_cache(maxsize=64)
def _composed(
    composer: Composer, topology: Topology, root: int, rank: int, quantizes: bool
) -> Composition:
    composition = composer.compose(topology, root, rank)
    return quantize_composition(composition, topology) if quantizes else composition
