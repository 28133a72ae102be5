"""Jobs on several hosts, each of which is a network namespace."""

import ipaddress
import os
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.language.collectives import COLLECTIVES
from plait.runtime import adapters
from plait.runtime.survey import survey
from testbed import hosts
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.cases import check_call
from tests.support import job
from tests.support.network import note_binds

MIB = 1 << 20


def host_numbers(comm):
    return [rank["host"] for rank in survey(comm)["ranks"]]


def conform(comm, version):
    if version == 4:
        every_algorithm(comm, "IPv4", 2)
    else:  # Once ranks are connected, the kind of address makes no difference.
        for seed, collective in enumerate(COLLECTIVES):
            check_call(comm, seed, collective, None)
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    x, out = np.full(100_000, comm.rank), np.empty(100_000, int)
    comm.sendrecv(x, right, out, left)
    assert (out == left).all()
    with comm.split(comm.rank % 2) as half:
        assert half.all_gather(comm.rank).tolist() == list(range(comm.rank % 2, comm.size, 2))
    return host_numbers(comm), comm.local_rank, comm.local_size


@pytest.mark.parametrize("version", [4, 6])
def test_random_calls_across_unequal_hosts(cluster, version):
    if version == 6 and not hosts.HAS_IPV6:
        pytest.skip("this kernel has no IPv6")
    a, b, c = (cluster.host() for _ in range(3))
    for host in (a, b, c):
        host.configure(f"ip -{10 - version} address flush dev eth0 scope global")
    env = {"MASTER_ADDR": a.address(version=version)}
    seen = job.run(5, conform, version, places=[a, b, a, c, a], env=env, deadline=120)
    assert [each[0] for each in seen] == [[0, 1, 0, 2, 0]] * 5
    assert [each[1:] for each in seen] == [(0, 3), (0, 1), (1, 3), (0, 1), (2, 3)]


def sum_up(comm, nbytes):
    x = np.arange(nbytes // 8)
    assert np.array_equal(comm.all_reduce(x * (comm.rank + 1)), x * sum(range(comm.size + 1)))
    return socket.gethostname(), host_numbers(comm)


def test_two_hosts_with_one_name_are_two(cluster):
    places = [cluster.host("localhost"), cluster.host("localhost")]
    assert job.run(2, sum_up, MIB, places=places) == [("localhost", [0, 1])] * 2
    assert all(host.sent() > MIB for host in places)


def test_one_host_with_two_names_is_one(cluster):
    host = cluster.host("this")
    places = [host, cluster.container("that", network=host)]
    assert job.run(2, sum_up, MIB, places=places) == [("this", [0, 0]), ("that", [0, 0])]
    assert host.sent("lo") < MIB // 8


def test_a_docker0_with_the_same_subnet_on_both_hosts_is_not_used(cluster):
    places = [cluster.host(interfaces=2) for _ in range(2)]
    for host in places:  # It comes first, and has the default route.
        host.configure(
            "ip link set eth0 down",
            "ip address flush dev eth0",
            "ip link set eth0 name docker0",
            "ip address add 172.17.0.1/16 dev docker0",
            "ip link set docker0 up",
            "ip route add default dev docker0",
        )
    job.run(2, sum_up, MIB, places=places, env={"MASTER_ADDR": places[0].address(1)})
    assert all(host.sent("eth1") > MIB > 8 * host.sent("docker0") for host in places)


@pytest.mark.parametrize(
    ("meeting", "names", "shares"),
    [(1, "", [0, 1, 0]), (0, "eth2", [0, 0, 1]), (0, "eth1,eth2", [0, 0.5, 0.5])],
)
def test_traffic_takes_the_named_interfaces_or_that_of_the_rendezvous(
    cluster, meeting, names, shares
):
    places = [cluster.host(interfaces=3) for _ in range(2)]
    env = {"MASTER_ADDR": places[0].address(meeting), "PLAIT_INTERFACE": names}
    job.run(2, sum_up, 16 * MIB, places=places, env=env)
    for host in places:
        sent = [host.sent(f"eth{index}") / (16 * MIB) for index in range(3)]
        assert sent == pytest.approx(shares, abs=0.1)


def refused(rank):
    with pytest.raises(plait.PlaitError, match=r"rank 1 .* PLAIT_INTERFACE .*'eth1'.* eth0 \("):
        plait.init()


def test_every_rank_hears_of_an_interface_that_one_host_lacks(cluster):
    places = [cluster.host(interfaces=2), cluster.host()]
    job.run(2, refused, init=False, places=places, env={"PLAIT_INTERFACE": "eth1"})


def listening():
    """The addresses that anything in this network namespace listens on."""
    for table in filter(Path.exists, [Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6")]):
        for _, local, _, state, *_ in map(str.split, table.read_text().splitlines()[1:]):
            if state == "0A":
                words = np.frombuffer(bytes.fromhex(local.split(":")[0]), ">u4")
                yield str(ipaddress.ip_address(words.astype("=u4").tobytes()))


def addresses_bound(rank):
    """The table shows what is still open, and the hook what start-up has closed again."""
    hosts.go_on_in_a_child()  # LOCAL_WORLD_SIZE counts only from a parent on the same network.
    bound = note_binds()
    comm = plait.init()
    assert comm.split(0).all_reduce(1) == comm.all_reduce(1) == comm.size
    found = {*listening(), *(host for host, _ in bound)}
    comm.barrier()
    return found


@pytest.mark.parametrize("meeting", ["loopback", "outside"])
def test_a_job_on_one_host_listens_on_no_outside_address(cluster, transport, meeting):
    host = cluster.host()
    launcher = {"MASTER_ADDR": host.address(), "LOCAL_WORLD_SIZE": "3"}

    def env(rank):
        settings = transport(rank) if callable(transport) else transport
        return settings | (launcher if meeting == "outside" else {})

    found = set().union(*job.run(3, addresses_bound, init=False, places=[host] * 3, env=env))
    assert found and all(ipaddress.ip_address(address).is_loopback for address in found), found


def one_is_killed(comm, ready):
    comm.barrier()
    ready.wait()
    if comm.rank == 3:
        job.until_waiting(comm, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(plait.PeerLostError) as caught:
        comm.all_reduce(np.ones(MIB))
    return list(caught.value.ranks)


def test_every_host_learns_which_rank_has_died(cluster):
    a, b, c = (cluster.host() for _ in range(3))
    seen = job.run(5, one_is_killed, job.muster(5), places=[a, a, b, b, c], may_die=[3])
    assert seen == [[3], [3], [3], job.DIED, [3]]


def cut_off(rank, switch, port, ready):
    comm = plait.init()
    comm.all_reduce(np.ones(MIB))
    ready.wait()
    if rank == 1:
        switch.configure(f"ip link set {port} nomaster")
    ready.wait()
    adapters.set_timeout(comm, 1)
    with pytest.raises(plait.StallError) as caught:
        comm.all_reduce(np.ones(MIB))
    return list(caught.value.ranks)


def test_a_network_that_goes_silent_ends_in_a_stall(cluster):
    places = [cluster.host(), cluster.host()]
    port = f"port{places[1].number}-0"
    named = job.run(2, cut_off, cluster.switch, port, job.muster(2), init=False, places=places)
    assert named == [[1], [0]]


def many_ranks(comm):
    ranks, size = np.arange(comm.size), comm.size
    for block in (1, 1001):
        blocks = np.arange(size * block).reshape(size, block)
        x, total = blocks + 10**6 * comm.rank, size * blocks + 10**6 * ranks.sum()
        column = blocks[0] + 10**6 * ranks[:, None]
        results = {
            "all_reduce": (comm.all_reduce(x.copy()), total),
            "reduce": (comm.reduce(x.copy(), 21), total if comm.rank == 21 else None),
            "broadcast": (comm.broadcast(x.copy(), 42), blocks + 42 * 10**6),
            "all_gather": (comm.all_gather(x[:1]), column),
            "gather": (comm.gather(x[:1], 63), column if comm.rank == 63 else None),
            "reduce_scatter": (comm.reduce_scatter(x)[0], total[comm.rank]),
            "scatter": (comm.scatter(x, out=np.empty_like(x[:1]))[0], blocks[comm.rank]),
            "all_to_all": (comm.all_to_all(x), column + comm.rank * block),
        }
        assert set(results) == set(COLLECTIVES)
        for collective, (result, expected) in results.items():
            assert np.array_equal(result, expected), f"{collective} in blocks of {block}"
    return comm.local_rank, comm.local_size


@pytest.mark.slow
@pytest.mark.long
def test_64_ranks_on_8_hosts(cluster):
    places = [host for host in [cluster.host() for _ in range(8)] for _ in range(8)]
    seen = job.run(64, many_ranks, places=places, deadline=280)
    assert seen == [(rank % 8, 8) for rank in range(64)]


def failed_start(rank):
    with pytest.raises(plait.PlaitError) as caught:
        plait.init(timeout=6)
    return str(caught.value)


def test_all_ranks_learn_at_start_up_of_an_interface_that_leads_nowhere(cluster):
    places = [cluster.host(interfaces=2) for _ in range(3)]
    lost = places[0].address(1)
    places[2].configure(f"ip route add unreachable {lost}")
    env = {"PLAIT_INTERFACE": "eth0,eth1"}
    for error in job.run(3, failed_start, init=False, places=places, env=env):
        # Rank 0 reports first. Its call gets no answer, since rank 2 has no way back.
        assert f"rank 0 cannot reach rank 2 at {places[2].address(1)}" in error
        assert "PLAIT_INTERFACE" in error


def test_loopback_is_refused_between_hosts(cluster):
    def env(rank):
        return {"PLAIT_INTERFACE": "lo" * (rank == 1)}

    places = [cluster.host() for _ in range(3)]
    for error in job.run(3, failed_start, init=False, places=places, env=env):
        assert "rank 1 cannot use the network: PLAIT_INTERFACE names loopback" in error


def waiting_for_a_name(rank):
    with pytest.raises(plait.StallError, match="that name does not resolve"):
        plait.init(rank=1, size=2, timeout=1)


def test_a_rendezvous_whose_name_is_not_known_yet_is_waited_for(cluster):
    job.run(
        1,
        waiting_for_a_name,
        init=False,
        places=[cluster.host()],
        env={"MASTER_ADDR": "first.invalid"},
    )
