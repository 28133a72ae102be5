"""A group apart from its operations: its communicator, timeout and end."""

import logging
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from torch.distributed.constants import default_pg_timeout

from plait import Communicator
from plait.integrations.torch import _compat, threads
from plait.integrations.torch.names import NAME
from plait.integrations.torch.untraced import untraced
from plait.integrations.torch.work import seconds
from plait.runtime import adapters
from plait.settings import read_settings


class Request(NamedTuple):
    """This rank's place in a new group."""

    store: Any
    rank: int
    size: int
    timeout: timedelta | None = None  # None for the default.
    name: str = ""  # PyTorch's.
    members: Sequence[int] = ()  # Their ranks in the job, unless the group is the whole job.
    spans_jobs: bool = False  # Whether its ranks may have been launched apart.


def read_request(given: Any, options: object) -> Request:
    """From what PyTorch gives a backend. It passes its default timeout as if that were chosen."""
    timeouts = (given.timeout, _compat.timeout_of(options))
    timeout = next((each for each in timeouts if each not in (None, default_pg_timeout)), None)
    place = (given.group_rank, given.group_size)
    return Request(given.store, *place, timeout, given.group_id, given.global_ranks_in_group)


@untraced
class Base:
    """A subclass also inherits from PyTorch's `Backend` or `ProcessGroup`, after this class."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.rank, request.size)  # type: ignore[call-arg]
        if request.timeout is not None:
            self._timeout = seconds(request.timeout) or float("inf")
        elif os.environ.get("PLAIT_TIMEOUT", "").strip():
            self._timeout = read_settings().timeout
        else:
            self._timeout = default_pg_timeout.total_seconds()
        self._request, members = request, list(request.members)
        name = f"group {request.name}" if members else "world"
        place = (request.rank, request.size)
        self._comm = adapters.join(
            *place, request.store, self._timeout, name, members, request.spans_jobs
        )
        # With PyTorch's other backends, ranks need only agree on the number of elements.
        adapters.ignore_shapes(self._comm)

    def getBackendName(self) -> str:
        return NAME

    @property
    def communicator(self) -> Communicator:
        return self._comm

    @property
    def timeout(self) -> timedelta:
        """Zero for none."""
        return timedelta(seconds=0 if self._timeout == float("inf") else self._timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout) or float("inf")
        adapters.set_timeout(self._comm, self._timeout)

    def count_collectives(self) -> int:
        return adapters.count_collectives(self._comm)

    def compile_kernels(
        self, dtype: Any = "float32", op: str = "sum", *, precision: str | None = None
    ) -> None:
        """As `Communicator.compile_kernels`. It is Plait's own, and no method of PyTorch's."""
        self._comm.compile_kernels(dtype, op, precision=precision)

    def shutdown(self) -> None:
        # Raising would stop PyTorch halfway through its groups, unable to start new ones.
        log = partial(logging.getLogger(__name__).error, "A call left pending has failed: %s")
        adapters.close_or_fail(self._comm, log)
        threads.dismiss()

    def abort(self) -> None:
        self._comm.abort()
        self.shutdown()  # PyTorch forgets a group that it has aborted, and never shuts it down.

    def _request_part(
        self, store: Any, ranks: Sequence[int], timeout: timedelta, name: str
    ) -> Request | None:
        """For the group of some of this one's ranks, in their order. None on any other rank."""
        everyone = self._request.members or range(self._comm.size)
        if len({*ranks} & {*range(len(everyone))}) != len(ranks) or not ranks:
            raise ValueError(
                f"a split takes different ranks from 0 to {len(everyone) - 1}, not {list(ranks)}"
            )
        if self._comm.rank not in ranks:
            return None
        members = [everyone[rank] for rank in ranks]
        place = (ranks.index(self._comm.rank), len(ranks))
        return Request(store, *place, timeout, name, members, self._request.spans_jobs)
