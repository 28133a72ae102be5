"""Collectives that are known by a table, and not by a rule over blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from plait.language.collectives import Collective

Spot = tuple[int, int]  # rank, position


@dataclass(frozen=True)
class Tabulated(Collective):
    """MSCCL's custom collective. All its chunks have one length, so each is a block numbered 0.

    `sizes` has each rank's numbers of input and output chunks. `results` says which input chunks
    an output chunk ends as the reduction of, in order. A file does not say that, and then only the
    absence of faults can be proved. `label` is what the file calls the collective.
    """

    sizes: tuple[tuple[int, int], ...] = ()
    results: Mapping[Spot, tuple[Spot, ...]] = field(default_factory=dict, compare=False)
    label: str = "custom"

    def input_blocks(self, rank: int) -> Sequence[int]:
        return (0,) * self.sizes[rank][0]

    def output_blocks(self, rank: int) -> Sequence[int]:
        return (0,) * self.sizes[rank][1]

    def overlay(self, rank: int) -> None:
        return None

    def __str__(self) -> str:
        return f"a {self.label} collective on {self.ranks} rank{'s' * (self.ranks != 1)}"
