"""The built-in algorithms. Each gives every rank the same bits."""

from plait.algorithms import bruck, butterfly, direct, hierarchical, mesh, ordered, ring, star, tree
from plait.algorithms.applicability import Situation, is_applicable
from plait.language import Algorithm
from plait.language.collectives import COLLECTIVES
from plait.language.composition import Composer
from plait.topology import Topology
from plait.topology.placement import check_topology

__all__ = ["get", "names"]

# These work for any rank count. Where the planner predicts equal times, it takes the first.
_LIBRARY: tuple[Algorithm | Composer, ...] = (
    direct.one_shot,
    direct.two_shot,
    ring.ring,
    ring.two_way_ring,
    tree.double_tree,
    butterfly.recursive_doubling,
    butterfly.recursive_halving,
    direct.direct_reduce,
    direct.two_shot_reduce,
    tree.binomial_reduce,
    ring.chain_reduce,
    direct.direct_broadcast,
    tree.binomial_broadcast,
    ring.chain_broadcast,
    direct.direct_all_gather,
    ring.ring_all_gather,
    ring.two_way_ring_all_gather,
    butterfly.doubling_all_gather,
    bruck.bruck_all_gather,
    direct.direct_gather,
    direct.direct_reduce_scatter,
    ring.ring_reduce_scatter,
    butterfly.halving_reduce_scatter,
    bruck.bruck_reduce_scatter,
    direct.direct_scatter,
    direct.direct_all_to_all,
    bruck.bruck_all_to_all,
    star.star_all_reduce,
    star.star_all_gather,
    star.star_reduce_scatter,
    star.star_all_to_all,
    *hierarchical.COMPOSERS,
    *ordered.FOLDS,
    *ordered.SEGMENTED_FOLDS,
    *ordered.RELAYS,
)


def _family(collective: str, more: tuple[Algorithm, ...]) -> dict[str, Algorithm | Composer]:
    if collective not in COLLECTIVES:
        raise ValueError(f"unknown collective {collective!r}: choose from {', '.join(COLLECTIVES)}")
    return {entry.name: entry for entry in _LIBRARY + more if entry.collective.name == collective}


def names(collective: str, topology: Topology | None = None) -> list[str]:
    """The names of the algorithms for a collective such as "all_reduce".

    They are those for any rank count, and then those that need the shape of `topology`.
    """
    if topology is not None:
        check_topology(topology)
    return list(_family(collective, mesh.algorithms_for(topology) if topology else ()))


def applicable(collective: str, situation: Situation) -> list[Algorithm | Composer]:
    """Those that the planner considers."""
    return [each for each in _family(collective, ()).values() if is_applicable(each, situation)]


def get(collective: str, name: str) -> Algorithm | Composer:
    family = _family(collective, mesh.ALGORITHMS)
    if name not in family:
        raise ValueError(f"{collective} has no algorithm {name!r}: choose from {', '.join(family)}")
    return family[name]
