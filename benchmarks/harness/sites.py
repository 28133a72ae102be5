"""The placements of two ranks, and each library's best set-up in each of them."""

import shlex
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field

from harness import peers
from harness.jobs import Job, Launcher, direct
from harness.layouts import Cluster, Place, placed

BARE, SHARING = "bare metal", "Docker, shared directory"
RANKS = 2


@dataclass
class Site:
    """Where the ranks are, where `mpiexec` is, and the variables that the libraries need."""

    places: list[Place] = field(default_factory=list)
    mpiexec: Place | None = None
    openmpi: dict[str, str] = field(default_factory=dict)
    plait: dict[str, str] = field(default_factory=dict)


def make_sites(cluster: Cluster, stack: ExitStack) -> dict[str, Site]:
    # In memory, because Open MPI maps files in it. The containers see it at `folder`.
    memory = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    mounts = {folder: memory}
    # Single copies need a PID namespace in common.
    mapped = {"OMPI_MCA_btl_sm_backing_directory": folder, "OMPI_MCA_smsc": "^cma"}
    # One `mpiexec` on the bridge starts both ranks, which saves them an SSH server each.
    remote = {"PMIX_MCA_ptl_base_remote_connections": "1", "PMIX_MCA_ptl_base_if_include": "br0"}
    by_tcp = remote | peers.over_tcp("eth0")
    single, host, ranks = cluster.container(), cluster.host(), range(RANKS)
    sites = {
        BARE: Site(),
        "one container": Site([single] * RANKS, single),
        "Singularity": Site(
            [cluster.container(network=host, mounts=mounts) for _ in ranks], host, mapped
        ),
        SHARING: Site(
            [cluster.container(mounts=mounts) for _ in ranks],
            cluster.switch,
            remote | mapped,
            {"PLAIT_SOCKET_DIR": folder},
        ),
        "Docker, isolated": Site([cluster.container() for _ in ranks], cluster.switch, by_tcp),
        "separate hosts": Site([cluster.host() for _ in ranks], cluster.switch, by_tcp),
    }
    # Open MPI 5.0 crashes if two ranks that share memory have the same process id, as the first
    # processes of two containers do. So one container uses some up.
    for name in ("Singularity", SHARING):
        waste = ["sh", "-c", "for _ in $(seq 200); do (:); done"]
        subprocess.run(sites[name].places[-1].prefix() + waste, check=True)
    return sites


def start(library: str, name: str, site: Site) -> Job:
    title = f"{library} ({name})"
    if library == "openmpi":
        return Job(title, RANKS, ["every", "mpi"], [_mpiexec(site)])
    launchers = placed(site.places, site.plait) if site.places else direct(RANKS)
    return Job(title, RANKS, ["every", library], launchers)


def _mpiexec(site: Site) -> Launcher:
    usual = peers.launcher("openmpi", RANKS, oversubscribed=False)
    if site.mpiexec is None:
        return usual
    *mpiexec, python = usual.command
    ways_in = [
        f'{rank}) exec {shlex.join(place.prefix())} "$@";;'
        for rank, place in enumerate(site.places)
    ]
    enter = ["sh", "-c", f"case $OMPI_COMM_WORLD_RANK in {' '.join(ways_in)} esac", "sh"]
    command = [*site.mpiexec.prefix(), *mpiexec, *(enter * (site.mpiexec not in site.places))]
    return Launcher([*command, python], usual.environment | site.openmpi)
