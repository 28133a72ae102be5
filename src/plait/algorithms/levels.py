"""The levels of a hierarchy: how ranks are dealt into groups and rails. No collective is in it.

Ranks are dealt into groups, first by host. The ranks at one position in every group form a rail,
which does the work between groups for its share of the data. A rail that is still long is dealt
into groups in turn, so no group has many ranks. There are as many rails as the smallest group has
ranks, and a rank beyond that works through the one that is that many places before it: its team.

A rank descends through its own rails only, and all algorithms share what it finds.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain, groupby, pairwise

from plait.language.bundles import mask_of
from plait.topology import Topology

WIDEST = 16  # The most ranks of one host in a group.


class Level:
    """The members of one rail, in groups. A member is known by its position in `ranks`."""

    def __init__(
        self,
        hosts: tuple[int, ...],
        width: int,
        ranks: Sequence[int],
        above: Level | None = None,
        place: int = 0,
    ) -> None:
        self._hosts, self._width, self._above, self._place = hosts, width, above, place
        self.ranks = ranks
        self.depth: int = above.depth + 1 if above else 0
        self.order: Sequence[int] = above.order if above else ranks
        # Member m has the inputs of the ranks from the m-th of these in `order` up to the next.
        self.bounds: Sequence[int] = range(len(ranks) + 1)
        if above:
            self.bounds = [above.bounds[edge] for edge in above.edges]
        # All rails of a level have their members on the same hosts.
        self.edges: list[int] = above.rail(0).edges if above and place else self._deal()
        self._rails: dict[int, Level] = {}
        self._senders: dict[range, int] = {}

    @property
    def is_top(self) -> bool:
        """Whether one group has all the members."""
        return len(self.edges) == 2

    @cached_property
    def rails(self) -> int:
        return min(end - first for first, end in pairwise(self.edges))

    @cached_property
    def grouped(self) -> int:
        """How many members have others in their group."""
        return sum(end - first for first, end in pairwise(self.edges) if end - first > 1)

    def rail(self, place: int) -> Level:
        if place not in self._rails:
            ranks = [self.ranks[first + place] for first in self.edges[:-1]]
            self._rails[place] = Level(self._hosts, self._width, ranks, self, place)
        return self._rails[place]

    def group_of(self, rank: int) -> range:
        number = bisect_right(self.edges, self.member(rank))
        return range(self.edges[number - 1], self.edges[number])

    def member(self, rank: int) -> int:
        return self._members[rank]

    def is_near(self, group: range) -> bool:
        return self._hosts[self.ranks[group[0]]] == self._hosts[self.ranks[group[-1]]]

    def senders(self, first: int, end: int) -> int:
        """The mask of the ranks whose inputs these members have."""
        if (members := range(first, end)) not in self._senders:
            self._senders[members] = mask_of(self.order[self.bounds[first] : self.bounds[end]])
        return self._senders[members]

    def receivers(self, member: int) -> int:
        """The mask of the ranks whose results go through a member."""
        return mask_of(self._served[member])

    @cached_property
    def shares(self) -> list[int]:
        """Likewise for each rail."""
        return [mask_of([*chain(*self.teams(place))]) for place in range(self.rails)]

    @cached_property
    def _members(self) -> dict[int, int]:
        return dict(zip(self.ranks, range(len(self.ranks)), strict=True))

    @cached_property
    def _served(self) -> Sequence[Sequence[int]]:
        return self._above.teams(self._place) if self._above else list(zip(self.ranks))

    def teams(self, place: int) -> list[Sequence[int]]:
        """For each member of a rail, the ranks that its team serves."""
        served, rails = self._served, self.rails
        return [
            served[first + place]
            if first + place + rails >= end
            else [*chain(*served[first + place : end : rails])]
            for first, end in pairwise(self.edges)
        ]

    def _deal(self) -> list[int]:
        hosts = [self._hosts[rank] for rank in self.ranks]
        if len(set(hosts)) == len(hosts):
            return [0, *_cut(len(hosts), self._width)]
        edges = [0]
        for _, same in groupby(hosts):
            first = edges[-1]
            edges += [first + end for end in _cut(len(list(same)), WIDEST)]
        return edges


@lru_cache(maxsize=8)
def lowest_level(topology: Topology, root: int, width: int) -> Level:
    """`width` is that of a group of hosts. The root is the first member of every first rail."""
    home = next(host for host in topology.members if root in host)
    others = (host for host in topology.members if host is not home)
    order = [root, *(rank for rank in home if rank != root), *chain.from_iterable(others)]
    return Level(topology.hosts, width, order)


@lru_cache(maxsize=64)
def _cut(total: int, width: int) -> list[int]:
    """The ends of groups of about `width`: equal ones if any number of at least half divides."""
    size = next((size for size in range(width, (width - 1) // 2, -1) if total % size == 0), 0)
    count = total // size if size > 1 else min(-(-total // width), max(total // 2, 1))
    return [total * (k + 1) // count for k in range(count)]
