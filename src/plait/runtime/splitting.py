"""`split`: start-ups among groups of a communicator's ranks, with that as their rendezvous."""

from typing import Any

from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.bootstrap.transports import handshake
from plait.errors import PeerLostError, PlaitError
from plait.runtime import objects
from plait.runtime.monitor import rank_status
from plait.runtime.state import BaseCommunicator, Comm, Derive, close_at_once


def split(
    parent: Comm, color: int | str | None, key: int, name: str, derive: Derive[Comm]
) -> Comm | None:
    choices = objects.exchange(parent, "split", (color, key))
    members = [rank for rank in range(parent.size) if choices[rank][0] == color]
    members.sort(key=lambda rank: choices[rank][1])
    through = _Through(parent, members)
    if color is None:
        through.finish(None)
        return None
    rank, settings = members.index(parent.rank), parent.internal.settings
    rendezvous = through if members[1:] else None
    deadline = Deadline(settings.timeout, through.check)
    try:
        with ForkSafeExitStack() as stack:
            connections = handshake.connect(
                rendezvous, rank, len(members), settings, deadline, stack
            )
            child = derive(name, members, connections)
    except (PlaitError, OSError) as error:
        through.finish(error)
        raise
    try:
        through.finish(None)
    except BaseException:
        close_at_once(child)
        raise
    return child


class _GivenUp(PeerLostError):
    def __init__(self) -> None:
        super().__init__("a member of the split has given up")


class _Through:
    """A rendezvous for some of a communicator's ranks, in which all of them take part."""

    def __init__(self, parent: BaseCommunicator, members: list[int]) -> None:
        self.host, self.secret = parent.internal.host, parent.internal.secret
        self._parent, self._members = parent, members
        self._made = 0

    def exchange(self, value: object) -> list[Any]:
        values = self._swap([value])
        if not all(values):
            raise _GivenUp
        return [value for (value,) in values]

    def check(self) -> None:
        statuses = rank_status.of_all(self._parent)
        if any(statuses[member].left for member in self._members):
            raise _GivenUp

    def finish(self, error: Exception | None) -> None:
        """Take part in the exchanges that only other groups need, and in a last one.

        If a rank has died, it is the parent that raises here, and names that rank. Otherwise a rank
        that has failed by itself is to blame, and not those that it left waiting.
        """
        while self._made < self._parent.internal.exchanges:
            self._swap(None)
        hearsay = isinstance(error, PeerLostError) + isinstance(error, _GivenUp)
        troubles = self._swap(error and [hearsay, str(error)])
        found = [(*each, rank) for rank, each in zip(self._members, troubles, strict=True) if each]
        if found and (hearsay or not error):
            _, why, rank = min(found)
            raise PeerLostError(f"rank {rank} could not join the split: {why}", [rank]) from None

    def _swap(self, value: object) -> list[Any]:
        self._made += 1
        values = objects.exchange(self._parent, "split", value)
        return [values[rank] for rank in self._members]
