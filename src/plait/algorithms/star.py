"""Stars: every rank sends one message to rank 0, and gets one back.

No algorithm sends fewer messages in all. Rank 0 handles them one after another, which costs little
where ranks share cores, and so would take turns anyway.
"""

from plait.algorithms.applicability import MAX_FLAT, Situation, applies
from plait.language import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllGather,
    AllReduce,
    AllToAll,
    Program,
    ReduceScatter,
    algorithm,
)

_HUB = 0


def _on_crowded_hosts(situation: Situation) -> bool:
    is_crowded = situation.topology.crowding > 1
    return is_crowded and situation.has_many_hosts and situation.ranks <= MAX_FLAT


@applies(_on_crowded_hosts)
@algorithm(AllReduce, chunks=1, name="star")
def star_all_reduce(p: Program) -> None:
    inputs = [p.chunk(rank, INPUT, 0) for rank in p.ranks]
    total = p.reduce(inputs, into=p.chunk(_HUB, OUTPUT, 0))
    for rank in p.ranks:
        total.copy(rank, OUTPUT, 0)


@applies(_on_crowded_hosts)
@algorithm(AllGather, name="star")
def star_all_gather(p: Program) -> None:
    for rank in p.ranks:
        p.chunk(rank, INPUT, 0).copy(_HUB, OUTPUT, rank)
    for rank in p.ranks:
        p.chunk(_HUB, OUTPUT, 0, p.size).copy(rank, OUTPUT, 0)


@applies(_on_crowded_hosts)
@algorithm(ReduceScatter, name="star")
def star_reduce_scatter(p: Program) -> None:
    inputs = [p.chunk(rank, INPUT, 0, p.size) for rank in p.ranks]
    p.reduce(inputs, into=p.chunk(_HUB, SCRATCH, 0, p.size))
    for rank in p.ranks:
        p.chunk(_HUB, SCRATCH, rank).copy(rank, OUTPUT, 0)


@applies(_on_crowded_hosts)
@algorithm(AllToAll, name="star")
def star_all_to_all(p: Program) -> None:
    """Rank 0 keeps a row of blocks for each sender, and after those a row for each receiver."""
    n = p.size
    for sender in p.ranks:
        p.chunk(sender, INPUT, 0, n).copy(_HUB, SCRATCH, sender * n)
    for receiver in p.ranks:
        row = (n + receiver) * n
        for sender in p.ranks:
            p.chunk(_HUB, SCRATCH, sender * n + receiver).copy(_HUB, SCRATCH, row + sender)
        p.chunk(_HUB, SCRATCH, row, n).copy(receiver, OUTPUT, 0)
