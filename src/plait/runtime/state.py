"""What Python keeps for a communicator. It is Plait's own, and may change in any release.

Only calls in flight refer back to the communicator, so it closes as soon as the program drops it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from plait import _native
from plait.bootstrap.transports.handshake import Connections
from plait.runtime.object_macs import ObjectMacs
from plait.runtime.planning import Planning
from plait.runtime.retained_parents import RetainedParents, is_kept
from plait.settings import Settings

if TYPE_CHECKING:
    from plait.gpu.executor.calls import Executor


class State:
    def __init__(
        self,
        name: str,
        rank: int,
        job_ranks: list[int],
        epoch: int,
        connections: Connections,
        settings: Settings,
    ) -> None:
        self.name, self.rank, self.job_ranks, self.epoch = name, rank, job_ranks, epoch
        self.settings, self.topology = settings, connections.topology
        self.planning = Planning(name, rank, self.topology, settings, connections.timings)

        # What start-up found. The endpoints' descriptors have been closed since.
        self.endpoints, self.processes = connections.endpoints, connections.processes
        self.local_ranks = connections.neighbours
        self.host, self.secret = connections.host, connections.secret
        self.exchanges = connections.exchanges

        self.object_macs = ObjectMacs(connections.key if len(self.topology.members) > 1 else None)
        self.retained_parents = RetainedParents(close_at_once)
        self.is_shrunk = False
        self.unfinished: set[Any] = set()  # Calls that Python is finishing. Closing waits for them.
        self.gpu: Executor | None = None  # From the first call on a GPU's arrays.
        self.gpu_lock = threading.Lock()  # Two threads may each make such a first call.


class BaseCommunicator(_native.Communicator):
    """A communicator as the modules below `Communicator` see it: native calls, and state."""

    internal: State


Comm = TypeVar("Comm", bound=BaseCommunicator)

# Makes a communicator of some of a parent's ranks, given its name, those ranks and the connections.
Derive = Callable[[str, list[int], Connections], Comm]


def close_at_once(comm: BaseCommunicator) -> None:
    """Without finishing what it owes. Its peers take this rank for lost."""
    if not is_kept(comm):
        _native.Closing(comm).close()
        if comm.internal.gpu:
            comm.internal.gpu.release()
        comm.internal.retained_parents.release()
