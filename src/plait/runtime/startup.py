"""`plait.init`: learn this process's place in the job, and join the others."""

import operator
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from numbers import Real

from plait.runtime.communicator import Communicator
from plait.runtime.handshake import connect
from plait.runtime.meeting import ray
from plait.runtime.meeting.launchers import launchers_place, meet
from plait.runtime.meeting.store import Store
from plait.runtime.settings import read_settings
from plait.runtime.sockets import Deadline

__all__ = ["init", "join", "launchers_place"]


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    store: Store | str | None = None,
    timeout: float | timedelta | None = None,
) -> Communicator:
    """Join the job, and return a communicator over all its ranks.

    Rank and size come from the launcher; without one, this is a world of one. Ranks meet through
    `store` if it is given, else at MASTER_ADDR and MASTER_PORT, else through the launcher. Under
    Ray, `store` may be a name that tells this group from others. `timeout` is how many seconds a
    call may make no progress, and `math.inf` means for ever.
    """
    return join(rank, size, store, timeout)


def join(
    rank: int | None,
    size: int | None,
    store: Store | str | None,
    timeout: float | timedelta | None,
    name: str = "world",
    job_ranks: list[int] | None = None,
) -> Communicator:
    """`init`, for a framework that names its groups and may make them of some ranks only."""
    settings = read_settings()
    if timeout is not None:
        settings = replace(settings, timeout=_seconds(timeout))
    named = isinstance(store, str) and ray.context()
    if store is not None and not named and not (hasattr(store, "get") and hasattr(store, "set")):
        raise TypeError(f"store must have the methods get and set, which {store!r} has not")
    rank, size = _place(rank, size)
    deadline = Deadline(settings.timeout)
    with ExitStack() as stack:
        rendezvous = meet(rank, size, store, settings, deadline, stack) if size > 1 else None
        wiring = connect(rendezvous, rank, size, settings, deadline, stack)
        return Communicator(rank, wiring, settings, name, job_ranks=job_ranks)


def _seconds(timeout: object) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, or math.inf for none, not {timeout}")
    return float(timeout)


def _place(rank: int | None, size: int | None) -> tuple[int, int]:
    if rank is None or size is None:
        found_rank, found_size = launchers_place()
        size = found_size if size is None else size
        rank = found_rank if rank is None else rank
    if size is None and not rank:
        size = 1
    if rank is None and size == 1:
        rank = 0
    if rank is None or size is None:
        missing = "rank= or set RANK" if rank is None else "size= or set WORLD_SIZE"
        raise ValueError(f"init needs both the rank and the size: pass {missing}")
    rank, size = operator.index(rank), operator.index(size)
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a world of size {size}")
    return rank, size
