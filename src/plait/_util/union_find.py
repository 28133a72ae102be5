"""Disjoint sets."""

from typing import Generic, TypeVar

_Member = TypeVar("_Member")


class Partition(Generic[_Member]):
    """Each member is in a set of its own until it is joined to another."""

    def __init__(self) -> None:
        self._parents: dict[_Member, _Member] = {}

    def leader(self, member: _Member) -> _Member:
        """The one member that stands for its whole set, until the next join."""
        parents = self._parents
        while (parent := parents.setdefault(member, member)) != member:
            parents[member] = parents[parent]  # Halves the way for the next search.
            member = parents[parent]
        return member

    def join(self, one: _Member, other: _Member) -> bool:
        """Whether they were apart."""
        one, other = self.leader(one), self.leader(other)
        self._parents[other] = one
        return one != other
