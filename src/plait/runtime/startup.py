"""`plait.init`: learn this process's place in the job, and join the others."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.bootstrap.launchers import ray
from plait.bootstrap.launchers.environment import launchers_place
from plait.bootstrap.rendezvous.store import Store
from plait.bootstrap.selection import meet
from plait.bootstrap.sockets import lacks_descriptors, out_of_descriptors
from plait.bootstrap.timeouts import as_seconds
from plait.errors import PeerLostError, PlaitError
from plait.runtime.communicator import Communicator
from plait.runtime.monitor import status_sockets, tracing
from plait.runtime.pools import connect
from plait.runtime.state import close_at_once
from plait.settings import read_settings

__all__ = ["init", "join", "launchers_place"]

_SPREAD_SECONDS = 1.0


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
    spans_jobs: bool = False,
) -> Communicator:
    """`init`, for a framework that names its groups and may make them of some ranks only.

    With `spans_jobs`, ranks of different jobs may meet in `store`.
    """
    settings = read_settings()
    if timeout is not None:
        settings = replace(settings, timeout=as_seconds(timeout))
    named = isinstance(store, str) and ray.context()
    if store is not None and not named and not (hasattr(store, "get") and hasattr(store, "set")):
        raise TypeError(f"store must have the methods get and set, which {store!r} has not")
    rank, size = _place(rank, size)
    deadline = Deadline(settings.timeout, warns_as=rank)
    make = partial(Communicator, rank, settings=settings, name=name, job_ranks=job_ranks)
    with ForkSafeExitStack() as stack, _explaining(rank), tracing.opened(settings.trace):
        if size == 1:
            return make(connect(None, rank, size, settings, deadline, stack))
        stack.enter_context(status_sockets.starting(name, rank, size))
        rendezvous = meet(rank, size, store, settings, deadline, stack, spans_jobs)
        with rendezvous.sharing_failures():
            group = connect(rendezvous, rank, size, settings, deadline, stack)
        try:
            # No rank goes on while another may yet give up, and then be blamed for leaving.
            with rendezvous.sharing_failures():
                rendezvous.exchange(None)
        except PeerLostError as error:
            if rank and error.ranks == [0]:
                _spread_loss_of_first(partial(make, group))
            raise
        return make(group)


def _spread_loss_of_first(make: Callable[[], Communicator]) -> None:
    """Rank 0 may have let some ranks go on before it died. Only an engine can tell those."""
    with suppress(PlaitError, OSError):
        comm = make()
        try:
            comm.recv(bytearray(1), 0, async_op=True).wait(_SPREAD_SECONDS)
        finally:
            close_at_once(comm)


@contextmanager
def _explaining(rank: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not lacks_descriptors(error):
            raise
        raise out_of_descriptors(rank) from None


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
