"""Where rank 0 listens, and by which address ranks on other hosts find it."""

import os
import time

import pytest

import plait
from plait.bootstrap.root_address import EVERYWHERE
from testbed import hosts
from tests.multiprocess.bootstrap.test_startup import FolderStore, failed_start
from tests.support import job
from tests.support.network import note_binds
from tests.support.programs import RANK, add_docker0

ipv6 = pytest.mark.skipif(not hosts.HAS_IPV6, reason="this machine has no IPv6")


def listening(rank, folder=None):
    """The addresses that start-up listens on."""
    bound = note_binds()
    if folder:
        del os.environ["MASTER_ADDR"]
    comm = plait.init(store=folder and FolderStore(folder))
    assert comm.all_reduce(1) == comm.size
    return {host for host, _ in bound}


def named_hosts(cluster, folder, *names):
    """As on Debian, each takes its own name for 127.0.1.1."""
    for name in names:
        (folder / name).touch()
    places = [cluster.container(name, mounts={"/etc/hosts": folder / name}) for name in names]
    for own in names:
        rows = zip(names, places, strict=True)
        lines = (
            f"{'127.0.1.1' if name == own else place.address()} {name}\n" for name, place in rows
        )
        (folder / own).write_text("".join(lines))
    add_docker0(*places)
    return places


@pytest.mark.parametrize(
    "address", ["10.77.0.1", "a", "0.0.0.0", pytest.param("[FD77:1:0::1]", marks=ipv6)]
)
def test_a_job_on_one_host_listens_on_loopback_only(cluster, programs, tmp_path, address):
    (host,) = named_hosts(cluster, tmp_path, "a")
    rank = 'RANK=$0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 PLAIT_TRANSPORT=tcp "$@"'
    launcher = ["sh", "-c", f"sh -c '{rank}' 1 \"$@\" & sh -c '{rank}' 0 \"$@\"; wait", "sh"]
    where = {"MASTER_ADDR": address, "MASTER_PORT": "29500"}
    assert programs.run(host, *launcher, *RANK, "init", "inside", **where).count("done 2/2") == 2


def test_containers_with_networks_of_their_own_meet_though_all_are_local(cluster):
    places = [cluster.container(), cluster.container()]
    bound = job.run(2, listening, init=False, places=places, env={"LOCAL_WORLD_SIZE": "2"})
    assert bound == [{place.address()} for place in places]


def test_a_rank_that_is_wrongly_called_local_says_so(cluster):
    env = {"LOCAL_WORLD_SIZE": "2", "PLAIT_TIMEOUT": "0.3"}
    error = job.run(
        2, failed_start, 0, init=False, places=[cluster.host(), cluster.host()], env=env
    )[1]
    assert "LOCAL_WORLD_SIZE says that all ranks share a host" in str(error)


def test_a_name_that_is_loopback_on_its_own_host(cluster, tmp_path):
    a, b = named_hosts(cluster, tmp_path, "a", "b")
    bound = job.run(3, listening, init=False, places=[a, a, b], env={"MASTER_ADDR": "a"})
    assert [each - {""} for each in bound] == [{a.address()}, {a.address()}, {b.address()}]


@ipv6
@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_ipv6_between_hosts(cluster, form):
    places = [cluster.host(), cluster.host()]
    env = {"MASTER_ADDR": form.format(places[0].address(version=6))}
    bound = job.run(2, listening, init=False, places=places, env=env)
    assert bound == [{place.address(version=6)} for place in places]


def test_a_store_without_an_address_is_not_misled_by_docker0(cluster, tmp_path):
    a, b = cluster.host(), cluster.host()
    add_docker0(a, b)
    a.configure("ip route add default dev docker0")
    b.configure(
        "ip address del 172.17.0.1/16 dev docker0", "ip address add 172.17.0.2/16 dev docker0"
    )
    bound = job.run(3, listening, tmp_path, init=False, places=[a, b, a])
    assert bound == [{EVERYWHERE, a.address()}, {b.address()}, {a.address()}]


def named_late(rank, table, entry):
    if rank:
        time.sleep(0.5)
        table.write_text(entry)
    return plait.init().all_reduce(1)


def test_rank_0_waits_for_its_own_name(cluster, tmp_path):
    (table := tmp_path / "hosts").touch()
    places = [cluster.container(mounts={"/etc/hosts": table}) for _ in range(2)]
    arguments = (job.together(2, named_late), table, f"{places[0].address()} pod-0\n")
    assert job.run(2, *arguments, init=False, places=places, env={"MASTER_ADDR": "pod-0"}) == [2, 2]


@pytest.mark.parametrize("address", ["10.77.0.99", "a..b"])
def test_an_address_that_rank_0_cannot_use_is_named(cluster, address):
    env = {"MASTER_ADDR": address}
    error = job.run(2, failed_start, 1, init=False, places=[cluster.host()] * 2, env=env)[0]
    assert f"rank 0 cannot use MASTER_ADDR={address}" in str(error)
