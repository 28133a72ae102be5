"""Cells: one number for each chunk of memory in a job, whatever places name it."""

from plait.language.collectives import AllGather, Collective, Gather, ReduceScatter, Scatter
from plait.language.places import Buffer

_BUFFER = 1 << 48  # More cells than any buffer has.

# For each rank and buffer, the cell of its first chunk. A place's is that plus its position.
Cells = list[tuple[int, int, int]]


def cells_apart(collective: Collective) -> Cells:
    return [_bases(rank, None) for rank in range(collective.ranks)]


def cells_overlaid(collective: Collective) -> Cells:
    """In an in-place call of a communicator."""
    return [
        _bases(rank, collective.overlay(rank), collective.parts) for rank in range(collective.ranks)
    ]


def cells_in_one_array(collective: Collective) -> Cells:
    """In an in-place call of an MSCCL loader, where the smaller buffer always lies in the other."""
    joins = isinstance(collective, AllGather | Gather)
    splits = isinstance(collective, ReduceScatter | Scatter)
    return [
        _bases(rank, (rank * splits, rank * joins), collective.parts)
        for rank in range(collective.ranks)
    ]


def _bases(rank: int, overlay: tuple[int, int] | None, parts: int = 1) -> tuple[int, int, int]:
    first = len(Buffer) * _BUFFER * rank
    output = first + (_BUFFER if overlay is None else (overlay[0] - overlay[1]) * parts)
    return first, output, first + 2 * _BUFFER
