"""Butterflies: in round k, each rank meets the one whose number differs in bit k.

They need a power of two. Each rank beyond it folds its input into a partner first, and gets the
result from that partner last.
"""

from itertools import pairwise

from plait.algorithms.applicability import Situation, applies, on_few_ranks
from plait.language import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllGather,
    AllReduce,
    Chunk,
    Program,
    ReduceScatter,
    algorithm,
)


def _core(ranks: int) -> int:
    return 1 << (ranks.bit_length() - 1)


def _bits(core: int) -> list[int]:
    return [1 << k for k in range(core.bit_length() - 1)]


def _part(chunks: Chunk, start: int, count: int) -> Chunk:
    buffer, first = chunks.place
    return chunks.program.chunk(chunks.rank, buffer, first + start, count)


def _combine(p: Program, chunks: list[Chunk], rank: int, index: int, last: bool) -> Chunk:
    count, spare = chunks[0].count, len(p.operations) * p.size  # Nothing else is there.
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
    for bit in _bits(core):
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
    bits = _bits(core)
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


def _without_folds(situation: Situation) -> bool:
    """Only where nothing is folded. For other counts, Bruck's algorithms take fewer rounds."""
    has_no_folds = situation.ranks == _core(situation.ranks)
    return on_few_ranks(situation) and has_no_folds and situation.has_many_hosts


def _leaders(ranks: int) -> list[int]:
    """The ranks of the butterfly, and then `ranks`. Each stands for those up to the next.

    So the blocks that a rank sends are neighbours, and travel as one message.
    """
    core = _core(ranks)
    return [place + min(place, ranks - core) for place in range(core + 1)]


@applies(_without_folds)
@algorithm(AllGather, name="recursive_doubling")
def doubling_all_gather(p: Program) -> None:
    """Partners swap all the blocks that they have."""
    core, leaders = _core(p.size), _leaders(p.size)
    for leader, end in pairwise(leaders):
        for rank in range(leader, end):
            p.chunk(rank, INPUT, 0).copy(leader, OUTPUT, rank)
    for bit in _bits(core):
        for place in range(core):
            first, end = leaders[place & -bit], leaders[(place & -bit) + bit]
            blocks = p.chunk(leaders[place], OUTPUT, first, end - first)
            blocks.copy(leaders[place ^ bit], OUTPUT, first)
    for leader, end in pairwise(leaders):
        for rank in range(leader + 1, end):
            p.chunk(leader, OUTPUT, 0, p.size).copy(rank, OUTPUT, 0)


@applies(_without_folds)
@algorithm(ReduceScatter, name="recursive_halving")
def halving_reduce_scatter(p: Program) -> None:
    """Partners split the partial sums that they hold, and each adds up a half."""
    core, leaders = _core(p.size), _leaders(p.size)
    held = []
    for leader, end in pairwise(leaders):
        inputs = [p.chunk(rank, INPUT, 0, p.size) for rank in range(leader, end)]
        held.append(_combine(p, inputs, leader, 0, last=False) if inputs[1:] else inputs[0])
    for bit in reversed(_bits(core)):
        sums = []
        for place in range(core):
            first, end = leaders[place & -bit], leaders[(place & -bit) + bit]
            start = first - leaders[place & (-2 * bit)]
            pair = [_part(held[each], start, end - first) for each in (place, place ^ bit)]
            sums.append(_combine(p, pair, leaders[place], 0, last=end - first == 1))
        held = sums
    for total, (leader, end) in zip(held, pairwise(leaders), strict=True):
        for rank in range(leader, end):
            _part(total, rank - leader, 1).copy(rank, OUTPUT, 0)
