"""What Python keeps for a communicator. It is Plait's own, and may change in any release.

Only calls in flight refer back to the communicator, so it closes as soon as the program drops it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from plait import _native
from plait.bootstrap.macs import mac
from plait.bootstrap.transports.endpoints import PeerEndpoint
from plait.runtime.object_macs import ObjectMacs
from plait.runtime.planning import Planning
from plait.runtime.pools import Group
from plait.runtime.retained_parents import RetainedParents, is_kept
from plait.settings import Settings

if TYPE_CHECKING:
    from plait.gpu.executor.calls import Executor


class Told(NamedTuple):
    """The latest failure elsewhere that a communicator's peers have been told of."""

    cause: object
    when: float
    names_members: bool


class State:
    def __init__(
        self,
        name: str,
        rank: int,
        job_ranks: list[int],
        epoch: int,
        group: Group,
        settings: Settings,
    ) -> None:
        self.name, self.rank, self.job_ranks, self.epoch = name, rank, job_ranks, epoch
        self.settings, self.pool = settings, group.pool
        self.pool_ranks = tuple(member[0] for member in group.members)
        self.topology, self.local_ranks, timings = self.pool.placement(self.pool_ranks)
        self.planning = Planning(name, rank, self.topology, settings, timings)

        self.object_macs: ObjectMacs | None = None
        if len(self.topology.members) > 1:
            key = mac(self.pool.connections.key, b"communicator", b"%d %d %d" % group.members[0])
            self.object_macs = ObjectMacs(key)
        self.retained_parents = RetainedParents(close_at_once)
        self.is_shrunk = False
        self.told: Told | None = None
        self.unfinished: set[Any] = set()  # Calls that Python is finishing. Closing waits for them.
        self.gpu: Executor | None = None  # From the first call on a GPU's arrays.
        self.gpu_lock = threading.Lock()  # Two threads may each make such a first call.

    @property
    def endpoints(self) -> list[PeerEndpoint]:
        """What start-up found out about each rank."""
        return [self.pool.connections.endpoints[each] for each in self.pool_ranks]

    @property
    def processes(self) -> list[str]:
        """A name for each rank's process, which is the same in all pools."""
        return [self.pool.connections.processes[each] for each in self.pool_ranks]


class BaseCommunicator(_native.Communicator):
    """A communicator as the modules below `Communicator` see it: native calls, and state."""

    internal: State


Comm = TypeVar("Comm", bound=BaseCommunicator)

# Makes a communicator of some of a parent's ranks, given its name, those ranks and their group.
Derive = Callable[[str, list[int], Group], Comm]


def close_at_once(comm: BaseCommunicator) -> None:
    """Without finishing what it owes. Its peers take this rank for lost."""
    if not is_kept(comm):
        _native.Closing(comm).close()
        if comm.internal.gpu:
            comm.internal.gpu.release()
        comm.internal.retained_parents.release()
