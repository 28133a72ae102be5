"""Hierarchies: the other families, applied within hosts, between them, and within them again.

Ranks are dealt into groups, first by host. The ranks at one position in every group form a rail,
which does the work between groups for its share of the data. A rail that is still long is dealt
into groups in turn, so no phase has many ranks. There are as many rails as the smallest group has
ranks, and a rank beyond that works through the one that is that many places before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import groupby, pairwise
from operator import or_
from typing import NamedTuple

from plait.algorithms import butterfly, direct, ring, tree
from plait.algorithms.applicability import MAX_DIRECT, Condition, Situation, applies
from plait.language import AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter
from plait.language.composition import EMPTY, Bundle, Composer, Composition, Phase
from plait.language.program import Algorithm
from plait.topology import Topology

# The most ranks in a phase: most schedules grow with the square of their rank count.
_WIDEST = 16
_WIDEST_TREE = 256

# A butterfly of this radix does what Bruck's algorithm does: few messages, each with many blocks.
_RADIX = 4

_LAST_STAGE = 1 << 10  # Stages count up from zero on the way out, and up to this on the way back.


class _Member(NamedTuple):
    """A rank, and as masks the ranks that it stands for as a sender and as a receiver."""

    rank: int
    senders: int
    receivers: int


_Group = Sequence[_Member]


class _Level(NamedTuple):
    depth: int = 0
    sharing: int = 1


@dataclass(frozen=True)
class _Style:
    top: Algorithm  # Between the last groups.
    width: int = _WIDEST  # Of a group of hosts.
    rings: bool = False  # Within groups of hosts.
    leaders: bool = False  # All-reduce uses one rail only.


class _Writer:
    def __init__(self, style: _Style, topology: Topology) -> None:
        self.style = style
        self.hosts = topology.hosts
        self.phases: list[Phase] = []

    def all_reduce(self, members: _Group, level: _Level, first: int = 0) -> int:
        """Uses the parts from `first` on, and returns the next."""
        if not (groups := self._deal(members)):
            end = first + self.style.top.parts(len(members))
            self._add(self.style.top, members, [_span(first, end)], level)
            return end
        rails = list(zip(*groups, strict=False))[: 1 if self.style.leaders else None]
        edges, below = [first], self._below(level, groups, len(rails))
        for rail in rails:
            edges.append(self.all_reduce(rail, below, edges[-1]))
        shares = [_span(*edge) for edge in pairwise(edges)]
        for group in groups:
            if len(rails) == 1:
                self._add(direct.direct_reduce, group, shares, level)
                self._add(direct.direct_broadcast, group, shares, level, back=True)
            else:
                self._add(self._scatters(group), group, _padded(shares, group), level)
                self._add(self._gathers(group), group, _padded(shares, group), level, back=True)
        return edges[-1]

    def all_gather(self, members: _Group, level: _Level) -> None:
        if not (groups := self._deal(members)):
            return self._add(self.style.top, members, _blocks(members), level)
        rails = self._fold(direct.direct_gather, groups, level)
        for rail in rails:
            self.all_gather(rail, self._below(level, groups, len(rails)))
        shares = _blocks([_joined(rail) for rail in rails])
        for group in groups:
            self._add(self._gathers(group), group, _padded(shares, group), level, back=True)

    def reduce_scatter(self, members: _Group, level: _Level) -> None:
        if not (groups := self._deal(members)):
            return self._add(self.style.top, members, _blocks(members), level)
        rails = self._fold(direct.direct_scatter, groups, level)
        shares = _blocks([_joined(rail) for rail in rails])
        for group in groups:
            self._add(self._scatters(group), group, _padded(shares, group), level)
        for rail in rails:
            self.reduce_scatter(rail, self._below(level, groups, len(rails)))

    def all_to_all(self, members: _Group, level: _Level) -> None:
        if not (groups := self._deal(members)):
            bundles = [Bundle(a.senders, b.receivers) for a in members for b in members]
            return self._add(self.style.top, members, bundles, level)
        rails = self._fold(direct.direct_scatter, groups, level, _joined(members).senders)
        shares = [_joined(rail).receivers for rail in rails]
        for group in groups:
            columns = shares + [0] * (len(group) - len(rails))
            bundles = [Bundle(a.senders, b) for a in group for b in columns]
            self._add(direct.direct_all_to_all, group, bundles, level)
        held = [_joined(group).senders for group in groups]
        for rail in rails:
            carriers = [m._replace(senders=rows) for m, rows in zip(rail, held, strict=True)]
            self.all_to_all(carriers, self._below(level, groups, len(rails)))

    def rooted(self, members: _Group, level: _Level) -> None:
        """The root is the first member, and so the first of its group and of the one rail."""
        kind = self.style.top.collective
        groups = self._deal(members)
        for group in groups or [members]:
            bundles = [_span(0, 1)] if kind in (Reduce, Broadcast) else _blocks(group)
            algorithm = _DIRECT[kind.name] if groups and self._near(group) else self.style.top
            self._add(algorithm, group, bundles, level, back=kind.name in ("broadcast", "scatter"))
        if groups:
            self.rooted([_joined(group) for group in groups], self._below(level, groups, 1))

    def _deal(self, members: _Group) -> list[_Group]:
        """The groups, or none if one phase can take all the members."""
        hosts = [list(same) for _, same in groupby(members, lambda m: self.hosts[m.rank])]
        if len(hosts) == len(members):
            groups = _cut(members, self.style.width)
        else:
            groups = [group for host in hosts for group in _cut(host, _WIDEST)]
        return groups if len(groups) > 1 else []

    def _fold(
        self, algorithm: Algorithm, groups: list[_Group], level: _Level, rows: int = 1
    ) -> list[_Group]:
        """The rails, whose members gather from or scatter to the ranks that are on none."""
        count = min(map(len, groups))
        teams = [[group[place::count] for group in groups] for place in range(count)]
        for team in (team for rail in teams for team in rail):
            bundles = [Bundle(rows, member.receivers) for member in team]
            self._add(algorithm, team, bundles, level, back=algorithm is direct.direct_scatter)
        return [[_joined(team) for team in rail] for rail in teams]

    def _below(self, level: _Level, groups: list[_Group], rails: int) -> _Level:
        return _Level(level.depth + 1, level.sharing * (rails if self._near(groups[0]) else 1))

    def _near(self, group: _Group) -> bool:
        return self.hosts[group[0].rank] == self.hosts[group[-1].rank]

    def _scatters(self, group: _Group) -> Algorithm:
        around = self.style.rings and not self._near(group)
        return ring.ring_reduce_scatter if around else direct.direct_reduce_scatter

    def _gathers(self, group: _Group) -> Algorithm:
        around = self.style.rings and not self._near(group)
        return ring.ring_all_gather if around else direct.direct_all_gather

    def _add(
        self,
        algorithm: Algorithm,
        group: _Group,
        bundles: Sequence[Bundle],
        level: _Level,
        back: bool = False,
    ) -> None:
        if len(group) > 1:
            ranks = tuple(member.rank for member in group)
            stage = _LAST_STAGE - level.depth if back else level.depth
            self.phases.append(Phase(algorithm, ranks, tuple(bundles), stage, back, level.sharing))


def _cut(members: _Group, width: int) -> list[_Group]:
    """Into groups of about `width`: equal ones if any number of at least half that divides."""
    total = len(members)
    size = next((size for size in range(width, (width - 1) // 2, -1) if total % size == 0), 0)
    count = total // size if size > 1 else min(-(-total // width), max(total // 2, 1))
    return [members[total * k // count : total * (k + 1) // count] for k in range(count)]


def _joined(members: _Group) -> _Member:
    ranks, senders, receivers = zip(*members, strict=True)
    return _Member(ranks[0], reduce(or_, senders), reduce(or_, receivers))


def _span(first: int, end: int) -> Bundle:
    return Bundle(1, (1 << end) - (1 << first))


def _blocks(members: _Group) -> list[Bundle]:
    return [Bundle(1, member.receivers) for member in members]


def _padded(shares: list[Bundle], group: _Group) -> list[Bundle]:
    return shares + [EMPTY] * (len(group) - len(shares))


def _with_levels(situation: Situation) -> bool:
    return not situation.forbids_partial_sums and situation.has_levels


def _on_many_hosts(situation: Situation) -> bool:
    return not situation.forbids_partial_sums and len(situation.topology.members) > _RADIX


def _composer(name: str, style: _Style, condition: Condition = _with_levels) -> Composer:
    kind = style.top.collective

    @lru_cache(maxsize=2)
    def whole(topology: Topology, root: int) -> Composition:
        collective = kind(topology.ranks, root)
        hosts = sorted(topology.members, key=lambda host: root not in host)
        order = [r for host in hosts for r in sorted(host, key=lambda r: r != root)]
        members, writer = [_Member(r, 1 << r, 1 << r) for r in order], _Writer(style, topology)
        if kind is AllReduce:
            collective = replace(collective, parts=writer.all_reduce(members, _Level()))
        else:
            others = {
                AllGather.name: writer.all_gather,
                ReduceScatter.name: writer.reduce_scatter,
                AllToAll.name: writer.all_to_all,
            }
            others.get(kind.name, writer.rooted)(members, _Level())
        phases = sorted(writer.phases, key=lambda phase: phase.stage)
        return Composition(name, collective, root, tuple(phases))

    def compose(topology: Topology, root: int, rank: int) -> Composition:
        return replace(whole(topology, root), rank=rank)

    return applies(condition)(Composer(name, kind, compose))


def _pairwise(topology: Topology, root: int, rank: int) -> Composition:
    """Every two ranks swap their blocks, in the order of a round-robin tournament."""
    phases = []
    for turn in range(topology.ranks):
        low, high = sorted((rank, (turn - rank) % topology.ranks))
        if low != high:
            bundles = (EMPTY, Bundle(1 << low, 1 << high), Bundle(1 << high, 1 << low), EMPTY)
            sharing = topology.most_per_host
            phases.append(Phase(direct.direct_all_to_all, (low, high), bundles, 0, 0, sharing))
    return Composition("pairwise", AllToAll(topology.ranks), rank, tuple(phases))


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
    _composer("hierarchical", _Style(ring.ring, rings=True)),
    _composer("hierarchical_two_shot", _Style(direct.two_shot)),
    _composer("hierarchical_halving", _Style(butterfly.recursive_halving)),
    _composer("hierarchical_one_shot", _Style(direct.one_shot, width=8, leaders=True)),
    _composer("hierarchical_doubling", _Style(butterfly.recursive_doubling, leaders=True)),
    _composer("hierarchical", _Style(tree.binomial_reduce, _WIDEST_TREE)),
    _composer("hierarchical_chain", _Style(ring.chain_reduce, _WIDEST_TREE)),
    _composer("hierarchical_direct", _Style(direct.direct_reduce)),
    _composer("hierarchical", _Style(tree.binomial_broadcast, _WIDEST_TREE)),
    _composer("hierarchical_chain", _Style(ring.chain_broadcast, _WIDEST_TREE)),
    _composer("hierarchical", _Style(ring.ring_all_gather, rings=True)),
    _composer("hierarchical_direct", _Style(direct.direct_all_gather)),
    _composer("butterfly", _Style(direct.direct_all_gather, width=_RADIX), _on_many_hosts),
    _composer("hierarchical", _Style(direct.direct_gather)),
    _composer("hierarchical", _Style(ring.ring_reduce_scatter, rings=True)),
    _composer("hierarchical_direct", _Style(direct.direct_reduce_scatter)),
    _composer("butterfly", _Style(direct.direct_reduce_scatter, width=_RADIX), _on_many_hosts),
    _composer("hierarchical", _Style(direct.direct_scatter)),
    _composer("hierarchical", _Style(direct.direct_all_to_all)),
    _composer("butterfly", _Style(direct.direct_all_to_all, width=_RADIX), _on_many_hosts),
    applies(lambda situation: situation.ranks > MAX_DIRECT, alltoallv=True)(
        Composer("pairwise", AllToAll, _pairwise)
    ),
)
