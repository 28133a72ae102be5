"""What only the libfabric transport has. Its `tcp` provider stands in for an RDMA device."""

import os
import signal
import socket
import struct
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import plait
from plait import _native
from plait.bootstrap.transports import fabric, providers
from plait.topology import discovery, rdma
from testbed import hosts
from tests.multiprocess import libfabric
from tests.multiprocess.cases import check_call
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until

PROVIDER = {"FI_PROVIDER": "tcp"}
QUICK = job.FABRIC | job.SHORT_HEARTBEAT

# Offers for the strict library to make: provider, fabric, `max_msg_size`, and whether it has an IP.
EFA_DIRECT = (b"efa", b"efa-direct", 8928, False)
EFA = (b"efa", b"efa", 1 << 30, False)
CXI = (b"cxi", b"cxi", 1 << 30, False)
VERBS = (b"verbs;ofi_rxm", b"verbs", 1 << 30, True)


@pytest.fixture
def installed():
    libfabric.require()


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    return libfabric.build_strict(tmp_path_factory.mktemp("strict"))


def on_hosts(*numbers):
    return lambda rank: PROVIDER | {"PLAIT_HOST_ID": str(numbers[rank])}


def pretend(*, device=True, provider=True, machines=True):
    """For a rank before `init`: it has a device, `tcp` is its provider, and hosts are machines."""
    patch(fabric, "has_device", lambda: device)
    if provider:
        patch(providers, "_RDMA_PROVIDERS", ("tcp", "tcp;ofi_rxm"))
    if machines:
        patch(discovery, "machine_id", lambda: os.environ["PLAIT_HOST_ID"])


def routes(comm):
    """After calls that use them all: each peer's transport, and why it is not the fabric."""
    assert (comm.all_reduce(np.ones(300_000)) == comm.size).all()
    assert (comm.all_to_all(np.full(comm.size, comm.rank)) == np.arange(comm.size)).all()
    return [(each.transport, each.passed_over.get("fabric")) for each in comm.internal.endpoints]


def network_kind(comm):
    return comm.internal.topology.network.kind


def unforced(rank, pretences):
    pretend(**pretences)
    return routes(plait.init())[1 - rank], libfabric.loaded_path() is not None


@pytest.mark.parametrize(
    ("pretences", "reason"),
    [({"device": False}, "there is no RDMA device"), ({"machines": False}, "on one machine")],
)
def test_the_library_is_not_loaded_where_it_cannot_help(pretences, reason):
    for (name, why), loaded in job.run(2, unforced, pretences, init=False, env=on_hosts(0, 1)):
        assert name == "tcp" and reason in why and not loaded


def test_a_provider_on_sockets_is_taken_only_by_force(installed):
    for route, _ in job.run(2, unforced, {"provider": False}, init=False, env=on_hosts(0, 1)):
        assert route[0] == "tcp" and "libfabric has no RDMA provider" in route[1]


def mixed(rank, bare):
    pretend(device=rank != bare)
    comm = plait.init()
    found = routes(comm), network_kind(comm)
    # One group needs the fabric's exchanges, one does not, and one rank is in neither.
    if group := comm.split([0, 0, 1, None, 1][rank]):
        assert routes(group)[1 - group.rank][0] == found[0][group.parent_ranks[1 - group.rank]][0]
        return *found, network_kind(group)
    return *found, None


def test_hosts_with_devices_use_the_fabric_beside_shared_memory(installed):
    results = job.run(5, mixed, None, init=False, env=on_hosts(0, 0, 1, 1, 2))
    assert [kinds for _, *kinds in results] == [
        ["fabric", group] for group in ("tcp", "tcp", "fabric", None, "fabric")
    ]
    assert results[0][0][2:] == [("fabric", None)] * 3
    assert results[0][0][1][0] in ("shm", "pull")


def test_only_the_pairs_of_a_rank_without_a_device_fall_back(installed):
    results = job.run(5, mixed, 4, init=False, env=on_hosts(0, 0, 1, 1, 2))
    fallen = ("tcp", "rank 4 cannot use it: there is no RDMA device")
    assert results[0][0][2:] == [("fabric", None), ("fabric", None), fallen]
    assert results[4][0][:4] == [fallen] * 4
    assert {kind for _, kind, _ in results} == {"tcp"}


def without_a_route(rank, strict):
    pretend()
    patch(fabric, "_HELLO_SECONDS", 5)
    if rank == 2:
        libfabric.load_strict(strict).stall_sends()
    return routes(plait.init())


def test_a_pair_whose_greeting_never_comes_falls_back(strict):
    first, _, last = job.run(3, without_a_route, strict, init=False, env=on_hosts(0, 1, 2))
    assert first[1] == ("fabric", None)
    assert first[2] == last[0] and first[2][0] == "tcp"
    assert first[2][1].startswith("rank 2 did not get through to rank 0 over tcp")


def without_long_packets(rank, strict):
    pretend()
    patch(fabric, "_HELLO_SECONDS", 0.5)
    libfabric.load_strict(strict).lose_sends_over(8928)
    return routes(plait.init())[1 - rank]


def test_a_fabric_that_carries_only_short_packets_falls_back(strict):
    for name, why in job.run(2, without_long_packets, strict, init=False, env=on_hosts(0, 1)):
        assert name == "tcp" and "did not get through" in why


def sysfs(folder, drivers):
    """A /sys with one device for each driver."""
    for driver in drivers:
        device = folder / "class" / ("cxi" if driver == "cxi" else "infiniband") / driver / "device"
        device.mkdir(parents=True)
        (device / "driver").symlink_to(folder / "drivers" / driver)
    return folder


def with_devices(rank, strict, root, offers):
    library = libfabric.load_strict(strict)
    for offer in offers:
        library.play(*offer)
    patch(rdma, "SYSFS", root)
    patch(discovery, "machine_id", lambda: str(rank))
    comm = plait.init()
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    return routes(comm)[1 - rank][0], library.opened_fabric().decode()


@pytest.mark.parametrize(
    ("drivers", "offers", "settings", "expected"),
    [
        (["efa"], [EFA_DIRECT, EFA], {}, ("fabric", "efa")),
        (["efa"], [EFA_DIRECT], {}, ("tcp", "")),
        (["cxi"], [CXI], {}, ("fabric", "cxi")),
        (["cxi", "mlx5_core"], [VERBS, CXI], job.FABRIC, ("fabric", "cxi")),
        (["cxi", "mlx5_core"], [VERBS], {}, ("tcp", "")),
        (["mlx5_core"], [VERBS], {}, ("fabric", "verbs")),
    ],
)
def test_each_kind_of_device_gets_a_provider_that_is_safe_and_survives_a_fork(
    strict, tmp_path, drivers, offers, settings, expected
):
    def env(rank):
        return on_hosts(0, 1)(rank) | settings

    arguments = strict, sysfs(tmp_path, drivers), offers
    assert job.run(2, with_devices, *arguments, init=False, env=env) == [expected] * 2


EFA_FORK = {"FI_EFA_FORK_SAFE": "1"}
OTHER_FORKS = {"RDMAV_FORK_SAFE": "1", "CXI_FORK_SAFE": "1", "CXI_FORK_SAFE_HP": "1"}


@pytest.mark.parametrize(
    ("driver", "kernel", "ranks", "given", "added"),
    [
        ("efa", "5.12.0", 1024, {}, EFA_FORK),
        ("efa", "5.4.0-1103-aws", 2, {"FI_EFA_USE_HUGE_PAGE": "On"}, {}),
        ("cxi", "4.18.0-553.el8_10.x86_64", 2, {}, EFA_FORK | OTHER_FORKS),
        ("cxi", "6.1.0", 1025, {}, EFA_FORK | {"FI_UNIVERSE_SIZE": "1025"}),
        ("rxe", "6.1.0", 2, EFA_FORK | {"FI_MR_CACHE_MAX_COUNT": "9"}, {"FI_UNIVERSE_SIZE": "127"}),
        ("mlx5_core", "6.1.0", 2, {"FI_EFA_FORK_SAFE": "0", "FI_MR_CACHE_MAX_COUNT": "9"}, {}),
    ],
)
def test_providers_get_only_the_settings_that_they_need_and_lack(
    monkeypatch, tmp_path, driver, kernel, ranks, given, added
):
    system = SimpleNamespace(environ=dict(given), uname=lambda: SimpleNamespace(release=kernel))
    monkeypatch.setattr(providers, "os", system)
    monkeypatch.setattr(rdma, "SYSFS", sysfs(tmp_path, [driver]))
    providers._configure(ranks, rdma.find_devices())
    assert system.environ == given | added


def cut_off(rank, strict):
    pretend()
    patch(fabric, "_HELLO_SECONDS", 0.3)
    libfabric.load_strict(strict).stall_sends()
    return [routes(plait.init())[1 - rank][1] for _ in range(2)]


def test_a_fabric_that_reached_nobody_is_not_tried_again(strict):
    for first, second in job.run(2, cut_off, strict, init=False, env=on_hosts(0, 1)):
        assert "did not get through" in first and "in an earlier start-up" in second


def refused(_):
    with pytest.raises(plait.PlaitError) as caught:
        plait.init()
    return str(caught.value)


def test_forcing_it_without_a_provider_is_one_error_on_every_rank(installed):
    def env(rank):
        return job.FABRIC | ({"FI_PROVIDER": "none"} if rank == 1 else {})

    assert set(job.run(3, refused, init=False, env=env)) == {
        "PLAIT_TRANSPORT is fabric, but rank 1 cannot use it: "
        "libfabric has no provider for 127.0.0.1 with FI_PROVIDER=none"
    }


def idle(comm, length):
    comm.barrier()
    before = time.process_time()
    time.sleep(comm.rank * length)
    comm.barrier()
    return time.process_time() - before


def test_a_waiting_rank_and_an_absent_one_both_sleep(installed):
    assert max(job.run(2, idle, 1, env=job.FABRIC)) < 0.25


def demanding(rank, strict):
    library = libfabric.load_strict(strict)
    with plait.init() as comm:
        for seed, collective in enumerate(["all_reduce", "all_to_all", "broadcast"] * 8):
            check_call(comm, seed, collective, None, exact_integer_average=True)
        # Many windows of messages, which this provider reorders.
        x = np.arange(3_000_000) * (rank == 0)
        assert np.array_equal(comm.broadcast(x), np.arange(3_000_000))
        assert library.open_regions() > 0
        assert idle(comm, 0.5) < 0.25
    assert library.open_regions() == 0


def test_a_provider_that_demands_registration_and_has_no_wait_object(strict):
    job.run(3, demanding, strict, init=False, env=job.FABRIC)


def failing(rank, strict, ready):
    library = libfabric.load_strict(strict)
    comm = plait.init()
    comm.barrier()
    ready.wait()
    if rank == 0:
        library.fail_sends()
    with pytest.raises(plait.PeerLostError, match="its connection with rank 0 failed"):
        comm.broadcast(np.ones(4))


def test_a_send_that_fails_between_live_ranks_ends_the_call_on_both(strict):
    job.run(2, failing, strict, job.muster(2), init=False, env=job.FABRIC)


def refused_connection(rank):
    """Rank 0 has a wrong port for rank 1. No greeting finds that out."""
    greet = fabric._Trial._greet

    def misdirected(trial, far):
        if rank == 0:
            name = trial.offers[1]["name"]
            trial.offers[1]["name"] = f"{name[:4]}{deaf.getsockname()[1]:04x}{name[8:]}"
        return greet(trial, far)

    fabric._Trial._greet, fabric._Trial._partners = misdirected, lambda _: set()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        comm = plait.init()
        # rxm answers FI_EAGAIN for ever. The tcp provider of later versions reports an error.
        with pytest.raises(plait.PeerLostError, match=r"with rank 0 (is cut|failed)") as caught:
            comm.broadcast(np.ones(4))
    return caught.value.ranks


def test_a_connection_that_cannot_be_made_is_a_loss_on_both_ranks(installed):
    assert job.run(2, refused_connection, init=False, env=QUICK) == [[1], [1]]


def never_completing(rank, strict, ready):
    library = libfabric.load_strict(strict)
    comm = plait.init()
    comm.barrier()
    ready.wait()
    with pytest.raises(plait.PeerLostError, match="its connection with rank 0 is cut") as caught:
        if rank == 0:
            library.lose_sends_over(1000)
            library.limit_queue(1)
            pending = comm.send(np.ones(200), 2, async_op=True)
            wait_until(library.count_lost_sends)
            comm.send(np.ones(200), 1)
            pending.wait()
        else:
            comm.recv(np.ones(200), 0)
    return caught.value.ranks


def test_a_send_that_never_completes_is_a_loss_of_its_peer_and_not_of_those_behind_it(strict):
    assert job.run(3, never_completing, strict, job.muster(3), init=False, env=QUICK) == [[2]] * 3


def late(comm):
    comm.barrier()
    job.hold_the_gil((job.HEARTBEAT_SECONDS + 1.5) * comm.rank)
    return comm.broadcast(np.arange(3_000_000) * (comm.rank == 0))[-1]


def test_a_peer_that_is_slow_to_receive_is_not_lost(installed):
    assert job.run(2, late, env=QUICK) == [2_999_999] * 2


def suspended(rank, strict):
    library = libfabric.load_strict(strict)
    comm = plait.init()
    pids = " ".join(map(str, comm.all_gather(os.getpid())))
    if rank:
        return comm.broadcast(np.zeros(1))[0]
    library.stall_sends()
    pending = comm.broadcast(np.ones(1), async_op=True)
    seconds = job.HEARTBEAT_SECONDS + 1
    script = f"sleep 0.3; kill -STOP {pids}; sleep {seconds}; kill -CONT {pids}; sleep 0.3"
    subprocess.run(["sh", "-c", script], check=True, timeout=60)
    library.resume_sends()
    return pending.wait()[0]


def test_a_job_that_is_suspended_while_it_connects_goes_on(strict):
    assert job.run(2, suspended, strict, init=False, env=QUICK) == [1, 1]


def out_of_locked_memory(rank, strict, limited):
    library = libfabric.load_strict(strict)
    comm = plait.init()
    comm.barrier()
    if rank == 1:
        library.limit_regions(library.open_regions())
    limited.wait()
    time.sleep(0.3 * rank)  # So it is `plait-fabric` that needs more.
    with pytest.raises(plait.PlaitError, match=r"rank 1 failed.*`ulimit -l`"):
        comm.broadcast(np.ones(3_000_000))


def test_a_rank_that_can_register_no_more_ends_the_call_on_both(strict):
    job.run(2, out_of_locked_memory, strict, job.muster(2), init=False, env=job.FABRIC)


def root_vanishes(comm):
    x = np.arange(40_000) * (comm.rank == 0)
    if comm.rank == 0:
        comm.broadcast(x)
        os.kill(os.getpid(), signal.SIGKILL)
    job.until_left(comm, 0)  # So the root gets no help from a call here.
    assert np.array_equal(comm.broadcast(x), np.arange(40_000))


def test_what_a_call_sent_needs_neither_its_sender_nor_a_call_of_its_receiver(installed):
    job.run(2, root_vanishes, env=job.FABRIC, may_die=[0])


def resident_bytes():
    with open("/proc/self/statm") as numbers:
        return int(numbers.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def late_receiver(comm):
    x = np.full(128 << 20, comm.rank + 1, np.uint8)
    comm.barrier()
    before = resident_bytes()
    time.sleep(0.7 * comm.rank)
    grown = resident_bytes() - before
    assert (comm.broadcast(x)[::4096] == 1).all()
    return grown


def test_a_late_receiver_holds_only_a_window_of_messages(installed):
    # The provider's own pool grows by 17 MiB at a time.
    assert job.run(2, late_receiver, env=job.FABRIC)[1] < 48 << 20


def listening():
    """This process's listening IPv4 and IPv6 sockets."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            each = socket.socket(fileno=int(name))
            accepts = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if accepts and each.family != socket.AF_UNIX:
                found.add(each.getsockname()[:2])
            each.detach()
    return found


def caught_signals():
    with open("/proc/self/status") as status:
        mask = next(line.split()[1] for line in status if line.startswith("SigCgt"))
    return int(mask, 16) & (1 << 31) - 1


def discreet(_):
    before = caught_signals(), os.sched_getaffinity(0)
    with plait.init():
        assert (caught_signals(), os.sched_getaffinity(0)) == before
        return {host for host, _ in listening()}


def test_it_takes_no_signals_and_listens_only_on_loopback(installed):
    assert job.run(2, discreet, init=False, env=job.FABRIC) == [{"127.0.0.1"}] * 2


def loopbackendpoint(rank, key, longest=1024):
    offer = next(each for each in _native.fabric_offers(longest) if each.host == "127.0.0.1")
    return _native.Fabric(offer, rank, 3, key, longest)


def strangers(_):
    key = os.urandom(16)
    host, stranger, member = (loopbackendpoint(*each) for each in enumerate([key, bytes(16), key]))
    with socket.create_connection(("127.0.0.1", struct.unpack_from("!2xH", host.name())[0])) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 50)
    stranger.meet(0, host.name())
    for _ in range(200):  # More than there are posted receives.
        stranger.greet(0)
    time.sleep(0.5)
    member.meet(0, host.name())
    member.greet(0)
    wait_until(lambda: host.has_heard(2))
    assert not host.has_heard(1)
    for each in (host, stranger, member):
        each.close()


def test_strangers_are_dropped_and_members_still_get_through(installed):
    job.run(1, strangers, init=False, env=PROVIDER, deadline=20)


def between_hosts(comm):
    return routes(comm)[1 - comm.rank], {host for host, _ in listening()}


def test_between_network_namespaces_it_listens_where_tcp_does(installed):
    with hosts.Cluster() as cluster:
        places = [cluster.host(interfaces=2) for _ in range(2)]
        results = job.run(2, between_hosts, env=job.FABRIC, places=places)
    assert results == [(("fabric", None), {place.address()}) for place in places]
