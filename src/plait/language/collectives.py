"""The contracts: which chunks each rank starts with, and which it must end with."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from plait._util.text import counted
from plait.language.places import INPUT, OUTPUT, Buffer, Place

OPERATORS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")


def operators_of(type_name: str) -> tuple[str, ...]:
    """Those that can reduce an element type, which has NumPy's or ml_dtypes' name."""
    if "complex" in type_name:
        return ("sum", "prod", "avg")
    if "float" in type_name:
        return ("sum", "prod", "min", "max", "avg")
    return tuple(op for op in OPERATORS if op != "avg" or type_name != "bool")


@dataclass(frozen=True)
class Collective:
    """A contract for a number of ranks. Subclass it for a collective of your own.

    A rank's input and output are each a row of blocks, and each block is cut into `parts` chunks.
    Blocks are numbered across the job. Blocks of one number have one length wherever they occur,
    and only they may be reduced together.
    """

    name: ClassVar[str] = "custom"
    has_root: ClassVar[bool] = False

    ranks: int
    root: int = 0
    parts: int = 1

    def __post_init__(self) -> None:
        for name in ("ranks", "root", "parts"):  # NumPy's integers become Python's.
            object.__setattr__(self, name, operator.index(getattr(self, name)))
        if self.ranks < 1:
            raise ValueError(f"a collective needs at least one rank, not {self.ranks}")
        if not 0 <= self.root < self.ranks:
            raise ValueError(f"root {self.root} is not among ranks 0 to {self.ranks - 1}")
        if self.parts < 1:
            raise ValueError(f"a block needs at least one chunk, not {self.parts}")

    def input_blocks(self, rank: int) -> Sequence[int]:
        """The blocks that `rank` starts with, in the order of its input."""
        raise NotImplementedError(f"{type(self).__name__} must define input_blocks")

    def output_blocks(self, rank: int) -> Sequence[int]:
        """The blocks that `rank` ends with, in the order of its output."""
        raise NotImplementedError(f"{type(self).__name__} must define output_blocks")

    def contributors(self, block: int) -> Sequence[int]:
        """The ranks whose inputs a finished block combines: all that start with it."""
        return [rank for rank in range(self.ranks) if block in self.input_blocks(rank)]

    def blocks(self, rank: int, buffer: Buffer) -> Sequence[int]:
        return self.input_blocks(rank) if buffer is INPUT else self.output_blocks(rank)

    def chunks(self, rank: int, buffer: Buffer) -> int:
        return len(self.blocks(rank, buffer)) * self.parts

    def overlay(self, rank: int) -> tuple[int, int] | None:
        """The positions of the input and output blocks that an in-place call keeps in one spot."""
        inputs, outputs = self.input_blocks(rank), self.output_blocks(rank)
        if len(inputs) == 1 and inputs[0] in outputs:
            return 0, outputs.index(inputs[0])
        if len(outputs) == 1 and outputs[0] in inputs:
            return inputs.index(outputs[0]), 0
        return None

    def aliases(self, rank: int) -> dict[Place, Place]:
        """For each input chunk that an in-place call overlays, the output chunk that it is."""
        overlay = self.overlay(rank)
        return {} if overlay is None else dict(_aliases(*overlay, self.parts))

    def __str__(self) -> str:
        name = self.name if "name" in vars(type(self)) else type(self).__name__
        root = f" with root {self.root}" if self.has_root else ""
        return f"{name} on {counted(self.ranks, 'rank')}{root}"


@lru_cache(maxsize=64)
def _aliases(source: int, target: int, parts: int) -> dict[Place, Place]:
    """By the positions of the two blocks. In an all-reduce, every rank has the same."""
    return {
        Place(INPUT, source * parts + i): Place(OUTPUT, target * parts + i) for i in range(parts)
    }


class AllReduce(Collective):
    """Every rank ends with the reduction of all inputs."""

    name = "all_reduce"

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (0,)

    def output_blocks(self, rank: int) -> Sequence[int]:
        return (0,)


class Reduce(Collective):
    """The root ends with the reduction of all inputs."""

    name = "reduce"
    has_root = True

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (0,)

    def output_blocks(self, rank: int) -> Sequence[int]:
        return (0,) if rank == self.root else ()


class Broadcast(Collective):
    """Every rank ends with the root's input."""

    name = "broadcast"
    has_root = True

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (0,) if rank == self.root else ()

    def output_blocks(self, rank: int) -> Sequence[int]:
        return (0,)


class AllGather(Collective):
    """Every rank ends with all inputs, in the order of ranks."""

    name = "all_gather"

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (rank,)

    def output_blocks(self, rank: int) -> Sequence[int]:
        return range(self.ranks)


class Gather(Collective):
    """The root ends with all inputs, in the order of ranks."""

    name = "gather"
    has_root = True

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (rank,)

    def output_blocks(self, rank: int) -> Sequence[int]:
        return range(self.ranks) if rank == self.root else ()


class ReduceScatter(Collective):
    """Rank r ends with the reduction of block r of all inputs."""

    name = "reduce_scatter"

    def input_blocks(self, rank: int) -> Sequence[int]:
        return range(self.ranks)

    def output_blocks(self, rank: int) -> Sequence[int]:
        return (rank,)


class Scatter(Collective):
    """Rank r ends with block r of the root's input."""

    name = "scatter"
    has_root = True

    def input_blocks(self, rank: int) -> Sequence[int]:
        return range(self.ranks) if rank == self.root else ()

    def output_blocks(self, rank: int) -> Sequence[int]:
        return (rank,)


class AllToAll(Collective):
    """Block d of rank s's input ends as block s of rank d's output."""

    name = "all_to_all"

    def input_blocks(self, rank: int) -> Sequence[int]:
        return range(rank * self.ranks, (rank + 1) * self.ranks)

    def output_blocks(self, rank: int) -> Sequence[int]:
        return range(rank, self.ranks * self.ranks, self.ranks)

    def contributors(self, block: int) -> Sequence[int]:
        return (block // self.ranks,)


def max_blocks(collective: Collective) -> int:
    """How many blocks the root's larger buffer has. A call's length is stated for that buffer."""
    return max(len(collective.blocks(collective.root, buffer)) for buffer in (INPUT, OUTPUT))


REDUCTIONS = (AllReduce, Reduce, ReduceScatter)

COLLECTIVES: dict[str, type[Collective]] = {
    kind.name: kind
    for kind in (AllReduce, Reduce, Broadcast, AllGather, Gather, ReduceScatter, Scatter, AllToAll)
}
