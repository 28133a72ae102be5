"""Collectives that are known by a table, and not by a rule over blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from plait._util.text import counted
from plait.language.collectives import Collective

Spot = tuple[int, int]  # rank, position


@dataclass(frozen=True)
class Tabulated(Collective):
    """MSCCL's custom collective. All its chunks have one length, so each is a block numbered 0.

    `sizes` has each rank's numbers of input and output chunks. `results` says how often an output
    chunk ends with each input chunk in it. A file does not say that, and then only the absence of
    faults can be proved. `label` and `per_loop` are a file's `coll` and `nchunksperloop`.
    """

    sizes: tuple[tuple[int, int], ...] = ()
    results: Mapping[Spot, Mapping[Spot, int]] = field(default_factory=dict, compare=False)
    label: str = "custom"
    per_loop: int = 0

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (0,) * self.sizes[rank][0]

    def output_blocks(self, rank: int) -> Sequence[int]:
        return (0,) * self.sizes[rank][1]

    def overlay(self, rank: int) -> None:
        return None

    def __str__(self) -> str:
        name = "a custom collective" if self.label == "custom" else self.label
        return f"{name} on {counted(self.ranks, 'rank')}"
