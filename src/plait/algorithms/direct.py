"""Direct data access: every chunk goes straight to the rank that needs it."""

from plait.algorithms.applicability import MAX_DIRECT, MAX_FLAT, Situation, applies
from plait.language import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Gather,
    Program,
    Reduce,
    ReduceScatter,
    Scatter,
    algorithm,
)
from plait.language.symmetry import owners, symmetric


def _within_reach(situation: Situation) -> bool:
    """They have no partial sums and forward nothing, so they suit every kind of call."""
    return situation.ranks <= MAX_DIRECT


def _for_all_pairs(situation: Situation) -> bool:
    """Beyond a few ranks, only symmetry makes a message for every pair quick to compile."""
    return situation.ranks <= MAX_FLAT or situation.is_planned_by_symmetry


def _from_root(p: Program) -> list[int]:
    """The ranks in rotation. The compiler rotates only where several send to one."""
    return [*p.ranks[p.root :], *p.ranks[: p.root]]


@applies(_for_all_pairs)
@symmetric
@algorithm(AllReduce, chunks=1)
def one_shot(p: Program) -> None:
    """Each rank sums everyone's whole input."""
    for rank in owners(p):
        inputs = [p.chunk(peer, INPUT, 0) for peer in p.ranks]
        p.reduce(inputs, into=p.chunk(rank, OUTPUT, 0))


@applies(_for_all_pairs)
@symmetric
@algorithm(AllReduce)
def two_shot(p: Program) -> None:
    """Each rank sums one share of everyone's input, then hands the sum to all."""
    for owner in owners(p):
        shares = [p.chunk(peer, INPUT, owner) for peer in p.ranks]
        total = p.reduce(shares, into=p.chunk(owner, OUTPUT, owner))
        for peer in p.ranks:
            total.copy(peer, OUTPUT, owner)


@applies(_within_reach)
@algorithm(Reduce, chunks=1, name="direct")
def direct_reduce(p: Program) -> None:
    """The root sums everyone's whole input."""
    p.reduce([p.chunk(peer, INPUT, 0) for peer in p.ranks], into=p.chunk(p.root, OUTPUT, 0))


@applies(lambda situation: situation.ranks <= MAX_FLAT)
@algorithm(Reduce, name="two_shot")
def two_shot_reduce(p: Program) -> None:
    """Each rank sums one share of everyone's input, then hands the sum to the root."""
    for owner in p.ranks:
        shares = [p.chunk(peer, INPUT, owner) for peer in p.ranks]
        if owner == p.root:
            p.reduce(shares, into=p.chunk(owner, OUTPUT, owner))
        else:
            p.reduce(shares, into=p.chunk(owner, SCRATCH, 0)).copy(p.root, OUTPUT, owner)


@applies(_within_reach)
@algorithm(Broadcast, chunks=1, name="direct")
def direct_broadcast(p: Program) -> None:
    """The root hands its input to every rank."""
    for rank in _from_root(p):
        p.chunk(p.root, INPUT, 0).copy(rank, OUTPUT, 0)


@applies(_for_all_pairs)
@symmetric
@algorithm(AllGather, name="direct")
def direct_all_gather(p: Program) -> None:
    """Each rank hands its input to every rank."""
    for owner in owners(p):
        for rank in p.ranks:
            p.chunk(owner, INPUT, 0).copy(rank, OUTPUT, owner)


@applies(_within_reach)
@algorithm(Gather, name="direct")
def direct_gather(p: Program) -> None:
    """Each rank hands its input to the root."""
    for owner in p.ranks:
        p.chunk(owner, INPUT, 0).copy(p.root, OUTPUT, owner)


@applies(_for_all_pairs)
@symmetric
@algorithm(ReduceScatter, name="direct")
def direct_reduce_scatter(p: Program) -> None:
    """Each rank sums its own share of everyone's input."""
    for owner in owners(p):
        shares = [p.chunk(peer, INPUT, owner) for peer in p.ranks]
        p.reduce(shares, into=p.chunk(owner, OUTPUT, 0))


@applies(_within_reach)
@algorithm(Scatter, name="direct")
def direct_scatter(p: Program) -> None:
    """The root hands each rank its share."""
    for owner in _from_root(p):
        p.chunk(p.root, INPUT, owner).copy(owner, OUTPUT, 0)


@applies(_for_all_pairs, alltoallv=True)
@symmetric
@algorithm(AllToAll, name="direct")
def direct_all_to_all(p: Program) -> None:
    """Each rank hands each rank its share."""
    for sender in owners(p):
        for receiver in p.ranks:
            p.chunk(sender, INPUT, receiver).copy(receiver, OUTPUT, sender)
