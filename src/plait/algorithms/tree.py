"""Trees: a number of hops that grows with the logarithm of the rank count."""

from collections.abc import Callable

from plait.algorithms.applicability import applies, on_few_ranks
from plait.language import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllReduce,
    Broadcast,
    Chunk,
    Program,
    Reduce,
    algorithm,
)

_Children = Callable[[int], list[int]]


def _sum_up(p: Program, children: _Children, into: Chunk, index: int) -> Chunk:
    """Sum chunk `index` over the tree under the rank of `into`, on a channel of that number."""
    operands = [p.chunk(into.rank, INPUT, index)]
    for child in children(into.rank):
        if children(child):
            operands.append(_sum_up(p, children, p.chunk(child, SCRATCH, index), index))
        else:
            operands.append(p.chunk(child, INPUT, index))
    return p.reduce(operands, into=into, channel=index)


def _hand_down(children: _Children, chunk: Chunk, index: int) -> None:
    for child in children(chunk.rank):
        _hand_down(children, chunk.copy(child, OUTPUT, index, channel=index), index)


def _binomial(p: Program) -> _Children:
    def children(rank: int) -> list[int]:
        distance = (rank - p.root) % p.size
        lowest_bit = distance & -distance or p.size
        strides = (1 << bit for bit in reversed(range(p.size.bit_length())))
        return [(rank + s) % p.size for s in strides if s < lowest_bit and distance + s < p.size]

    return children


def _binary(order: list[int]) -> tuple[int, _Children]:
    """A balanced tree over `order`, in which the ranks at even positions are leaves."""
    below: dict[int, list[int]] = {}

    def build(low: int, high: int) -> list[int]:
        if low >= high:
            return []
        middle = low + (1 << ((high - low).bit_length() - 1)) - 1
        below[order[middle]] = build(low, middle) + build(middle + 1, high)
        return [order[middle]]

    return build(0, len(order))[0], below.__getitem__


@applies(on_few_ranks)
@algorithm(AllReduce, chunks=2)
def double_tree(p: Program) -> None:
    """Each half goes up and down a tree of its own, and a rank forwards in one tree at most."""
    for half in range(2):
        top, children = _binary([(rank + half) % p.size for rank in p.ranks])
        _hand_down(children, _sum_up(p, children, p.chunk(top, OUTPUT, half), half), half)


@applies(on_few_ranks)
@algorithm(Broadcast, chunks=1, name="binomial")
def binomial_broadcast(p: Program) -> None:
    """The ranks that have the data double in number with each hop."""
    source = p.chunk(p.root, INPUT, 0)
    source.copy(p.root, OUTPUT, 0)
    _hand_down(_binomial(p), source, 0)


@applies(on_few_ranks)
@algorithm(Reduce, chunks=1, name="binomial")
def binomial_reduce(p: Program) -> None:
    """The ranks that hold a partial sum halve in number with each hop."""
    _sum_up(p, _binomial(p), p.chunk(p.root, OUTPUT, 0), 0)
