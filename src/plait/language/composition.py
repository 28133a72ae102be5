"""Compositions: a collective on many ranks, as phases that each run a small algorithm."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from plait._util.text import counted
from plait.language.collectives import REDUCTIONS, AllToAll, Collective
from plait.language.program import Algorithm
from plait.topology import Topology


class Bundle(NamedTuple):
    """A set of the job's chunks: those with any of some rows and any of some columns, as masks.

    For all-to-all, the row is the sender and the column the receiver. Other collectives have one
    row, and a column for each part of each block. Before a reduction's `Addition`, it too has a row
    for each sender.
    """

    rows: int
    columns: int

    def chunks(self) -> int:
        return self.rows.bit_count() * self.columns.bit_count()


EMPTY = Bundle(0, 0)


class Phase(NamedTuple):
    """`algorithm` on the ranks of `group`, with the first as its root.

    Block b of its collective stands for the chunks of `bundles[b]`. It runs once for each of them,
    or for each `parts` of them, and leaves out the steps of a block that has run out.
    """

    algorithm: Algorithm
    group: tuple[int, ...]
    bundles: tuple[Bundle, ...]
    stage: int  # Phases of one stage do not wait for each other.
    channel: int = 0  # Added to the algorithm's, to keep its lanes apart from another phase's.
    sharing: int = 1  # How many of a host's ranks use the network in this stage.
    quantizes: bool = False  # It adds, and quantizes the operands that it sends.

    @property
    def reduces(self) -> bool:
        return issubclass(self.algorithm.collective, REDUCTIONS)

    def __str__(self) -> str:
        chunks = counted(sum(map(Bundle.chunks, self.bundles)), "chunk")
        name = f"{self.algorithm.name} {self.algorithm.collective.name}"
        return f"{name} of {chunks} on ranks {', '.join(map(str, self.group))}"


class Addition(NamedTuple):
    """Rank r adds all ranks' inputs for the chunks of `columns[r]`, in one step and in rank order.

    The phases of earlier stages bring it those inputs, so there are no partial sums.
    """

    columns: tuple[int, ...]
    stage: int

    def __str__(self) -> str:
        owners = (str(rank) for rank, columns in enumerate(self.columns) if columns)
        return f"add all inputs on ranks {', '.join(owners)}"


class Piece(NamedTuple):
    """One of the job's chunks. With a `sender`, it is that rank's input, bound for the addition."""

    block: int
    part: int
    sender: int | None = None


@dataclass(frozen=True, eq=False)
class Composition:
    """The phases that `rank` takes part in or depends on, and perhaps others, in order of stage."""

    name: str
    collective: Collective
    rank: int
    phases: tuple[Phase, ...]
    addition: Addition | None = None  # For a reduction whose phases only move data.
    is_quantized: bool = False  # Its finished chunks are quantized, once, and travel so.
    quantizes_inputs: bool = False  # Likewise the inputs that go to the addition.

    def own_phases(self) -> list[Phase]:
        return [phase for phase in self.phases if self.rank in phase.group]

    def carries_inputs(self, phase: Phase) -> bool:
        """Whether the phase comes before the addition."""
        return self.addition is not None and phase.stage < self.addition.stage

    def sequence(self) -> list[Phase | Addition]:
        """The phases and the addition, in the order in which they are proved and run."""
        before = [phase for phase in self.phases if self.carries_inputs(phase)]
        after = [phase for phase in self.phases if not self.carries_inputs(phase)]
        return [*before, *filter(None, [self.addition]), *after]

    def pieces(self, bundle: Bundle, of_inputs: bool = False) -> list[Piece]:
        """A bundle's chunks in order. `of_inputs` is for one from before the addition."""
        columns, job = list(bits(bundle.columns)), self.collective
        if isinstance(job, AllToAll):
            return [Piece(row * job.ranks + c, 0) for row in bits(bundle.rows) for c in columns]
        senders = bits(bundle.rows) if of_inputs else [None]
        return [Piece(*divmod(c, job.parts), sender) for sender in senders for c in columns]

    def __str__(self) -> str:
        lines = [f"composition {self.name}: {self.collective}"]
        return "\n".join([*lines, *(f"  {each}" for each in self.sequence())])


@dataclass(frozen=True, eq=False)
class Composer:
    """An algorithm that writes phases for a topology, where others write a program."""

    name: str
    collective: type[Collective]
    compose: Callable[[Topology, int, int], Composition]  # Given also root and rank.

    def __repr__(self) -> str:
        return f"<{self.collective.name} algorithm {self.name}>"


def bits(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest
