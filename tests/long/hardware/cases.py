"""A call to make on all ranks, and the planner's ways to run it. Nothing here needs a device."""

from functools import cache
from typing import NamedTuple

import torch

import plait
from plait.compiler.plan import Precision
from plait.gpu import layout
from plait.gpu.limits import LIMITS
from plait.gpu.variants import Lengths, find_arithmetic
from plait.language.collectives import COLLECTIVES, REDUCTIONS
from plait.planner.choice import ranked_candidates
from plait.planner.quantization import Quantization
from plait.planner.spec import Constraints, Rounding
from plait.planner.targets.gpu import Gpu


class Case(NamedTuple):
    collective: str
    ranks: int
    elements: int | tuple[int, ...]  # Of every block, or of each by its number in the contract.
    dtype: str = "float32"
    op: str = "sum"
    root: int = 0
    in_place: bool = False  # If the contract and the schedule allow it.
    misaligned: bool = False
    precision: str | None = None
    algorithm: str | None = None
    choice: int = 0  # The planner's first, or a runner-up.
    dynamic: bool = False  # An all-to-all of rows, of which a block has room for `elements` in all.

    def __str__(self):
        given = self._asdict().items()
        options = [f"{k}={v}" for k, v in given if v != self._field_defaults.get(k, v)]
        return ", ".join([f"{self.collective} of {self.elements} on {self.ranks} ranks", *options])

    def in_precision(self, precision):
        """The algorithm is named too, since it decides what the check must quantize."""
        algorithm = "two_shot" if self.collective == "all_reduce" else "direct"
        return self._replace(precision=precision, algorithm=algorithm)

    @property
    def contract(self):
        return COLLECTIVES[self.collective](self.ranks, self.root)

    @property
    def reduces(self):
        return issubclass(COLLECTIVES[self.collective], REDUCTIONS)

    @property
    def itemsize(self):
        return getattr(torch, self.dtype).itemsize

    @property
    def has_counts(self):
        return isinstance(self.elements, tuple)

    @property
    def lengths(self):
        return (
            Lengths.DYNAMIC
            if self.dynamic
            else Lengths.COUNTED
            if self.has_counts
            else Lengths.EVEN
        )

    @property
    def arithmetic(self):
        return find_arithmetic(self.dtype, self.op)

    @property
    def longest(self):
        """The bytes of the longest block."""
        return (max(self.elements) if self.has_counts else self.elements) * self.itemsize

    def block_bytes(self, block):
        return (self.elements[block] if self.has_counts else self.elements) * self.itemsize


@cache
def topology(ranks):
    """An NVSwitch, so that the planner chooses as on a host with a GPU for each rank."""
    return plait.gpu.explain("all_reduce", ranks, 0).topology


def block_budget(multiprocessors, ranks):
    """Blocks wait for each other, so those of all ranks must be resident together."""
    return min(multiprocessors // ranks, layout.MAX_BLOCKS)


def candidates_of(case, multiprocessors):
    """The planner's ranking, each candidate with its predicted seconds."""
    constraints = Constraints(
        case.algorithm,
        rounding=Rounding.SELDOM if case.reduces and "float16" in case.dtype else Rounding.ANY,
        is_alltoallv=case.collective == "all_to_all" and (case.has_counts or case.dynamic),
        quantization=case.precision and Quantization(Precision[case.precision], case.itemsize),
    )
    place = case.collective, topology(case.ranks), case.root
    target = Gpu(LIMITS, block_budget(multiprocessors, case.ranks))
    ranked = ranked_candidates(*place, constraints, case.longest, target)
    return [(each.candidate, each.predicted) for each in ranked]


def candidate_of(case, multiprocessors):
    return candidates_of(case, multiprocessors)[case.choice][0]


def describe_candidate(candidate, longest):
    """The grid is channels by lanes."""
    grid = f"{candidate.channels(longest)}x{candidate.lanes}"
    return f"{candidate.schedule.name} {candidate.protocol.name} {grid}"
