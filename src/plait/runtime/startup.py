"""`plait.init`: learn this process's place in the job, and join the others."""

import operator
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from importlib import import_module
from numbers import Real
from typing import Any

from plait.runtime.communicator import Communicator
from plait.runtime.handshake import connect
from plait.runtime.meeting.admission import Membership
from plait.runtime.meeting.star import StarRendezvous
from plait.runtime.meeting.store import Store, StoreRendezvous, host_of
from plait.runtime.meeting.venue import Venue
from plait.runtime.rendezvous import Rendezvous
from plait.runtime.settings import read_settings
from plait.runtime.sockets import Deadline

# The variables that give rank and size, by launcher. Under mpirun or srun the user provides the
# rendezvous, but a job must never mistake itself for many worlds of one.
_PLACES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    store: Store | None = None,
    timeout: float | timedelta | None = None,
) -> Communicator:
    """Join the job, and return a communicator over all its ranks.

    Rank and size come from the launcher; without one, this is a world of one. Ranks meet through
    `store` if it is given, else at MASTER_ADDR and MASTER_PORT. `timeout` is how many seconds a
    call may make no progress, and `math.inf` means for ever.
    """
    return join(rank, size, store, timeout)


def join(
    rank: int | None,
    size: int | None,
    store: Store | None,
    timeout: float | timedelta | None,
    name: str = "world",
    job_ranks: list[int] | None = None,
) -> Communicator:
    """`init`, for a framework that names its groups and may make them of some ranks only."""
    settings = read_settings()
    if timeout is not None:
        settings = replace(settings, timeout=_seconds(timeout))
    if store is not None and not (hasattr(store, "get") and hasattr(store, "set")):
        raise TypeError(f"store must have the methods get and set, which {store!r} has not")
    rank, size = _place(rank, size)
    deadline = Deadline(settings.timeout)
    with ExitStack() as stack:
        rendezvous = (
            _rendezvous(rank, size, store, settings.token, deadline, stack) if size > 1 else None
        )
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


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{variable} must be a whole number, not {text!r}") from None


def _torch_world() -> Any:
    """PyTorch's default group, if the program has made one."""
    distributed = sys.modules.get("torch.distributed")
    return getattr(getattr(distributed, "group", None), "WORLD", None)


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


def launchers_place(*preferred: tuple[str, str]) -> tuple[int | None, int | None]:
    """Rank and size, as far as they are known. `preferred` are a framework's own variables."""
    for rank_variable, size_variable in (*preferred, *_PLACES):
        if (size := _number(size_variable)) is not None:
            return _number(rank_variable), size
    if world := _torch_world():
        return world.rank(), world.size()
    return _number("RANK"), None


def _rendezvous(
    rank: int, size: int, store: Store | None, token: str, deadline: Deadline, stack: ExitStack
) -> Rendezvous:
    if store is None and (world := _torch_world()) and (world.rank(), world.size()) == (rank, size):
        # PyTorch's store is already on MASTER_PORT.
        store = sys.modules["torch.distributed.distributed_c10d"]._get_default_store()
    host, membership = os.environ.get("MASTER_ADDR", "").strip().strip("[]"), Membership(token)
    if store is not None:
        return StoreRendezvous(store, host or host_of(store), membership, rank, size, deadline)

    port = _number("MASTER_PORT")
    if not host or port is None:
        raise ValueError(
            f"{size} ranks need a place to meet: start them with `plait run` or torchrun, "
            "set MASTER_ADDR and MASTER_PORT, or pass store="
        )
    if not 0 < port < 1 << 16:
        raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {port}")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's own store is on MASTER_PORT, and outlives the ranks that it restarts.
        stores = import_module("torch.distributed")
        agent = stores.TCPStore(host, port, timeout=timedelta(seconds=deadline.left()))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return StoreRendezvous(
            stores.PrefixStore(attempt, agent), host, membership, rank, size, deadline
        )
    venue = Venue([host], [port], False, f"MASTER_ADDR={host} and MASTER_PORT={port}")
    return StarRendezvous(venue, membership, rank, size, deadline, stack)
