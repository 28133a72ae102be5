"""Failed communicators that stay open for as long as their successor does.

A rank that was dropped for silence may come back. If it found the survivors' sockets closed, it
would take them for dead, and start a second job.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from plait._native import Communicator, ControlPlane

_kept: WeakSet[Communicator] = WeakSet()


def is_kept(comm: Communicator) -> bool:
    return comm in _kept


class RetainedParents:
    def __init__(self, close: Callable[[Any], None]) -> None:
        self._close = close
        self._dropped: dict[Communicator, set[int]] = {}

    def keep(self, comm: Communicator, dropped: set[int]) -> None:
        self._dropped[comm] = dropped
        _kept.add(comm)

    def take_over(self, older: RetainedParents) -> None:
        self._dropped = older.hand_over() | self._dropped

    def hand_over(self) -> dict[Communicator, set[int]]:
        dropped, self._dropped = self._dropped, {}
        return dropped

    def rivals(self) -> int:
        """The most ranks that were dropped together, and are not known to have ended since.

        As survivors die, those may come to be a majority of the old communicator.
        """
        counts = [0]
        for comm, dropped in self._dropped.items():
            _, endings, _ = ControlPlane(comm).listen()
            counts.append(sum(endings.get(rank) != "closed" for rank in dropped))
        return max(counts)

    def release(self) -> None:
        while self._dropped:
            _kept.discard(comm := self._dropped.popitem()[0])
            self._close(comm)

    __del__ = release
