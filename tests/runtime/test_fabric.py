"""What only the libfabric transport has. Its `tcp` provider stands in for an RDMA device."""

import os
import signal
import socket
import struct
import time
from contextlib import suppress

import numpy as np
import pytest

import plait
from plait import _native
from plait.runtime import fabric
from plait.topology import discovery
from tests import hosts, job

from . import libfabric
from .cases import check_call

PROVIDER = {"FI_PROVIDER": "tcp"}


@pytest.fixture
def installed():
    libfabric.require()


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    return libfabric.build_strict(tmp_path_factory.mktemp("strict"))


def on_hosts(*numbers):
    return lambda rank: PROVIDER | {"PLAIT_HOST_ID": str(numbers[rank])}


def pretend(*, device=True, rdma=True, machines=True):
    """For a rank before `init`: it has a device, `tcp` is its provider, and hosts are machines."""
    fabric.has_device = lambda: device
    if rdma:
        fabric._RDMA_PROVIDERS = ("tcp", "tcp;ofi_rxm")
    if machines:
        discovery.machine_id = lambda: os.environ["PLAIT_HOST_ID"]


def routes(comm):
    """After calls that use them all: each peer's transport, and why it is not the fabric."""
    assert (comm.all_reduce(np.ones(300_000)) == comm.size).all()
    assert (comm.all_to_all(np.full(comm.size, comm.rank)) == np.arange(comm.size)).all()
    return [(name, passed_over.get("fabric")) for name, passed_over in comm._transports]


def network_kind(comm):
    return comm._planning.topology.network.kind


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
    for route, _ in job.run(2, unforced, {"rdma": False}, init=False, env=on_hosts(0, 1)):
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
    fabric._GREETING_SECONDS = 2
    if rank == 2:
        libfabric.load_strict(strict).stall_sends()
    return routes(plait.init())


def test_a_pair_whose_greeting_never_comes_falls_back(strict):
    first, _, last = job.run(3, without_a_route, strict, init=False, env=on_hosts(0, 1, 2))
    assert first[1] == ("fabric", None)
    assert first[2] == last[0] and first[2][0] == "tcp"
    assert first[2][1].startswith("rank 2 did not get through to rank 0 over tcp")


def cut_off(rank, strict):
    pretend()
    fabric._GREETING_SECONDS = 0.3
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


def failing(rank, strict):
    library = libfabric.load_strict(strict)
    comm = plait.init()
    comm.barrier()
    if rank == 0:
        library.fail_sends()
    with pytest.raises(plait.PeerLostError, match="its connection with rank 0 failed"):
        comm.broadcast(np.ones(4))


def test_a_send_that_fails_between_live_ranks_ends_the_call_on_both(strict):
    job.run(2, failing, strict, init=False, env=job.FABRIC)


def root_vanishes(comm, folder):
    x = np.arange(40_000) * (comm.rank == 0)
    if comm.rank == 0:
        comm.broadcast(x)
        (folder / "sent").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    while not (folder / "sent").exists():  # So the root gets no help from a call here.
        time.sleep(0.01)
    time.sleep(0.3)
    assert np.array_equal(comm.broadcast(x), np.arange(40_000))


def test_what_a_call_sent_needs_neither_its_sender_nor_a_call_of_its_receiver(installed, tmp_path):
    job.run(2, root_vanishes, tmp_path, env=job.FABRIC, may_die=[0], deadline=20)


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


def loopback_endpoint(rank, key, longest=1024):
    offer = next(each for each in _native.fabric_offers(longest) if each.host == "127.0.0.1")
    return _native.Fabric(offer, rank, 3, key, longest)


def strangers(_):
    key = os.urandom(16)
    host, stranger, member = (loopback_endpoint(*each) for each in enumerate([key, bytes(16), key]))
    with socket.create_connection(("127.0.0.1", struct.unpack_from("!2xH", host.name())[0])) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 50)
    stranger.meet(0, host.name())
    for _ in range(200):  # More than there are posted receives.
        stranger.greet(0)
    time.sleep(0.5)
    member.meet(0, host.name())
    member.greet(0)
    while not host.has_heard(2):
        time.sleep(0.01)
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
