"""Programs: logical dataflow over chunks, and the algorithms that write them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from plait._util.text import counted
from plait.language.collectives import Collective, max_blocks
from plait.language.places import SCRATCH, Buffer, Place, name_range
from plait.topology import Topology

ANY = -1  # A channel or a lane that the compiler may choose.


@dataclass(unsafe_hash=True, slots=True)  # Never changed, but a frozen one is slow to make.
class Chunk:
    """A place on a rank, or `count` neighbouring ones, which travel as one message.

    Using it reads what the program has last written there.
    """

    program: Program = field(repr=False, compare=False)
    rank: int
    place: Place
    count: int = 1

    def copy(self, rank: int, buffer: Buffer, index: int, *, channel: int = 0) -> Chunk:
        """Copy this chunk to another place, and return the copy."""
        into = self.program.chunk(rank, buffer, index, self.count)
        return self.program.reduce([self], into=into, channel=channel)

    def reduce(self, *others: Chunk, channel: int = 0) -> Chunk:
        """Combine other chunks into this one, and return it."""
        return self.program.reduce([self, *others], into=self, channel=channel)

    def overlaps_partly(self, other: Chunk) -> bool:
        """For two of one count."""
        is_together = self.rank == other.rank and self.place.buffer is other.place.buffer
        return is_together and 0 < abs(self.place.position - other.place.position) < self.count

    def __str__(self) -> str:
        return f"{self.rank}:{name_range(self.place, self.count)}"


class Operation(NamedTuple):
    """A copy if it has one source, else a reduction of the sources from left to right.

    The lanes, the origin and a channel of `ANY` are for MSCCLang's programs.
    """

    sources: tuple[Chunk, ...]
    target: Chunk
    channel: int
    chunks: int = 1  # Each operand is the first of so many.
    send_lane: int = ANY  # Also that of an operation within a rank.
    receive_lane: int = ANY
    origin: str = ""

    def on_channel(self, channel: int) -> Operation:
        """As `_replace` would, at a third of its cost."""
        sources, target, _, chunks, send_lane, receive_lane, origin = self
        return Operation(sources, target, channel, chunks, send_lane, receive_lane, origin)

    def __str__(self) -> str:
        operands = (self.target, *self.sources)
        target, *sources = (f"{c.rank}:{name_range(c.place, self.chunks)}" for c in operands)
        channel = f"  on channel {self.channel}" if self.channel > 0 else ""
        return f"{target} = {' + '.join(sources)}{channel}"


class Program:
    """The operations of one algorithm, meant as if they ran one after another."""

    def __init__(self, collective: Collective, name: str, topology: Topology | None = None) -> None:
        self.collective = collective
        self.name = name
        self.topology = topology or Topology((0,) * collective.ranks)
        self.operations: list[Operation] = []
        self.is_ordered = False  # Each connection must carry its messages in the order written.
        # Fusion saves a core work, but ties connections into one lane, where a link may have to
        # wait for a slower one. Loans build on it.
        self.fuses = True

    @property
    def size(self) -> int:
        return self.collective.ranks

    @property
    def ranks(self) -> range:
        return range(self.size)

    @property
    def root(self) -> int:
        return self.collective.root

    def chunk(self, rank: int, buffer: Buffer, index: int, count: int = 1) -> Chunk:
        """Refer to a chunk, or to `count` of them from `index` on.

        Scratch has as many chunks as the program names.
        """
        rank, index, count = operator.index(rank), operator.index(index), operator.index(count)
        if count < 1:
            raise ValueError(f"count must be at least 1, but is {count}")
        if not isinstance(buffer, Buffer):
            raise TypeError(f"the buffer must be INPUT, OUTPUT or SCRATCH, not {buffer!r}")
        if not 0 <= rank < self.size:
            raise ValueError(f"rank {rank} is not among ranks 0 to {self.size - 1}")
        if index < 0:
            raise ValueError(f"a chunk's index cannot be negative, but is {index}")
        if buffer is not SCRATCH and index + count > (size := self.collective.chunks(rank, buffer)):
            raise ValueError(
                f"rank {rank} has no {name_range(Place(buffer, index), count)}: in "
                f"{self.collective}, {self.name} gives that buffer {counted(size, 'chunk')}"
            )
        return Chunk(self, rank, Place(buffer, index), count)

    def reduce(self, chunks: Iterable[Chunk], *, into: Chunk, channel: int = 0) -> Chunk:
        """Combine `chunks` from left to right, on the rank of `into`, and round once."""
        sources = tuple(chunks)
        if not sources:
            raise ValueError("reduce needs at least one chunk")
        for chunk in (into, *sources):
            if not isinstance(chunk, Chunk) or chunk.program is not self:
                raise TypeError(f"expected a chunk of this program, not {chunk!r}")
            if chunk.count > 1 or into.count > 1:
                _check_range(chunk, into)
        if operator.index(channel) < 0:
            raise ValueError(f"a channel cannot be negative, but is {channel}")
        self.operations.append(Operation(sources, into, channel, into.count))
        return into

    def __str__(self) -> str:
        lines = [f"program {self.name}: {self.collective}"]
        return "\n".join([*lines, *(f"  {operation}" for operation in self.operations)])


def _check_range(source: Chunk, target: Chunk) -> None:
    if source.count != target.count:
        raise ValueError(f"{source} and {target} have different numbers of chunks")
    if source.overlaps_partly(target):
        raise ValueError(f"{source} and {target} partly overlap. Go through other chunks")


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A function that writes a program for any rank count. Made by `@algorithm`."""

    name: str
    collective: type[Collective]
    write: Callable[[Program], None]
    chunks: int | Callable[[int], int]

    def parts(self, ranks: int, root: int = 0) -> int:
        """How many chunks it cuts a block into."""
        collective = self.collective(ranks, root)
        blocks = max(max_blocks(collective), 1)
        chunks = self.chunks(collective.ranks) if callable(self.chunks) else self.chunks
        if chunks < 1 or chunks % blocks:
            raise ValueError(
                f"{self.name} asks for {chunks} chunks, but {collective} "
                f"needs a positive multiple of {blocks}"
            )
        return chunks // blocks

    def trace(self, ranks: int | Topology, *, root: int = 0) -> Program:
        """Run the function, and return the program that it wrote."""
        topology, count = (ranks, ranks.ranks) if isinstance(ranks, Topology) else (None, ranks)
        collective = replace(self.collective(count, root), parts=self.parts(count, root))
        program = Program(collective, self.name, topology)
        self.write(program)
        return program

    def __repr__(self) -> str:
        return f"<{self.collective.name} algorithm {self.name}>"


def algorithm(
    collective: type[Collective],
    *,
    chunks: int | Callable[[int], int] | None = None,
    name: str | None = None,
) -> Callable[[Callable[[Program], None]], Algorithm]:
    """Make a function of a `Program` an algorithm for `collective`.

    `chunks` is how many chunks the root's larger buffer is cut into, or a function from the rank
    count to that number. The default is one for each rank.
    """
    if not (isinstance(collective, type) and issubclass(collective, Collective)):
        raise TypeError(f"@algorithm takes a collective such as AllReduce, not {collective!r}")

    def decorate(write: Callable[[Program], None]) -> Algorithm:
        count = (lambda ranks: ranks) if chunks is None else chunks
        return Algorithm(name or write.__name__, collective, write, count)

    return decorate
