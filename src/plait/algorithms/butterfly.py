"""Butterflies: in round k, each rank meets the one whose number differs in bit k.

They need a power of two. Each rank beyond it folds its input into a partner first, and gets the
result from that partner last.
"""

from plait.algorithms.applicability import applies, on_few_ranks
from plait.language import INPUT, OUTPUT, SCRATCH, AllReduce, Chunk, Program, algorithm


def _core(ranks: int) -> int:
    return 1 << (ranks.bit_length() - 1)


def _part(chunks: Chunk, start: int, count: int) -> Chunk:
    buffer, first = chunks.place
    return chunks.program.chunk(chunks.rank, buffer, first + start, count)


def _combine(p: Program, chunks: list[Chunk], rank: int, index: int, last: bool) -> Chunk:
    count, spare = chunks[0].count, len(p.operations) * p.collective.parts  # Nothing else is there.
    place = (OUTPUT, index) if last else (SCRATCH, spare)
    return p.reduce(chunks, into=p.chunk(rank, *place, count))


def _fold(p: Program, count: int) -> list[Chunk]:
    """The input of each rank of the butterfly, with that of its partner outside added."""
    core = _core(p.size)
    held = [p.chunk(rank, INPUT, 0, count) for rank in range(core)]
    for rank in range(p.size - core):
        outside = p.chunk(core + rank, INPUT, 0, count)
        held[rank] = _combine(p, [held[rank], outside], rank, 0, last=False)
    return held if p.size > 1 else [held[0].copy(0, OUTPUT, 0)]


def _unfold(p: Program, count: int) -> None:
    core = _core(p.size)
    for rank in range(p.size - core):
        p.chunk(rank, OUTPUT, 0, count).copy(core + rank, OUTPUT, 0)


@applies(on_few_ranks)
@algorithm(AllReduce, chunks=1)
def recursive_doubling(p: Program) -> None:
    """Partners swap and add all they have. Both put the lower rank first, for the same bits."""
    core = _core(p.size)
    held = _fold(p, 1)
    for bit in (1 << k for k in range(core.bit_length() - 1)):
        held = [
            _combine(p, [held[rank & ~bit], held[rank | bit]], rank, 0, last=2 * bit == core)
            for rank in range(core)
        ]
    _unfold(p, 1)


@applies(on_few_ranks)
@algorithm(AllReduce, chunks=_core)
def recursive_halving(p: Program) -> None:
    """Partners split what they hold and each sum a half; then the sums retrace those steps."""
    core = _core(p.size)
    bits = [1 << k for k in range(core.bit_length() - 1)]
    held = _fold(p, core)
    for bit in reversed(bits):
        halves = [
            [_part(held[each], rank & bit, bit) for each in (rank, rank ^ bit)]
            for rank in range(core)
        ]
        held = [_combine(p, pair, rank, rank, last=bit == 1) for rank, pair in enumerate(halves)]
    for bit in bits:
        for rank in range(core):
            p.chunk(rank, OUTPUT, rank & -bit, bit).copy(rank ^ bit, OUTPUT, rank & -bit)
    _unfold(p, core)
