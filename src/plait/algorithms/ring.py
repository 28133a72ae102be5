"""Rings: each rank talks to its two neighbours only, and no link carries a byte twice."""

from collections.abc import Iterable, Mapping, Sequence

from plait.algorithms.applicability import Situation, applies, on_few_ranks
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
from plait.language.symmetry import owners, symmetric

# The ranks on a way out from some rank, the nearest first and without that rank itself.
Path = Sequence[int]


def one_way(cycle: Sequence[int], rank: int) -> list[Path]:
    at = cycle.index(rank)
    return [[*cycle[at + 1 :], *cycle[:at]]]


def two_ways(cycle: Sequence[int], rank: int) -> list[Path]:
    """Each other rank is on the side where it is nearer. The shorter path comes first."""
    [others], half = one_way(cycle, rank), len(cycle) // 2
    return [others[half:][::-1], others[:half]]


def inputs(p: Program, index: int) -> dict[int, Chunk]:
    return {rank: p.chunk(rank, INPUT, index) for rank in p.ranks}


def sum_along(paths: Iterable[Path], parts: Mapping[int, Chunk], index: int, into: Chunk) -> Chunk:
    """Carry a sum in from the far end of each path, with every rank adding its part."""
    p, total = into.program, parts[into.rank]
    for path in filter(None, paths):
        carried = parts[path[-1]]
        for rank in reversed(path[:-1]):
            carried = p.reduce([carried, parts[rank]], into=p.chunk(rank, SCRATCH, index))
        total = p.reduce([carried, total], into=into)
    return total if total == into else p.reduce([total], into=into)


def pass_along(paths: Iterable[Path], chunk: Chunk, index: int) -> None:
    """Carry a chunk out along each path, with every rank keeping it as output `index`."""
    for path in paths:
        carried = chunk
        for rank in path:
            carried = carried.copy(rank, OUTPUT, index)


def share_input(p: Program, owner: int, paths: Iterable[Path]) -> None:
    """One rank's part in an all-gather."""
    pass_along(paths, p.chunk(owner, INPUT, 0).copy(owner, OUTPUT, owner), owner)


def _only_by_name(situation: Situation) -> bool:
    """Going both ways gains only where each neighbour has a wire of its own."""
    return False


def _sum_around(p: Program, index: int, into: Chunk) -> Chunk:
    # A sum travels towards the start of its path, so this one goes up the ranks.
    return sum_along(one_way(p.ranks[::-1], into.rank), inputs(p, index), index, into)


@applies(on_few_ranks)
@symmetric
@algorithm(AllReduce)
def ring(p: Program) -> None:
    """Each share goes around once to be summed, and once more to be handed out."""
    for owner in owners(p):
        total = _sum_around(p, owner, p.chunk(owner, OUTPUT, owner))
        pass_along(one_way(p.ranks, owner), total, owner)


@applies(_only_by_name)
@algorithm(AllReduce)
def two_way_ring(p: Program) -> None:
    """Each share is summed towards its owner from both sides, and handed out to both sides."""
    for owner in p.ranks:
        paths = two_ways(p.ranks, owner)
        total = sum_along(paths, inputs(p, owner), owner, p.chunk(owner, OUTPUT, owner))
        pass_along(paths, total, owner)


@applies(on_few_ranks)
@symmetric
@algorithm(ReduceScatter, name="ring")
def ring_reduce_scatter(p: Program) -> None:
    """Each share goes around once, and ends at its owner as the sum."""
    for owner in owners(p):
        _sum_around(p, owner, p.chunk(owner, OUTPUT, 0))


@applies(on_few_ranks)
@symmetric
@algorithm(AllGather, name="ring")
def ring_all_gather(p: Program) -> None:
    """Each input goes around once."""
    for owner in owners(p):
        share_input(p, owner, one_way(p.ranks, owner))


@applies(_only_by_name)
@algorithm(AllGather, name="two_way_ring")
def two_way_ring_all_gather(p: Program) -> None:
    """Each input goes halfway around in both directions."""
    for owner in p.ranks:
        share_input(p, owner, two_ways(p.ranks, owner))


@applies(on_few_ranks)
@algorithm(Reduce, chunks=1, name="chain")
def chain_reduce(p: Program) -> None:
    """The sum goes around once, slice after slice, and ends at the root."""
    _sum_around(p, 0, p.chunk(p.root, OUTPUT, 0))


@applies(on_few_ranks)
@algorithm(Broadcast, chunks=1, name="chain")
def chain_broadcast(p: Program) -> None:
    """The root's input goes around once, slice after slice."""
    source = p.chunk(p.root, INPUT, 0)
    source.copy(p.root, OUTPUT, 0)
    pass_along(one_way(p.ranks, p.root), source, 0)
