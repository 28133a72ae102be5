"""Sums in rank order, for jobs that are too large or too spread out for direct access.

A fold passes the running sum from each rank to the next, so a link carries the array only once each
way, but a narrow float is rounded at every rank. A relay moves the inputs unchanged, by one of the
hierarchies, and adds them in one step. So it also serves types whose partial sums could overflow.
"""

from plait.algorithms import direct, hierarchical, ring
from plait.algorithms.applicability import MAX_DIRECT, MAX_FLAT, Condition, Situation, applies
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
from plait.language.bundles import Bundle, span
from plait.language.composition import Addition, Composer, Composition, Phase
from plait.topology import Topology

_Leg = tuple[type[Collective], str]

# Past the two that phases use, so that one slice's sums can leave while the next one's inputs come.
_OUTWARD_CHANNEL = 2
_ADDITION_STAGE = hierarchical.LAST_STAGE + 1

_MAX_FOLD = 256  # Ranks in a flat fold of one chunk, which has only a step or two for each.
_SEGMENT = 63  # Hops of a longer fold in one phase.


def _wants_fold(situation: Situation) -> bool:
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


@applies(lambda situation: _wants_fold(situation) and situation.ranks <= _MAX_FOLD)
@algorithm(AllReduce, chunks=1)
def fold(p: Program) -> None:
    """The sum goes from the first rank to the last, slice after slice, and the result goes back."""
    total = _fold_into(p, 0, p.chunk(p.size - 1, OUTPUT, 0))
    for rank in reversed(p.ranks[:-1]):
        total = total.copy(rank, OUTPUT, 0, channel=1)


@applies(lambda situation: _wants_fold(situation) and situation.ranks <= _MAX_FOLD)
@algorithm(Reduce, chunks=1, name="fold")
def fold_reduce(p: Program) -> None:
    """The sum goes from the first rank to the last, which hands it to the root."""
    _fold_into(p, 0, p.chunk(p.root, OUTPUT, 0))


@applies(lambda situation: _wants_fold(situation) and situation.ranks <= MAX_FLAT)
@algorithm(ReduceScatter, name="fold")
def fold_reduce_scatter(p: Program) -> None:
    """Each share goes from the first rank to the last, which hands it to its owner."""
    for owner in p.ranks:
        _fold_into(p, owner, p.chunk(owner, OUTPUT, 0))


def _segment(kind: type[Collective], ranks: int, first: int) -> list[Phase]:
    """The phases of a fold on the ranks from `first` on."""
    group = tuple(range(first, min(first + _SEGMENT + 1, ranks)))
    whole = (Bundle(1, span(0, ranks) if kind is ReduceScatter else 1),)
    held = (span(0, first + 1), *(1 << rank for rank in group[1:]))
    phases = [Phase(fold_reduce, group, whole, first, contributors=held, root=len(group) - 1)]
    if kind is AllReduce:
        phases.append(Phase(ring.chain_broadcast, group[::-1], whole, 2 * ranks - first, channel=1))
    in_series = (ranks - 1) / (len(group) - 1)
    return [phase._replace(active=ranks, in_series=in_series) for phase in phases]


def _handing_over(kind: type[Collective], topology: Topology, root: int) -> list[Phase]:
    """The phase, if any, that takes the sums from the last rank to those that want them."""
    ranks, last = topology.ranks, topology.ranks - 1
    if kind is Reduce and root != last:
        # No partial sum comes into the first host, so there the result has the link to itself.
        sharing = int(not topology.shares_memory(root, 0))
        handing = Phase(direct.direct_broadcast, (last, root), (Bundle(1, 1),), ranks, channel=1)
        return [handing._replace(sharing=sharing, active=2)]
    if kind is ReduceScatter and last:
        blocks = tuple(Bundle(1, 1 << owner) for owner in range(ranks))
        handing = Phase(direct.direct_scatter, tuple(range(ranks)), blocks, ranks, channel=1)
        return [handing._replace(root=last, active=ranks)]
    return []


def _segmented_fold(kind: type[Collective], condition: Condition) -> Composer:
    """A fold in phases, each of which starts on the rank where the one before has ended."""

    def compose(topology: Topology, root: int, rank: int) -> Composition:
        ranks, handing = topology.ranks, _handing_over(kind, topology, root)
        starts = range(0, ranks - 1, _SEGMENT)[max(rank - 1, 0) // _SEGMENT : rank // _SEGMENT + 1]
        phases = [phase for first in starts for phase in _segment(kind, ranks, first)]
        phases += [phase for phase in handing if rank in phase.group]
        phases.sort(key=lambda phase: phase.stage)
        # The root's own segment may lie within one host, so cost one that leaves the first host.
        first = max(min(len(topology.members[0]) - 1, ranks - 1 - _SEGMENT), 0)
        typical = (*_segment(kind, ranks, first), *handing) if ranks > 1 else ()
        return Composition("segmented_fold", kind(ranks, root), rank, (*phases,), typical=typical)

    return applies(lambda situation: _wants_fold(situation) and condition(situation))(
        Composer("segmented_fold", kind, compose)
    )


def _transposed(phase: Phase) -> Phase:
    """A gather has a column for each sender, where an addition wants a row."""
    return phase._replace(bundles=tuple(Bundle(columns, rows) for rows, columns in phase.bundles))


def _relay(
    name: str, kind: type[Collective], inward: _Leg, outward: _Leg | None = None
) -> Composer:
    def compose(topology: Topology, root: int, rank: int) -> Composition:
        def leg(collective: type[Collective], name: str) -> Composition:
            return _MOVERS[collective, name].compose(topology, root * collective.has_root, rank)

        ranks, first = topology.ranks, leg(*inward)
        if inward[0] is Gather:
            job, phases = kind(ranks, root), tuple(map(_transposed, first.phases))
            addition = Addition(_ADDITION_STAGE, root)
        else:
            job, phases = kind(ranks, root, 1 if kind is ReduceScatter else ranks), first.phases
            addition = Addition(_ADDITION_STAGE)
        phases += tuple(
            p._replace(stage=_ADDITION_STAGE + 1 + p.stage, channel=_OUTWARD_CHANNEL + p.channel)
            for p in (leg(*outward).phases if outward else ())
        )
        return Composition(name, job, rank, phases, addition, first.exchange)

    def condition(situation: Situation) -> bool:
        # Within a host, the two-shot all-reduce sends what these would, and has loans.
        is_one_host = situation.is_planned_by_symmetry and situation.topology.most_per_host > 1
        return _wants_relay(situation) and not (is_one_host and outward == (AllGather, _TIERS))

    return applies(condition)(Composer(name, kind, compose))


_MOVERS = {(each.collective, each.name): each for each in hierarchical.COMPOSERS}
_TIERS = "hierarchical"

FOLDS = (fold, fold_reduce, fold_reduce_scatter)
SEGMENTED_FOLDS = (
    _segmented_fold(AllReduce, lambda situation: situation.ranks > _MAX_FOLD),
    _segmented_fold(Reduce, lambda situation: situation.ranks > _MAX_FOLD),
    _segmented_fold(ReduceScatter, lambda situation: MAX_FLAT < situation.ranks <= MAX_DIRECT),
)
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
