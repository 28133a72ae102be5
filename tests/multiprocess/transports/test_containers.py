"""Ranks in separate containers of one machine."""

import os
import shutil
import signal

import numpy as np
import pytest

import plait
from plait.language.collectives import COLLECTIVES
from plait.runtime.survey import survey
from tests.multiprocess.calls.test_sizes import deny_process_vm_readv
from tests.multiprocess.cases import check_call
from tests.support import job

MIB = 1 << 20


def transports(comm):
    """To each rank, and "" to itself."""
    routes = survey(comm)["ranks"][comm.rank]["routes"]
    by_peer = {peer: route["transport"] for route in routes for peer in route["peers"]}
    return [by_peer.get(peer, "") for peer in range(comm.size)]


def conform(comm):
    for seed, collective in enumerate(3 * list(COLLECTIVES)):
        check_call(comm, seed, collective, None)
    assert (comm.all_reduce(np.ones(MIB)) == comm.size).all()
    with comm.split(0, key=comm.rank) as again:
        assert transports(again) == transports(comm)
    return transports(comm)


def everywhere(transport, size=3):
    return [[transport * (rank != peer) for peer in range(size)] for rank in range(size)]


def test_containers_on_one_network_share_memory(cluster):
    host = cluster.host()
    places = [cluster.container(network=host) for _ in range(3)]
    assert job.run(3, conform, places=places) == everywhere("shm")
    assert host.sent("lo") + host.sent() < MIB


def test_isolated_containers_use_tcp(cluster):
    places = [cluster.container() for _ in range(3)]
    assert job.run(3, conform, places=places) == everywhere("tcp")
    assert all(place.sent() > 8 * MIB for place in places)


def test_a_directory_joins_containers_wherever_they_mount_it(cluster, tmp_path):
    """One of the paths is too long for a socket's address."""
    shared, *paths = (tmp_path / name for name in ("shared", "a", "b", "c" * 200))
    for path in (shared, *paths):
        path.mkdir()
    places = [cluster.container(mounts={path: shared}) for path in paths]
    seen = job.run(3, conform, places=places, env=lambda r: {"PLAIT_SOCKET_DIR": str(paths[r])})
    assert seen == everywhere("shm")
    assert all(place.sent() < MIB for place in places)
    assert list(shared.iterdir()) == []


def test_a_directory_that_has_only_the_same_path_does_not(cluster, tmp_path):
    places = [cluster.container(), cluster.container(mounts={tmp_path: None}), cluster.container()]
    seen = job.run(3, conform, places=places, env={"PLAIT_SOCKET_DIR": str(tmp_path)})
    assert seen == [["", "tcp", "shm"], ["tcp", "", "tcp"], ["shm", "tcp", ""]]
    assert list(tmp_path.iterdir()) == []


def test_a_rank_between_two_that_cannot_reach_each_other(cluster, tmp_path):
    """Rank 1 has a network in common with rank 0, and a directory with rank 2."""
    first = cluster.container(mounts={tmp_path: None})
    places = [first, cluster.container(network=first), cluster.container()]
    seen = job.run(3, conform, places=places, env={"PLAIT_SOCKET_DIR": str(tmp_path)})
    assert seen == [["", "shm", "tcp"], ["shm", "", "tcp"], ["tcp", "tcp", ""]]


def killed(comm):
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(plait.PeerLostError, match="rank 1"):
        comm.all_reduce(np.ones(MIB))


def failed_start(rank, message):
    with pytest.raises(plait.PlaitError, match=message):
        plait.init()


def test_nothing_is_left_in_the_directory_after_a_failure(cluster, tmp_path):
    places, env = [cluster.container(), cluster.container()], {"PLAIT_SOCKET_DIR": str(tmp_path)}
    assert job.run(2, killed, places=places, env=env, may_die=[1])[0] is None
    assert list(tmp_path.iterdir()) == []

    def disagreeing(rank):
        return env | {"PLAIT_CHANNELS": str(rank + 1)}

    job.run(2, failed_start, "PLAIT_CHANNELS", init=False, places=places, env=disagreeing)
    assert list(tmp_path.iterdir()) == []


def test_forcing_shared_memory_on_isolated_containers_names_the_remedy(cluster):
    places = [cluster.container(), cluster.container()]
    job.run(2, failed_start, "PLAIT_SOCKET_DIR", init=False, places=places, env=job.SHM)


def long_loans(rank, filtered, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    job.pull_regardless()
    if rank in filtered:
        deny_process_vm_readv()
    comm = plait.init()
    x = np.arange(MIB)
    assert np.array_equal(comm.all_gather(x + rank * MIB), np.arange(2 * MIB))
    assert np.array_equal(comm.reduce_scatter(x), 2 * np.split(x, 2)[rank])
    return transports(comm)[1 - rank]


@pytest.mark.parametrize("cause", ["seccomp", "twins", "nested"])
def test_staging_serves_silently_where_a_container_denies_process_vm_readv(
    cluster, tmp_path, cause
):
    """Twins have the same process id. A host sees into its container, but not the reverse."""
    host = cluster.host()
    first, second = (cluster.container(network=host) for _ in range(2))
    places = {"seccomp": [first, first], "twins": [first, second], "nested": [first, host]}[cause]
    filtered, log = [0, 1] * (cause == "seccomp"), tmp_path / "log"
    seen = job.run(2, long_loans, filtered, log, init=False, places=places)
    assert seen[1] == "shm" and (seen[0] == "shm" or cause == "nested")
    assert log.read_text() == ""


def beyond_dev_shm(rank):
    assert shutil.disk_usage("/dev/shm").total == 64 * MIB
    with open("/dev/shm/ballast", "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, 64 * MIB)
    comm = plait.init()
    for x in (comm.empty(96 * MIB, np.uint8), np.empty(96 * MIB, np.uint8)):
        x.fill(rank + 1)
        comm.all_reduce(x)
        assert x.min() == x.max() == 3
    return transports(comm)


def test_a_small_and_full_dev_shm_does_not_matter(cluster):
    host = cluster.host()
    places = [cluster.container(network=host) for _ in range(2)]
    assert job.run(2, beyond_dev_shm, init=False, places=places) == everywhere("shm", 2)
