"""What launchers tell a rank: its place, whether its peers are on its host, and which job it is."""

import os
import re
import socket
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from plait.bootstrap import sockets
from plait.bootstrap.launchers import ancestors, ray
from plait.bootstrap.macs import mac
from plait.settings import Settings

# Variables that name a job, with their values. A rank may lack some that its peers have.
Identity = dict[str, str]

_LONGEST_NAME = 64


class Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    local_size: str = ""

    def place(self) -> tuple[int | None, int | None]:
        size = number(self.size)
        return None if size is None else number(self.rank), size

    def has_started(self, rank: int, size: int) -> bool:
        return self.place() in ((rank, size), (None, size))

    def is_on_one_host(self, size: int) -> bool:
        return os.environ.get(self.local_size) == str(size)

    def __str__(self) -> str:
        names = (name for name in (self.rank, self.size) if os.environ.get(name))
        return " and ".join(f"{name}={os.environ[name]}" for name in names)


TORCHRUN = Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
OPEN_MPI = Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
HYDRA = Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
SRUN = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")
_MVAPICH = Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_JSRUN = Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE")


class _Flux(Launcher):
    """It counts the job's hosts, and not a host's ranks."""

    def is_on_one_host(self, size: int) -> bool:
        return os.environ.get(self.local_size) == "1"


class _Pmix(Launcher):
    """Such as prterun, which tells the size only to a client that asks."""

    def place(self) -> tuple[int | None, int | None]:
        if (rank := number(self.rank)) is None:
            return None, None
        from plait.bootstrap.launchers import pmix

        return rank, pmix.sizes().job

    def has_started(self, rank: int, size: int) -> bool:
        """It is not asked, since the program may have been told its place in another way."""
        return number(self.rank) == rank

    def is_on_one_host(self, size: int) -> bool:
        from plait.bootstrap.launchers import pmix

        with suppress(ValueError):
            return launchers()[0] is self and pmix.sizes() == (size, size)
        return False


_FLUX = _Flux("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_NNODES")
PMIX = _Pmix("PMIX_RANK", "PMIX_NAMESPACE", "PMIX_RANK")

# A process that has one of these is no world of one, although nothing says what it is.
_RANKS_ALONE = ("PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE")


def launchers() -> list[Launcher]:
    """Those whose variables this process has, the innermost first."""
    if ray.in_worker():
        return [TORCHRUN] * (number(TORCHRUN.size) is not None)
    known = (TORCHRUN, OPEN_MPI, HYDRA, _MVAPICH, _JSRUN, _FLUX, SRUN)
    found = [launcher for launcher in known if number(launcher.size) is not None]
    if (rank := number(PMIX.rank)) is not None and not any(
        each != TORCHRUN and number(each.rank) == rank and _depth(each) <= _depth(PMIX)
        for each in found
    ):
        found.append(PMIX)
    return sorted(found, key=_depth) if found[1:] else found


def _depth(launcher: Launcher) -> int:
    return ancestors.inherited_through(launcher.rank, launcher.size)


def launchers_place(*preferred: tuple[str, str]) -> tuple[int | None, int | None]:
    """Rank and size, as far as they are known. `preferred` are a framework's own variables."""
    for names in preferred:
        if (place := Launcher(*names).place())[1] is not None:
            return place
    if found := launchers():
        return _unless_group_is_larger(found[0], *_reconcile(*found))
    if group := _frameworks_place():
        return group
    if "PMI_PORT" in os.environ and "PMI_ID" in os.environ:
        raise ValueError("mpirun's option -pmi-port hides the rank and the size: leave it out")
    if ray.in_worker():
        return number("RANK"), None
    for name in _RANKS_ALONE:
        if number(name) is not None:
            raise ValueError(
                f"{name} shows that a launcher has started this process, but not among how many: "
                "set RANK and WORLD_SIZE, or pass rank= and size="
            )
    return number("RANK"), None


def _frameworks_place() -> tuple[int, int] | None:
    world = torch_world()
    return (world.rank(), world.size()) if world else ray.train_place()


def _unless_group_is_larger(
    launcher: Launcher, rank: int | None, size: int | None
) -> tuple[int | None, int | None]:
    """A launcher's process may spawn the ranks, which then all have its variables."""
    group = _frameworks_place()
    if group is None or size is None or group[1] <= size:
        return rank, size
    if size == 1:
        return group
    raise ValueError(
        f"the environment has {launcher}, but the framework's group has {group[1]} ranks: "
        "pass rank= and size="
    )


def _contradiction(inner: Launcher, other: object) -> ValueError:
    return ValueError(
        f"the environment has {inner}, but also {other}. Unset those that do not describe "
        "this process, or pass rank= and size="
    )


def _reconcile(inner: Launcher, *outer: Launcher) -> tuple[int | None, int | None]:
    rank, size = inner.place()
    for other in outer:
        if size == 1 and _may_be_stale(inner, other) and other.place()[1] != 1:
            raise _contradiction(inner, other)
        if rank is None and other.place()[1] == size:
            rank = other.place()[0]
    if size == 1 and inner == TORCHRUN and not (_is_torchruns() or ray.in_worker()):
        for name in filter(number, _RANKS_ALONE):
            raise _contradiction(inner, f"{name}={number(name)}")
    return rank, size


def _may_be_stale(inner: Launcher, outer: Launcher) -> bool:
    """Container hooks and batch scripts leave RANK and WORLD_SIZE behind, right or wrong.

    So do programs that give them defaults. They count if torchrun or `plait run` has set them.
    """
    return not _is_torchruns() if inner == TORCHRUN else outer == TORCHRUN


def _is_torchruns() -> bool:
    return "ROLE_RANK" in os.environ


def started(rank: int, size: int) -> list[Launcher]:
    """Those that have started exactly these ranks, and numbered them so."""
    return [launcher for launcher in launchers() if launcher.has_started(rank, size)]


def all_local(rank: int, size: int) -> str | None:
    """The variable that says that all `size` ranks are on this host, if one does."""
    local = (launcher for launcher in started(rank, size) if launcher.is_on_one_host(size))
    return next((launcher.local_size for launcher in local), None)


def launchers_secret() -> str:
    """Open MPI gives each job a random key, and a Ray cluster may have a token."""
    if ray.context():
        return ray.token()
    # Sites set this by hand for other launchers, to values that anyone can guess.
    key = os.environ.get("OMPI_MCA_orte_precondition_transports", "")  # noqa: SIM112
    is_made = OPEN_MPI.size in os.environ and re.fullmatch("[0-9a-f]{16}-[0-9a-f]{16}", key)
    return key if is_made else ""


def identity(rank: int, size: int, settings: Settings, spans_jobs: bool = False) -> Identity:
    """A scheduler's job counts, and a launcher's if it has started all these ranks.

    With `spans_jobs`, neither does.
    """
    found = {"PLAIT_JOB_ID": settings.job_id}
    # The variables of Ray's workers are those of Ray's start.
    if not (settings.job_id or spans_jobs or ray.in_worker()):
        found |= {name: value for name, value in _job_variables(rank, size).items() if value}
    return {name: _shortened(value) for name, value in found.items()}


def _job_variables(rank: int, size: int) -> dict[str, str | None]:
    get, own = os.environ.get, started(rank, size)
    slurm_job = get("SLURM_JOB_ID_HET_GROUP_0") or get("SLURM_JOB_ID")
    found: dict[str, str | None] = {}
    # A rendezvous id is how a user of torchrun joins agents from several of a scheduler's jobs.
    if (run := get("TORCHELASTIC_RUN_ID", "none")) == "none":
        found |= {name: get(name) for name in ("PBS_JOBID", "LSB_JOBID")}
        found["SLURM_JOB_ID"] = slurm_job
    elif TORCHRUN in own:
        found["TORCHELASTIC_RUN_ID"] = run
    agents = number("GROUP_WORLD_SIZE") if TORCHRUN in own else None
    if SRUN in own or (agents and agents == number(SRUN.size)):
        found["Slurm's step"] = f"{slurm_job}.{get('SLURM_STEP_ID')}"
    if OPEN_MPI in own or PMIX in own:
        found["PMIX_NAMESPACE"] = get("PMIX_NAMESPACE")
    if _FLUX in own:
        found["FLUX_JOB_ID"] = get("FLUX_JOB_ID")
    if HYDRA in own and HYDRA.is_on_one_host(size):
        found["mpirun's process"] = _hydras_proxy()
    return found


def _hydras_proxy() -> str | None:
    """MPICH's mpirun gives its job no name, but all ranks of a host talk to one process."""
    with (
        suppress(OSError, ValueError, OverflowError),
        socket.fromfd(int(os.environ.get("PMI_FD", "")), socket.AF_UNIX, socket.SOCK_STREAM) as end,
    ):
        return str(sockets.credentials(end)[0] or "")  # Zero is one outside this container.
    return None


def _shortened(value: str) -> str:
    is_plain = len(value) <= _LONGEST_NAME and value.isascii() and value.isprintable()
    return value if is_plain else mac(b"", b"job", os.fsencode(value)).hex()[:16]


def difference(own: Identity, theirs: Identity) -> str | None:
    """Why rank 0, which has `theirs`, is of another job."""
    for name, value in own.items():
        if theirs.get(name, value) != value:
            return (
                f"rank 0 of another job is there: {name} is {theirs[name]!r} for it, and {value!r} "
                "here. Give each job its own port, or ranks that belong together one PLAIT_JOB_ID"
            )
    return None


def torch_world() -> Any:
    """PyTorch's default group, if the program has made one."""
    distributed = sys.modules.get("torch.distributed")
    world = getattr(getattr(distributed, "group", None), "WORLD", None)
    is_fake = distributed and world and distributed.get_backend() == "fake"  # It has no peers.
    return None if is_fake else world


def number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"{variable} must be a whole number, not {text!r}") from None
