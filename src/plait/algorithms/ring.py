"""Rings: each rank talks to its two neighbours only, and no link carries a byte twice."""

from plait.language import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllGather,
    AllReduce,
    Broadcast,
    Chunk,
    Program,
    Reduce,
    ReduceScatter,
    algorithm,
)


def _sum_around(p: Program, index: int, into: Chunk) -> Chunk:
    """Carry chunk `index` once around the ring, so that its sum arrives at `into`."""
    first, *others = [(into.rank + hop) % p.size for hop in range(1, p.size + 1)]
    total = p.chunk(first, INPUT, index)
    for rank in others:
        target = into if rank == into.rank else p.chunk(rank, SCRATCH, index)
        total = p.reduce([total, p.chunk(rank, INPUT, index)], into=target)
    return total if others else p.reduce([total], into=into)


def _pass_around(p: Program, chunk: Chunk, index: int) -> None:
    for _ in range(1, p.size):
        chunk = chunk.copy((chunk.rank + 1) % p.size, OUTPUT, index)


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


@algorithm(Reduce, chunks=1, name="chain")
def chain_reduce(p: Program) -> None:
    """The sum goes around once, slice after slice, and ends at the root."""
    _sum_around(p, 0, p.chunk(p.root, OUTPUT, 0))


@algorithm(Broadcast, chunks=1, name="chain")
def chain_broadcast(p: Program) -> None:
    """The root's input goes around once, slice after slice."""
    source = p.chunk(p.root, INPUT, 0)
    source.copy(p.root, OUTPUT, 0)
    _pass_around(p, source, 0)
