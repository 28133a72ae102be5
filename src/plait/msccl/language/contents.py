"""What buffers hold while a program is traced. Programs and custom collectives look at it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum


class Buffer(Enum):
    """Any other value, such as a string, names a scratch buffer."""

    input = "i"
    output = "o"
    scratch = "s"

    # Enum's own is written in Python, and every operation needs several.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value


@dataclass(order=True, unsafe_hash=True, slots=True)
class Chunk:
    """Data that starts on `origin_rank`. Where it should end is only a note for the program."""

    origin_rank: int
    origin_index: int
    dst_rank: int = field(default=-1, compare=False)
    dst_index: int = field(default=-1, compare=False)

    def reduce(self, dst: int, chunk: Content) -> ReduceChunk:
        return ReduceChunk(dst, (self, chunk))


class ReduceChunk:
    """A sum. Two are equal if they have the same `chunks`."""

    __slots__ = ("creation_rank", "operands")

    def __init__(self, creation_rank: int, chunks: Iterable[Content]) -> None:
        self.creation_rank = creation_rank
        # Sums among them stay nested, so that adding copies nothing.
        self.operands = tuple(chunks)

    @property
    def chunks(self) -> list[Chunk]:
        found, pending = [], list(self.operands)
        while pending:
            if isinstance(term := pending.pop(), ReduceChunk):
                pending += term.operands
            else:
                found.append(term)
        return sorted(found)

    def reduce(self, dst: int, chunk: Content) -> ReduceChunk:
        return ReduceChunk(self.creation_rank, (self, chunk))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReduceChunk) and self.chunks == other.chunks

    def __hash__(self) -> int:
        return hash(tuple(self.chunks))

    def __repr__(self) -> str:
        return f"ReduceChunk(creation_rank={self.creation_rank}, chunks={self.chunks})"


Content = Chunk | ReduceChunk
Buffers = dict[Hashable, list[Content | None]]  # One rank's.
