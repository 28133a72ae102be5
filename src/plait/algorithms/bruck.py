"""Bruck's algorithms: in round k, each rank sends one message to the rank 2^k places away.

They take log2(n) rounds for any number of ranks. A rank keeps blocks in scratch by their distance
from itself, so that those of one message are neighbours.
"""

from plait.algorithms.applicability import Situation, applies, on_few_ranks
from plait.language import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllGather,
    AllToAll,
    Program,
    ReduceScatter,
    algorithm,
)


def _between_hosts(situation: Situation) -> bool:
    """They save messages at the price of copies, which pays only where messages are dear."""
    return on_few_ranks(situation) and situation.has_many_hosts


def _distances(ranks: int) -> list[int]:
    return [1 << k for k in range((ranks - 1).bit_length())]


@applies(_between_hosts)
@algorithm(AllGather, name="bruck")
def bruck_all_gather(p: Program) -> None:
    """Each rank doubles what it has, with the blocks of the ranks that follow."""
    for rank in p.ranks:
        p.chunk(rank, INPUT, 0).copy(rank, SCRATCH, 0)
    for distance in _distances(p.size):
        count = min(distance, p.size - distance)
        for rank in p.ranks:
            p.chunk((rank + distance) % p.size, SCRATCH, 0, count).copy(rank, SCRATCH, distance)
    for rank in p.ranks:
        p.chunk(rank, SCRATCH, 0, p.size - rank).copy(rank, OUTPUT, rank)
        if rank:
            p.chunk(rank, SCRATCH, p.size - rank, rank).copy(rank, OUTPUT, 0)


@applies(_between_hosts)
@algorithm(ReduceScatter, name="bruck")
def bruck_reduce_scatter(p: Program) -> None:
    """The all-gather backwards: each rank passes on the further half of its partial sums."""
    for rank in p.ranks:
        p.chunk(rank, INPUT, rank, p.size - rank).copy(rank, SCRATCH, 0)
        if rank:
            p.chunk(rank, INPUT, 0, rank).copy(rank, SCRATCH, p.size - rank)
    for distance in reversed(_distances(p.size)):
        count = min(distance, p.size - distance)
        for rank in p.ranks:
            coming = p.chunk((rank - distance) % p.size, SCRATCH, distance, count)
            p.chunk(rank, SCRATCH, 0, count).reduce(coming)
    for rank in p.ranks:
        p.chunk(rank, SCRATCH, 0).copy(rank, OUTPUT, 0)


@applies(_between_hosts)
@algorithm(AllToAll, name="bruck")
def bruck_all_to_all(p: Program) -> None:
    """A block takes one hop for each bit that is set in the distance to its receiver."""
    held = [[p.chunk(rank, INPUT, (rank + k) % p.size) for k in p.ranks] for rank in p.ranks]
    packed = 0
    for distance in _distances(p.size):
        moving = [k for k in p.ranks if k & distance]
        arrived = packed + len(moving)
        for rank in p.ranks:
            for place, k in enumerate(moving, packed):
                held[rank][k].copy(rank, SCRATCH, place)
        for rank in p.ranks:
            p.chunk((rank - distance) % p.size, SCRATCH, packed, len(moving)).copy(
                rank, SCRATCH, arrived
            )
            for place, k in enumerate(moving, arrived):
                held[rank][k] = p.chunk(rank, SCRATCH, place)
        packed = arrived + len(moving)
    for rank in p.ranks:
        for k in p.ranks:
            held[rank][k].copy(rank, OUTPUT, (rank - k) % p.size)
