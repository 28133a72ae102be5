"""Butterflies: in round k, each rank meets the one whose number differs in bit k.

They need a power of two. Each rank beyond it folds its input into a partner first, and gets the
result from that partner last.
"""

from plait.algorithms.applicability import applies, on_few_ranks
from plait.language import INPUT, OUTPUT, SCRATCH, AllReduce, Chunk, Program, algorithm


def _core(ranks: int) -> int:
    return 1 << (ranks.bit_length() - 1)


def _combine(p: Program, chunks: list[Chunk], rank: int, index: int, last: bool) -> Chunk:
    spare = p.chunk(rank, SCRATCH, len(p.operations))  # A number that nothing else has.
    return p.reduce(chunks, into=p.chunk(rank, OUTPUT, index) if last else spare)


def _fold(p: Program, index: int) -> list[Chunk]:
    """Chunk `index` of each rank of the butterfly, with that of its partner outside added."""
    core = _core(p.size)
    held = [p.chunk(rank, INPUT, index) for rank in range(core)]
    for rank in range(p.size - core):
        held[rank] = _combine(p, [held[rank], p.chunk(core + rank, INPUT, index)], rank, 0, False)
    return held if p.size > 1 else [held[0].copy(0, OUTPUT, index)]


def _unfold(p: Program, index: int) -> None:
    core = _core(p.size)
    for rank in range(p.size - core):
        p.chunk(rank, OUTPUT, index).copy(core + rank, OUTPUT, index)


@applies(on_few_ranks)
@algorithm(AllReduce, chunks=1)
def recursive_doubling(p: Program) -> None:
    """Partners swap and add all they have. Both put the lower rank first, for the same bits."""
    core = _core(p.size)
    held = _fold(p, 0)
    for bit in (1 << k for k in range(core.bit_length() - 1)):
        held = [
            _combine(p, [held[rank & ~bit], held[rank | bit]], rank, 0, last=2 * bit == core)
            for rank in range(core)
        ]
    _unfold(p, 0)


@applies(on_few_ranks)
@algorithm(AllReduce, chunks=_core)
def recursive_halving(p: Program) -> None:
    """Partners split what they hold and each sum a half; then the sums retrace those steps."""
    core = _core(p.size)
    bits = [1 << k for k in range(core.bit_length() - 1)]
    for owner in range(core):
        held = dict(enumerate(_fold(p, owner)))
        for bit in reversed(bits):
            held = {
                rank: _combine(p, [held[rank], held[rank ^ bit]], rank, owner, last=bit == 1)
                for rank in held
                if rank & bit == owner & bit
            }
        for bit in bits:
            held |= {rank ^ bit: c.copy(rank ^ bit, OUTPUT, owner) for rank, c in held.items()}
        _unfold(p, owner)
