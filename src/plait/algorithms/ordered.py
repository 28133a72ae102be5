"""Sums in rank order, for jobs that are too large or too spread out for direct access.

A fold passes the running sum from each rank to the next, so a link carries the array only once each
way, but a narrow float is rounded at every rank. A relay moves the inputs unchanged, by one of the
hierarchies, and adds them in one step. So it also serves types whose partial sums could overflow.
"""

from plait.algorithms import hierarchical
from plait.algorithms.applicability import MAX_DIRECT, Situation, applies
from plait.language import (
    INPUT,
    OUTPUT,
    SCRATCH,
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Chunk,
    Collective,
    Gather,
    Program,
    Reduce,
    ReduceScatter,
    algorithm,
)
from plait.language.composition import Addition, Bundle, Composer, Composition, Phase
from plait.topology import Topology

_Leg = tuple[type[Collective], str]

# Past the two that phases use, so that one slice's sums can leave while the next one's inputs come.
_OUTWARD_CHANNEL = 2


def _wants_fold(situation: Situation) -> bool:
    """With one chunk, a fold has only a few steps for each rank, and so suits any count."""
    return situation.has_levels and situation.in_rank_order and not situation.avoids_partial_sums


def _wants_relay(situation: Situation) -> bool:
    return situation.has_levels and (situation.in_rank_order or situation.forbids_partial_sums)


def _fold_into(p: Program, index: int, into: Chunk) -> Chunk:
    total = p.chunk(0, INPUT, index)
    for rank in p.ranks[1:]:
        target = into if rank == into.rank == p.size - 1 else p.chunk(rank, SCRATCH, index)
        total = p.reduce([total, p.chunk(rank, INPUT, index)], into=target)
    # On a channel of its own, the result holds up no partial sum.
    return total if total == into else p.reduce([total], into=into, channel=1)


@applies(_wants_fold)
@algorithm(AllReduce, chunks=1)
def fold(p: Program) -> None:
    """The sum goes from the first rank to the last, slice after slice, and the result goes back."""
    total = _fold_into(p, 0, p.chunk(p.size - 1, OUTPUT, 0))
    for rank in reversed(p.ranks[:-1]):
        total = total.copy(rank, OUTPUT, 0, channel=1)


@applies(_wants_fold)
@algorithm(Reduce, chunks=1, name="fold")
def fold_reduce(p: Program) -> None:
    """The sum goes from the first rank to the last, which hands it to the root."""
    _fold_into(p, 0, p.chunk(p.root, OUTPUT, 0))


@applies(lambda situation: _wants_fold(situation) and situation.ranks <= MAX_DIRECT)
@algorithm(ReduceScatter, name="fold")
def fold_reduce_scatter(p: Program) -> None:
    """Each share goes from the first rank to the last, which hands it to its owner."""
    for owner in p.ranks:
        _fold_into(p, owner, p.chunk(owner, OUTPUT, 0))


def _transposed(phase: Phase) -> Phase:
    """A gather has a column for each sender, where an addition wants a row."""
    return phase._replace(bundles=tuple(Bundle(columns, rows) for rows, columns in phase.bundles))


def _relay(
    name: str, kind: type[Collective], inward: _Leg, outward: _Leg | None = None
) -> Composer:
    def compose(topology: Topology, root: int, rank: int) -> Composition:
        def phases_of(collective: type[Collective], name: str) -> tuple[Phase, ...]:
            mover = _MOVERS[collective, name]
            return mover.compose(topology, root * collective.has_root, rank).phases

        ranks, phases = topology.ranks, phases_of(*inward)
        if inward[0] is Gather:
            job, phases = kind(ranks, root), tuple(map(_transposed, phases))
            columns = tuple(int(each == root) for each in range(ranks))
        else:
            job = kind(ranks, root, parts=1 if kind is ReduceScatter else ranks)
            columns = tuple(1 << each for each in range(ranks))
        stage = max((phase.stage for phase in phases), default=0) + 1
        if outward:
            phases += tuple(
                p._replace(stage=stage + 1 + p.stage, channel=_OUTWARD_CHANNEL + p.channel)
                for p in phases_of(*outward)
            )
        return Composition(name, job, rank, phases, Addition(columns, stage))

    return applies(_wants_relay)(Composer(name, kind, compose))


_MOVERS = {(each.collective, each.name): each for each in hierarchical.COMPOSERS}
_TIERS = "hierarchical"

FOLDS = (fold, fold_reduce, fold_reduce_scatter)
RELAYS = (
    _relay("relay_gather", AllReduce, (Gather, _TIERS), (Broadcast, _TIERS)),
    _relay("relay", AllReduce, (AllToAll, _TIERS), (AllGather, _TIERS)),
    _relay("relay_pairwise", AllReduce, (AllToAll, "pairwise"), (AllGather, _TIERS)),
    _relay("relay_gather", Reduce, (Gather, _TIERS)),
    _relay("relay", Reduce, (AllToAll, _TIERS), (Gather, _TIERS)),
    _relay("relay_pairwise", Reduce, (AllToAll, "pairwise"), (Gather, _TIERS)),
    _relay("relay", ReduceScatter, (AllToAll, _TIERS)),
    _relay("relay_pairwise", ReduceScatter, (AllToAll, "pairwise")),
)
