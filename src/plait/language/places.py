"""Where a rank keeps chunks."""

from enum import IntEnum
from typing import NamedTuple


class Buffer(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


INPUT = Buffer.INPUT
OUTPUT = Buffer.OUTPUT
SCRATCH = Buffer.SCRATCH


class Place(NamedTuple):
    """The room for one chunk on a rank that the context names."""

    buffer: Buffer
    position: int

    def __str__(self) -> str:
        return f"{self.buffer.name.lower()}[{self.position}]"


def places_from(first: Place, chunks: int) -> list[Place]:
    return [Place(first.buffer, first.position + offset) for offset in range(chunks)]


def name_range(first: object, chunks: int) -> str:
    """An operand of a step that moves several adjacent chunks."""
    if chunks == 1 or not isinstance(first, Place):
        return str(first)
    return f"{first.buffer.name.lower()}[{first.position}:{first.position + chunks}]"
