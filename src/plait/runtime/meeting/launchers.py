"""What launchers tell a rank, and the choice of a rendezvous from that."""

import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from importlib import import_module
from typing import Any, NamedTuple

from plait.runtime.deadline import Deadline
from plait.runtime.meeting import ray, venue
from plait.runtime.meeting.admission import Membership
from plait.runtime.meeting.arrival import meet_at
from plait.runtime.meeting.star import Star
from plait.runtime.meeting.store import Errand, Store, failure, host_of
from plait.runtime.meeting.venue import Venue
from plait.runtime.settings import Settings


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    local_size: str = ""

    def place(self) -> tuple[int | None, int | None]:
        size = _number(self.size)
        return None if size is None else _number(self.rank), size


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_HYDRA = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_SRUN = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")


def _launchers() -> list[_Launcher]:
    """Each may run inside those after it."""
    return [_TORCHRUN] if ray.in_worker() else [_TORCHRUN, _OPEN_MPI, _HYDRA, _SRUN]


def launchers_place(*preferred: tuple[str, str]) -> tuple[int | None, int | None]:
    """Rank and size, as far as they are known. `preferred` are a framework's own variables."""
    for launcher in (*(_Launcher(*names) for names in preferred), *_launchers()):
        if (place := launcher.place())[1] is not None:
            return place
    if world := _torch_world():
        return world.rank(), world.size()
    if "PMI_PORT" in os.environ and "PMI_ID" in os.environ:
        raise ValueError("mpirun's option -pmi-port hides the rank and the size: leave it out")
    return ray.train_place() or (_number("RANK"), None)


def meet(
    rank: int,
    size: int,
    store: Store | str | None,
    settings: Settings,
    deadline: Deadline,
    stack: ExitStack,
) -> Star:
    host = os.environ.get("MASTER_ADDR", "").strip().removeprefix("[").removesuffix("]")
    membership, silence = Membership(settings.token), settings.heartbeat_timeout
    if isinstance(store, str):
        store = ray.RayStore(store, size)
    if store is None and (world := _torch_world()) and (world.rank(), world.size()) == (rank, size):
        # PyTorch's store is already on MASTER_PORT.
        store = sys.modules["torch.distributed.distributed_c10d"]._get_default_store()
    if store is None and host and (port := _master_port()):
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            where = venue.named(host, port, rank, _all_local(size))
            return meet_at(where, membership, rank, size, deadline, silence, stack)
        store = _agents_store(host, port, rank, deadline)
    if store is None and (found := _from_launcher(rank, size, settings, deadline)):
        return meet_at(*found, rank, size, deadline, silence, stack)
    if store is None and ray.context():
        store = ray.RayStore(None, size)
    if store is None:
        raise ValueError(
            f"{size} ranks need a place to meet: start them with `plait run`, torchrun, mpirun, "
            "srun or Ray, set MASTER_ADDR and MASTER_PORT, or pass store="
        )
    from plait.runtime.meeting.invitation import meet_through

    return meet_through(store, host_of(store) or host, rank, size, settings, deadline, stack)


def _from_launcher(
    rank: int, size: int, settings: Settings, deadline: Deadline
) -> tuple[Venue, Membership] | None:
    """A launcher can bring together only the ranks that it started, as it numbered them."""
    started = [launcher for launcher in _launchers() if launcher.place() == (rank, size)]
    if _OPEN_MPI in started and "PMIX_RANK" in os.environ:
        from plait.runtime.meeting import mpirun

        return mpirun.through_pmix(rank, size, settings, deadline)
    # srun may offer PMI too, but to one client only, which must be left to MPI.
    sruns_own = _SRUN in started and _HYDRA.local_size not in os.environ
    if _HYDRA in started and "PMI_FD" in os.environ and not sruns_own:
        from plait.runtime.meeting import mpirun

        return mpirun.through_pmi(rank, size, settings, deadline)
    if _SRUN in started and "SLURM_STEP_NODELIST" in os.environ:
        from plait.runtime.meeting import slurm

        return slurm.meet(rank, size, settings, deadline)
    return None


def _all_local(size: int) -> str | None:
    """The variable that says that all `size` ranks are on this host, if one does."""
    for launcher in _launchers():
        if _number(launcher.size) == size and os.environ.get(launcher.local_size) == str(size):
            return launcher.local_size
    return None


def _agents_store(host: str, port: int, rank: int, deadline: Deadline) -> Store:
    """torchrun's own store is on MASTER_PORT, and outlives the ranks that it restarts."""
    stores = import_module("torch.distributed")

    def connect(_: object) -> Any:
        try:
            return stores.TCPStore(host, port, timeout=timedelta(seconds=deadline.left()))
        except RuntimeError as error:
            raise failure(rank, error) from error

    agent = Errand(None, rank, connect).result(deadline, f"'s store at {host} port {port}")
    store: Store = stores.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), agent)
    return store


def _torch_world() -> Any:
    """PyTorch's default group, if the program has made one."""
    distributed = sys.modules.get("torch.distributed")
    return getattr(getattr(distributed, "group", None), "WORLD", None)


def _master_port() -> int | None:
    if (port := _number("MASTER_PORT")) is not None and not 0 < port < 1 << 16:
        raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {port}")
    return port


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{variable} must be a whole number, not {text!r}") from None
