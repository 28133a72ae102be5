"""The operations that can be measured, and how they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plait.language import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    Reduce,
    ReduceScatter,
    Scatter,
)


class SendRecv(Collective):
    """Every rank sends to the next, around a ring."""

    name = "sendrecv"

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (rank,)

    def output_blocks(self, rank: int) -> Sequence[int]:
        return ((rank - 1) % self.ranks,)


@dataclass(frozen=True)
class Subject:
    """`bus_factor` gives, for a rank count, the share of the size that must cross each link."""

    contract: type[Collective]
    bus_factor: Callable[[int], float]
    reduces: bool = False
    block_per_rank: bool = False
    out_of_place: bool = True
    in_place: bool = True


def _all_but_own(ranks: int) -> float:
    return (ranks - 1) / ranks


SUBJECTS = {
    subject.contract.name: subject
    for subject in (
        Subject(AllReduce, lambda ranks: 2 * _all_but_own(ranks), reduces=True),
        Subject(Reduce, lambda _: 1, reduces=True),
        Subject(Broadcast, lambda _: 1, out_of_place=False),
        Subject(AllGather, _all_but_own, block_per_rank=True),
        Subject(Gather, _all_but_own, block_per_rank=True),
        Subject(ReduceScatter, _all_but_own, reduces=True, block_per_rank=True),
        Subject(Scatter, _all_but_own, block_per_rank=True),
        Subject(AllToAll, _all_but_own, block_per_rank=True, in_place=False),
        Subject(SendRecv, lambda _: 1, in_place=False),
    )
}
