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
    row, and a column for each part of each block.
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


@dataclass(frozen=True, eq=False)
class Composition:
    """The phases that `rank` takes part in or depends on, and perhaps others, in order of stage."""

    name: str
    collective: Collective
    rank: int
    phases: tuple[Phase, ...]
    is_quantized: bool = False  # Its finished chunks are quantized, once, and travel so.

    def own_phases(self) -> list[Phase]:
        return [phase for phase in self.phases if self.rank in phase.group]

    def pieces(self, bundle: Bundle) -> list[tuple[int, int]]:
        """A bundle's chunks in order, each as its block and its part."""
        columns, collective = list(bits(bundle.columns)), self.collective
        if isinstance(collective, AllToAll):
            return [(row * collective.ranks + c, 0) for row in bits(bundle.rows) for c in columns]
        return [divmod(column, collective.parts) for column in columns]

    def __str__(self) -> str:
        lines = [f"composition {self.name}: {self.collective}"]
        for algorithm, group, bundles, *_ in self.phases:
            chunks = sum(map(Bundle.chunks, bundles))
            lines.append(
                f"  {algorithm.name} {algorithm.collective.name} of {counted(chunks, 'chunk')} "
                f"on ranks {', '.join(map(str, group))}"
            )
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Relay:
    """A reduction without partial sums, whatever the way that its data takes.

    `inward` only moves data: it brings every rank's version of a chunk to one rank, which adds them
    in one step. `outward`, unless the sums are already where they belong, hands them on.
    """

    name: str
    collective: Collective
    rank: int
    inward: Composition
    outward: Composition | None

    def legs(self) -> list[Composition]:
        return [self.inward, self.outward] if self.outward else [self.inward]

    def __str__(self) -> str:
        inward, *outward = map(str, self.legs())
        return "\n".join([f"relay {self.name}: {self.collective}", inward, "add", *outward])


@dataclass(frozen=True, eq=False)
class Composer:
    """An algorithm that writes phases for a topology, where others write a program."""

    name: str
    collective: type[Collective]
    compose: Callable[[Topology, int, int], Composition | Relay]  # Given also root and rank.

    def __repr__(self) -> str:
        return f"<{self.collective.name} algorithm {self.name}>"


def bits(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest
