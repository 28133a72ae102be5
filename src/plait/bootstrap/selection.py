"""The choice of a rendezvous, from what the launcher and the program provide."""

import os
from contextlib import ExitStack
from datetime import timedelta
from importlib import import_module
from typing import Any

from plait.bootstrap import root_address, tls
from plait.bootstrap.auth.challenge import Member
from plait.bootstrap.auth.credentials import Credentials
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.launchers import _compat, ancestors, environment, ray
from plait.bootstrap.launchers.environment import HYDRA, OPEN_MPI, PMIX, SRUN
from plait.bootstrap.rendezvous.direct import meet_at
from plait.bootstrap.rendezvous.star import StarRendezvous
from plait.bootstrap.rendezvous.store import Store, StoreTask, failure, host_of
from plait.bootstrap.root_address import RootAddress
from plait.settings import Settings


def meet(
    rank: int,
    size: int,
    store: Store | str | None,
    settings: Settings,
    deadline: Deadline,
    stack: ExitStack,
    spans_jobs: bool = False,
) -> StarRendezvous:
    """With `spans_jobs`, the ranks may have been launched apart, so no launcher counts."""
    host = os.environ.get("MASTER_ADDR", "").strip().removeprefix("[").removesuffix("]")
    local = None if spans_jobs else environment.all_local(rank, size)
    member = Member(
        rank,
        size,
        Credentials(settings, environment.launchers_secret()),
        environment.identity(rank, size, settings, spans_jobs),
        is_confined=not rank and local is not None and ancestors.shares_launchers_network(local),
        stance=tls.stance(settings),
    )
    if isinstance(store, str):
        store = ray.RayStore(store, size)
    world = environment.torch_world()
    if store is None and world and (world.rank(), world.size()) == (rank, size):
        # PyTorch's store is already on MASTER_PORT.
        store = _compat.torch_default_store()
    if store is None and host and (port := _master_port()):
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            where = root_address.named(host, port, rank, local, member.is_confined, deadline)
            return meet_at(where, member, settings, deadline, stack)
        store = _agents_store(host, port, rank, deadline)
    if store is None and (found := _from_launcher(member, settings, deadline)):
        where, secret = found
        if secret:
            member = member._replace(credentials=Credentials(settings, secret))
        return meet_at(where, member, settings, deadline, stack)
    if is_unnamed := store is None and bool(ray.context()):
        store = ray.RayStore(None, size)
    if store is None:
        raise ValueError(
            f"{size} ranks need a place to meet: start them with `plait run`, torchrun, mpirun, "
            "srun or Ray, set MASTER_ADDR and MASTER_PORT, or pass store="
        )
    from plait.bootstrap.rendezvous.through_store import meet_through

    rendezvous = meet_through(store, host_of(store) or host, member, settings, deadline, stack)
    if is_unnamed:
        with rendezvous.sharing_failures():
            ray.refuse_if_ambiguous(rendezvous, rank, size)
    return rendezvous


def _from_launcher(
    member: Member, settings: Settings, deadline: Deadline
) -> tuple[RootAddress, str] | None:
    """With the secret that it has passed on, if any. It serves only the ranks that it started."""
    rank, size = member.rank, member.size
    started = environment.started(rank, size)
    if PMIX in started or (OPEN_MPI in started and PMIX.rank in os.environ):
        from plait.bootstrap.launchers import mpirun

        return mpirun.through_pmix(rank, size, settings, deadline)
    # srun may offer PMI too, but to one client only, which must be left to MPI.
    sruns_own = SRUN in started and HYDRA.local_size not in os.environ
    if HYDRA in started and "PMI_FD" in os.environ and not sruns_own:
        from plait.bootstrap.launchers import mpirun

        return mpirun.through_pmi(rank, size, settings, deadline)
    if SRUN in started and "SLURM_STEP_NODELIST" in os.environ:
        from plait.bootstrap.launchers import slurm

        return slurm.find_root(rank, size, settings.ports, deadline), ""
    return None


def _agents_store(host: str, port: int, rank: int, deadline: Deadline) -> Store:
    """torchrun's own store is on MASTER_PORT, and outlives the ranks that it restarts.

    Join requests tell one start-up from the next. The agents' counts of restarts may differ.
    """
    stores = import_module("torch.distributed")

    def connect(_: object) -> Any:
        try:
            return stores.TCPStore(host, port, timeout=timedelta(seconds=deadline.left()))
        except RuntimeError as error:
            raise failure(rank, error) from error

    store: Store = StoreTask(None, rank, connect).result(
        deadline, f"'s store at {host} port {port}"
    )
    return store


def _master_port() -> int | None:
    if (port := environment.number("MASTER_PORT")) is not None and not 0 < port < 1 << 16:
        raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {port}")
    return port
