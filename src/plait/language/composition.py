"""Compositions: a collective on many ranks, as phases that each run a small algorithm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from plait._util.text import counted
from plait.language.bundles import EMPTY, Bundle, span
from plait.language.collectives import REDUCTIONS, AllToAll, Collective
from plait.language.places import INPUT, OUTPUT, Buffer
from plait.language.program import Algorithm
from plait.topology import Topology


class Phase(NamedTuple):
    """`algorithm` on the ranks of `group`. Its ranks are the phase's *members*, in that order.

    Block b of its collective stands for the chunks of `bundles[b]`. It runs once for each of them,
    or for each `parts` of them, and leaves out the steps of a block that has run out.
    """

    algorithm: Algorithm
    group: tuple[int, ...]
    bundles: tuple[Bundle, ...]
    stage: int  # A rank has at most one phase in a stage, and runs them in order of stage.
    channel: int = 0  # Added to the algorithm's, to keep its lanes apart from another phase's.
    # If it adds: for each member, the mask of the ranks whose inputs are in what it brings.
    contributors: tuple[int, ...] = ()
    root: int = 0  # A member.

    # For the cost model, which sees one rank's phases only.
    sharing: int = 1  # How many of a host's ranks use the network in this stage.
    active: int = 1  # How many of the job's ranks have a phase in this stage.
    in_series: float = 1  # How many phases like it a chunk goes through, on other ranks too.

    @property
    def reduces(self) -> bool:
        return issubclass(self.algorithm.collective, REDUCTIONS)

    def __str__(self) -> str:
        chunks = counted(sum(map(Bundle.chunks, self.bundles)), "chunk")
        name = f"{self.algorithm.name} {self.algorithm.collective.name}"
        return f"{name} of {chunks} on ranks {', '.join(map(str, self.group))}"


@dataclass(frozen=True)
class Exchange:
    """Each rank sends column r of its input straight to rank r. It comes before any phase."""

    def __str__(self) -> str:
        return "exchange a chunk between every two ranks"


class Addition(NamedTuple):
    """Rank r adds all ranks' inputs for column r, in one step and in rank order.

    With an `owner`, there is one column, which that rank adds. The earlier stages bring the inputs,
    so there are no partial sums.
    """

    stage: int
    owner: int | None = None

    def column(self, rank: int) -> int:
        """As a mask, which is empty for a rank that adds nothing."""
        return 1 << rank if self.owner is None else int(rank == self.owner)

    def __str__(self) -> str:
        return f"add all inputs on {'every rank' if self.owner is None else f'rank {self.owner}'}"


class Conversions(NamedTuple):
    """Which values travel in another type than the caller's. All ranks have the same."""

    results: bool = False  # Finished chunks are quantized, once, and travel so.
    inputs: bool = False  # Likewise the inputs that go to the addition.
    stage: int | None = None  # Its phases add, and quantize the operands that they send.
    widens: bool = False  # Nothing is quantized, and partial sums have a type twice as long.

    @property
    def quantisations(self) -> int:
        """The most that a contribution goes through."""
        return self.results + self.inputs + (self.stage is not None)


@dataclass(frozen=True, eq=False)
class Composition:
    """The phases that `rank` takes part in, in order of stage.

    A rank names the chunks of a job with one row by its own row, on which its input lies too. So
    chunks of one name on a rank are those that an in-place call may keep in one spot.
    """

    name: str
    collective: Collective
    rank: int
    phases: tuple[Phase, ...]
    addition: Addition | None = None  # For a reduction whose phases only move data.
    exchange: Exchange | None = None
    conversions: Conversions = Conversions()  # noqa: RUF009
    typical: tuple[Phase, ...] = ()  # For the cost model, if the rank's own phases are not.

    @cached_property
    def everyone(self) -> int:
        return span(0, self.collective.ranks)

    @cached_property
    def finished(self) -> int:
        """The contributors of a result, as a mask. Data that is only moved has none."""
        return self.everyone if isinstance(self.collective, REDUCTIONS) else 0

    @cached_property
    def unsummed(self) -> int:
        """Likewise of the rank's input."""
        return 0 if self.addition else self.finished & 1 << self.rank

    @cached_property
    def input(self) -> Bundle:
        return self._buffer(INPUT)

    @cached_property
    def output(self) -> Bundle:
        return self._buffer(OUTPUT)

    def _buffer(self, buffer: Buffer) -> Bundle:
        job, own = self.collective, 1 << self.rank
        if isinstance(job, AllToAll):
            return Bundle(own, self.everyone) if buffer is INPUT else Bundle(self.everyone, own)
        # The blocks of the other built-in collectives are consecutive.
        if blocks := job.blocks(self.rank, buffer):
            return Bundle(own, span(blocks[0] * job.parts, (blocks[-1] + 1) * job.parts))
        return EMPTY

    def carries_inputs(self, phase: Phase) -> bool:
        """Whether the phase comes before the addition."""
        return self.addition is not None and phase.stage < self.addition.stage

    def has_rows(self, phase: Phase) -> bool:
        """Whether the phase's bundles have a row for each sender."""
        return isinstance(self.collective, AllToAll) or self.carries_inputs(phase)

    def sequence(self) -> list[Exchange | Phase | Addition]:
        """In the order in which they are proved and run."""
        before = [phase for phase in self.phases if self.carries_inputs(phase)]
        after = [phase for phase in self.phases if not self.carries_inputs(phase)]
        each = (self.exchange, *before, self.addition, *after)
        return [stage for stage in each if stage is not None]

    def __str__(self) -> str:
        lines = [f"composition {self.name}: {self.collective}, as rank {self.rank} has it"]
        return "\n".join([*lines, *(f"  {each}" for each in self.sequence())])


@dataclass(frozen=True, eq=False)
class Composer:
    """An algorithm that writes phases for a topology, where others write a program."""

    name: str
    collective: type[Collective]
    compose: Callable[[Topology, int, int], Composition]  # Given also root and rank.

    def __repr__(self) -> str:
        return f"<{self.collective.name} algorithm {self.name}>"


@dataclass(frozen=True)
class View:
    """A composer for one call. Given a rank, it returns that rank's composition."""

    composer: Composer
    topology: Topology
    root: int = 0
    conversions: Conversions = Conversions()  # noqa: RUF009

    def __call__(self, rank: int) -> Composition:
        return _composed(self, rank)


@lru_cache(maxsize=64)
def _composed(view: View, rank: int) -> Composition:
    composition = view.composer.compose(view.topology, view.root, rank)
    return replace(composition, conversions=view.conversions)
