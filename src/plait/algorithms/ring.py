"""Rings: each rank talks to its two neighbours only, and no link carries a byte twice."""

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


def _sum_around(p: Program, owner: int, into: Chunk) -> Chunk:
    """Carry share `owner` once around the ring, so that its sum arrives at the owner."""
    first, *others = [(owner + hop) % p.size for hop in range(1, p.size + 1)]
    total = p.chunk(first, INPUT, owner)
    for rank in others:
        target = into if rank == owner else p.chunk(rank, SCRATCH, owner)
        total = p.reduce([total, p.chunk(rank, INPUT, owner)], into=target)
    return total if others else p.reduce([total], into=into)


def _pass_around(p: Program, chunk: Chunk, owner: int) -> None:
    for hop in range(1, p.size):
        chunk = chunk.copy((owner + hop) % p.size, OUTPUT, owner)


@algorithm(AllReduce)
def ring(p: Program) -> None:
    """Each share goes around once to be summed, and once more to be handed out."""
    for owner in p.ranks:
        _pass_around(p, _sum_around(p, owner, p.chunk(owner, OUTPUT, owner)), owner)


@algorithm(ReduceScatter, name="ring")
def ring_reduce_scatter(p: Program) -> None:
    """Each share goes around once, and ends at its owner as the sum."""
    for owner in p.ranks:
        _sum_around(p, owner, p.chunk(owner, OUTPUT, 0))


@algorithm(AllGather, name="ring")
def ring_all_gather(p: Program) -> None:
    """Each input goes around once."""
    for owner in p.ranks:
        _pass_around(p, p.chunk(owner, INPUT, 0).copy(owner, OUTPUT, owner), owner)
