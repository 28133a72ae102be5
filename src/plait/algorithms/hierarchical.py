"""Hierarchies: the other families, applied within hosts, between them, and within them again.

`levels.py` has the groups and rails. A rank writes only the phases that it takes part in.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from plait.algorithms import butterfly, direct, ring, tree
from plait.algorithms.applicability import MAX_FLAT, Condition, Situation, applies
from plait.algorithms.levels import WIDEST, Level, lowest_level
from plait.language import AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter
from plait.language.bundles import EMPTY, Bundle, span
from plait.language.collectives import REDUCTIONS
from plait.language.composition import Composer, Composition, Exchange, Phase
from plait.language.program import Algorithm
from plait.topology import Topology

_WIDEST_TREE = 256  # A tree or a chain has only a few steps for each rank.

# A butterfly of this radix does what Bruck's algorithm does: few messages, each with many blocks.
_RADIX = 4

LAST_STAGE = 1 << 10  # Stages count up from zero on the way out, and up to this on the way back.


@dataclass(frozen=True)
class _Style:
    top: Algorithm  # Between the last groups.
    width: int = WIDEST  # Of a group of hosts.
    rings: bool = False  # Within groups of hosts.
    leaders: bool = False  # All-reduce uses one rail only.


class _Writer:
    """Each collective's method writes one level, and returns how many rails go on from it."""

    def __init__(self, style: _Style, level: Level, rank: int) -> None:
        self._style, self._rank = style, rank
        self._phases: list[Phase] = []
        self._sharing = self._copies = 1  # Of the present level: on a host, and in the job.
        self._first = 0  # The first part of an all-reduce that its rail has.
        self._enter(level)

    def phases(self, write: Callable[["_Writer"], int]) -> tuple[Phase, ...]:
        while self._place < (rails := write(self)) and not self._level.is_top:
            level = self._level
            self._sharing *= rails if level.is_near(range(level.edges[1])) else 1
            self._copies *= rails
            self._enter(level.rail(self._place))
        return tuple(sorted(self._phases, key=lambda phase: phase.stage))

    def _enter(self, level: Level) -> None:
        self._level, self._group = level, level.group_of(self._rank)
        self._place = level.member(self._rank) - self._group.start

    def all_reduce(self) -> int:
        level, group, first = self._level, self._group, self._first
        if level.is_top:
            end = first + _parts(self._style, level)
            self._add(self._style.top, group, [Bundle(1, span(first, end))])
            return 0
        rails, size = _rails(self._style, level), _parts(self._style, level.rail(0))
        shares = [Bundle(1, span(first, first + size) << k * size) for k in range(rails)]
        if rails == 1:
            self._add(direct.direct_reduce, group, shares)
            self._add(direct.direct_broadcast, group, shares, back=True)
        else:
            self._add(self._scatters(), group, self._padded(shares))
            self._add(self._gathers(), group, self._padded(shares), back=True)
        self._first += self._place * size
        return rails

    def all_gather(self) -> int:
        if self._level.is_top:
            self._add(self._style.top, self._group, self._blocks(self._group))
            return 0
        self._add(direct.direct_gather, self._team(), self._blocks(self._team()))
        self._add(self._gathers(), self._group, self._shares(), back=True)
        return self._level.rails

    def reduce_scatter(self) -> int:
        if self._level.is_top:
            self._add(self._style.top, self._group, self._blocks(self._group))
            return 0
        self._add(self._scatters(), self._group, self._shares())
        self._add(direct.direct_scatter, self._team(), self._blocks(self._team()), back=True)
        return self._level.rails

    def all_to_all(self) -> int:
        level, group = self._level, self._group
        shares = self._blocks(group) if level.is_top else self._shares()
        bundles = [Bundle(rows, share.columns) for rows in self._senders(group) for share in shares]
        self._add(self._style.top if level.is_top else direct.direct_all_to_all, group, bundles)
        if not level.is_top:
            team, everyone = self._team(), level.senders(0, len(level.ranks))
            self._add(direct.direct_scatter, team, self._blocks(team, everyone), back=True)
        return level.rails

    def rooted(self) -> int:
        """The root is the first member, and so the first of its group and of the one rail."""
        level, group, top = self._level, self._group, self._style.top
        bundles = [Bundle(1, 1)]
        if top.collective not in (Reduce, Broadcast):
            bundles = [Bundle(1, senders) for senders in self._senders(group)]
        name = top.collective.name
        algorithm = _DIRECT[name] if not level.is_top and level.is_near(group) else top
        self._add(algorithm, group, bundles, back=name in ("broadcast", "scatter"))
        return 1

    def reduce_in_shares(self) -> int:
        """An all-reduce on the way out. On the way back, the shares go to the root alone."""
        level, group, first = self._level, self._group, self._first
        size = 1 if level.is_top else _parts(self._style, level.rail(0))
        rails = len(group) if level.is_top else level.rails
        shares = [Bundle(1, span(first, first + size) << k * size) for k in range(rails)]
        self._add(direct.direct_reduce_scatter, group, self._padded(shares))
        if group.start == 0 and self._place < rails:
            self._add(direct.direct_gather, group[:rails], shares, back=True)
        self._first += self._place * size
        return rails

    def _team(self) -> range:
        """The members of the group that work through the same rail as this rank."""
        rails = self._level.rails
        return self._group[self._place % rails :: rails]

    def _senders(self, members: Iterable[int]) -> list[int]:
        return [self._level.senders(member, member + 1) for member in members]

    def _blocks(self, members: range, rows: int = 1) -> list[Bundle]:
        return [Bundle(rows, self._level.receivers(member)) for member in members]

    def _shares(self) -> list[Bundle]:
        return self._padded([Bundle(1, share) for share in self._level.shares])

    def _padded(self, shares: list[Bundle]) -> list[Bundle]:
        return shares + [EMPTY] * (len(self._group) - len(shares))

    def _scatters(self) -> Algorithm:
        around = self._style.rings and not self._level.is_near(self._group)
        return ring.ring_reduce_scatter if around else direct.direct_reduce_scatter

    def _gathers(self) -> Algorithm:
        around = self._style.rings and not self._level.is_near(self._group)
        return ring.ring_all_gather if around else direct.direct_all_gather

    def _add(
        self, algorithm: Algorithm, members: range, bundles: Sequence[Bundle], back: bool = False
    ) -> None:
        if len(members) < 2:
            return
        level, adds = self._level, issubclass(algorithm.collective, REDUCTIONS)
        active = level.grouped
        if members.step > 1:  # A team, of which a group has one for each rank to spare.
            active = min(2 * (len(level.ranks) - level.rails * (len(level.edges) - 1)), active)
        phase = Phase(
            algorithm,
            tuple([level.ranks[member] for member in members]),
            tuple(bundles),
            stage=LAST_STAGE - level.depth if back else level.depth,
            channel=back,
            contributors=tuple(self._senders(members)) if adds else (),
            sharing=self._sharing,
            active=active * self._copies,
        )
        self._phases.append(phase)


def _rails(style: _Style, level: Level) -> int:
    return 1 if style.leaders else level.rails


def _parts(style: _Style, level: Level) -> int:
    """How many chunks the ranks of a level share, where the array is cut up among them."""
    if level.is_top:
        return style.top.parts(len(level.ranks))
    return _rails(style, level) * _parts(style, level.rail(0))


def _with_levels(situation: Situation) -> bool:
    return not situation.forbids_partial_sums and situation.has_levels


def _may_add_in_hops(situation: Situation) -> bool:
    """For a style whose last phase has partial sums, or on two ranks is a direct style's."""
    return _with_levels(situation) and not situation.avoids_partial_sums


def _shares_the_root(situation: Situation) -> bool:
    """With two hosts, the root's link has only one partial sum to take in anyway."""
    has_many = len(situation.topology.members) > 2 or situation.ranks > MAX_FLAT
    return _with_levels(situation) and has_many


def _on_many_hosts(situation: Situation) -> bool:
    return not situation.forbids_partial_sums and len(situation.topology.members) > _RADIX


def _composer(name: str, style: _Style, condition: Condition = _with_levels) -> Composer:
    kind = style.top.collective
    in_shares = style.top is direct.two_shot_reduce
    write = _Writer.reduce_in_shares if in_shares else _WRITERS.get(kind, _Writer.rooted)

    def compose(topology: Topology, root: int, rank: int) -> Composition:
        collective, level = kind(topology.ranks, root), lowest_level(topology, root, style.width)
        if kind is AllReduce or in_shares:
            collective = replace(collective, parts=_parts(style, level))
        return Composition(name, collective, rank, _Writer(style, level, rank).phases(write))

    return applies(condition)(Composer(name, kind, compose))


def _pairwise(topology: Topology, root: int, rank: int) -> Composition:
    return Composition("pairwise", AllToAll(topology.ranks), rank, (), exchange=Exchange())


def _scatter_gather(topology: Topology, root: int, rank: int) -> Composition:
    """The two-shot reduce as two phases, since the first is symmetric and the whole is not."""
    ranks = topology.ranks
    group, masks = tuple(range(ranks)), tuple(1 << each for each in range(ranks))
    shares = tuple(Bundle(1, mask) for mask in masks)
    phases = (
        Phase(direct.direct_reduce_scatter, group, shares, 0, contributors=masks, active=ranks),
        Phase(direct.direct_gather, group, shares, 1, channel=1, root=root, active=ranks),
    )
    return Composition(
        "scatter_gather", Reduce(ranks, root, ranks), rank, phases if ranks > 1 else ()
    )


def _lacks_direct(situation: Situation) -> bool:
    return situation.ranks > MAX_FLAT and not situation.is_planned_by_symmetry


_WRITERS = {
    AllReduce: _Writer.all_reduce,
    AllGather: _Writer.all_gather,
    ReduceScatter: _Writer.reduce_scatter,
    AllToAll: _Writer.all_to_all,
}

_DIRECT = {
    each.collective.name: each
    for each in (
        direct.direct_reduce,
        direct.direct_broadcast,
        direct.direct_gather,
        direct.direct_scatter,
    )
}

COMPOSERS = (
    _composer("hierarchical", _Style(ring.ring, rings=True), _may_add_in_hops),
    _composer("hierarchical_two_shot", _Style(direct.two_shot)),
    _composer("hierarchical_halving", _Style(butterfly.recursive_halving, width=8)),
    _composer("hierarchical_one_shot", _Style(direct.one_shot, width=8, leaders=True)),
    _composer(
        "hierarchical_doubling",
        _Style(butterfly.recursive_doubling, leaders=True),
        _may_add_in_hops,
    ),
    _composer("hierarchical", _Style(tree.binomial_reduce, _WIDEST_TREE), _may_add_in_hops),
    _composer("hierarchical_chain", _Style(ring.chain_reduce, _WIDEST_TREE), _may_add_in_hops),
    _composer("hierarchical_direct", _Style(direct.direct_reduce)),
    _composer("hierarchical_two_shot", _Style(direct.two_shot_reduce), _shares_the_root),
    applies(lambda situation: situation.is_planned_by_symmetry)(
        Composer("scatter_gather", Reduce, _scatter_gather)
    ),
    _composer("hierarchical", _Style(tree.binomial_broadcast, _WIDEST_TREE)),
    _composer("hierarchical_chain", _Style(ring.chain_broadcast, _WIDEST_TREE)),
    _composer("hierarchical", _Style(ring.ring_all_gather, rings=True)),
    _composer("hierarchical_direct", _Style(direct.direct_all_gather)),
    _composer("butterfly", _Style(direct.direct_all_gather, width=_RADIX), _on_many_hosts),
    _composer("hierarchical", _Style(direct.direct_gather)),
    _composer("hierarchical", _Style(ring.ring_reduce_scatter, rings=True), _may_add_in_hops),
    _composer("hierarchical_direct", _Style(direct.direct_reduce_scatter)),
    _composer("butterfly", _Style(direct.direct_reduce_scatter, width=_RADIX), _on_many_hosts),
    _composer("hierarchical", _Style(direct.direct_scatter)),
    _composer("hierarchical", _Style(direct.direct_all_to_all)),
    _composer("butterfly", _Style(direct.direct_all_to_all, width=_RADIX), _on_many_hosts),
    applies(_lacks_direct, alltoallv=True)(Composer("pairwise", AllToAll, _pairwise)),
)
