"""Where each built-in algorithm applies, which is where the planner compiles and costs it.

That only saves work. What an algorithm may be used for is the verifier's to say.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from plait.language import Algorithm
from plait.language.composition import Composer
from plait.topology import Topology

# A flat schedule is compiled for all ranks, which takes too long beyond these counts.
MAX_FLAT = 16
MAX_DIRECT = 32  # For one with a step or two for each rank, or with symmetry.


class Situation(NamedTuple):
    """A call on a topology. The defaults are those of a float32 call without settings."""

    topology: Topology
    in_rank_order: bool = False
    avoids_partial_sums: bool = False  # Each would be rounded to a narrow type.
    forbids_partial_sums: bool = False  # One could overflow where the result does not.
    quantizes_sums: bool = False
    is_alltoallv: bool = False

    @property
    def ranks(self) -> int:
        return self.topology.ranks

    @property
    def is_planned_by_symmetry(self) -> bool:
        """Whether flat algorithms are compiled for one rank, since all have the same links."""
        is_uniform = self.topology.most_per_host in (1, self.ranks)
        return is_uniform and MAX_FLAT < self.ranks <= MAX_DIRECT

    @property
    def has_many_hosts(self) -> bool:
        """Whether there are enough for a rank to save messages by passing on others' blocks."""
        return len(self.topology.members) > 3

    @property
    def has_levels(self) -> bool:
        """Whether there are many ranks, or several hosts of which one has several."""
        return self.ranks > MAX_FLAT or 1 < self.topology.most_per_host < self.ranks


Condition = Callable[[Situation], bool]
_BuiltIn = TypeVar("_BuiltIn", Algorithm, Composer)

_conditions: dict[Algorithm | Composer, Condition] = {}
_for_alltoallv: set[Algorithm | Composer] = set()


def applies(condition: Condition, *, alltoallv: bool = False) -> Callable[[_BuiltIn], _BuiltIn]:
    """Say where a built-in algorithm applies. One that is named or passed runs anywhere.

    `alltoallv` is for an all-to-all that forwards no block, and so needs only a rank's own counts.
    """

    def decorate(algorithm: _BuiltIn) -> _BuiltIn:
        _conditions[algorithm] = condition
        if alltoallv:
            _for_alltoallv.add(algorithm)
        return algorithm

    return decorate


def serves_alltoallv(algorithm: Algorithm | Composer) -> bool:
    return algorithm in _for_alltoallv


def is_applicable(algorithm: Algorithm | Composer, situation: Situation) -> bool:
    if situation.is_alltoallv and not serves_alltoallv(algorithm):
        return False
    return _conditions[algorithm](situation)


def on_few_ranks(situation: Situation) -> bool:
    """For a flat algorithm whose chunks take several hops, and whose sums are partial on them."""
    needs_one_step = situation.forbids_partial_sums or situation.quantizes_sums
    return situation.ranks <= MAX_FLAT and not needs_one_step
