"""PLAIT_ENCRYPT: nothing legible crosses a host's edge, and nothing makes it fall back."""

import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.bootstrap import tls
from plait.bootstrap.tokens import TOKEN_BYTES
from plait.bootstrap.transports import fabric
from plait.planner import candidates
from plait.runtime.survey import as_text, survey
from plait.settings import read_settings
from tests.multiprocess.bootstrap import test_secrets
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.transports.test_zero_copy import is_zero_copy
from tests.support import job
from tests.support.network import capture
from tests.support.patching import patch

ENCRYPT = {"PLAIT_ENCRYPT": "1"}

# Of each kind of traffic, a piece that is legible without encryption.
LEGIBLE = {
    "a long collective": b"long payload....",
    "a short collective": b"short payload...",
    "a p2p message": b"p2p payload.....",
    "an object": b"a pickled object",
    "the rendezvous": b'"wire version"',
    "a first control socket": b"it called abort()",
    "shrink's control messages": b'"decision"',
}

# The fields of a ServerHello: the version is 1.3, there is a key share, and the key is pre-shared.
_HANDSHAKE, _APPLICATION_DATA = b"\x16\x03\x03", b"\x17\x03\x03"
_VERSIONS, _KEY_SHARE, _PRE_SHARED_KEY = 43, 51, 41


def talk(rank, store):
    patch(candidates, "_CLOSING_OVERHEAD", -1e9)  # Zero-copy sends wherever they are allowed.
    comm = plait.init(store=store)
    for text, count in (LEGIBLE["a long collective"], 1 << 15), (LEGIBLE["a short collective"], 1):
        x = np.frombuffer(text * count, np.uint8)
        assert (comm.all_gather(x) == np.tile(x, 4)).all()
    x = np.frombuffer(LEGIBLE["a p2p message"] * 9, np.uint8)
    comm.sendrecv(x, rank ^ 2, out := np.empty_like(x), rank ^ 2)
    assert (out == x).all() and comm.broadcast_object(LEGIBLE["an object"])
    zero_copy = is_zero_copy(comm, "gather")
    with pytest.raises(plait.PlaitError):
        comm.barrier()
        comm.barrier() if rank else comm.abort()
        comm.barrier()
    with comm.shrink() as again:
        assert again.all_reduce(1) == 4
    return zero_copy


def overhear(cluster, store, env):
    first, second = cluster.host(), cluster.host()
    with capture(second) as flows:
        seen = job.run(4, talk, store, init=False, places=[first, first, second, second], env=env)
    found = {kind for kind, text in LEGIBLE.items() if any(text in flow for flow in flows)}
    return found, flows, set(seen)


def extensions(flow):
    """Those of the ServerHello with which `flow` begins."""
    hello, found = flow[5 : 5 + int.from_bytes(flow[3:5])], {}
    rest = hello[39 + hello[38] + 5 :]
    while rest:
        end = 4 + int.from_bytes(rest[2:4])
        found[int.from_bytes(rest[:2])], rest = rest[4:end], rest[end:]
    return found


def test_without_encryption_a_capture_shows_everything(cluster):
    found, _, zero_copy = overhear(cluster, None, {})
    assert found == set(LEGIBLE) and zero_copy == {True}


def test_with_encryption_a_capture_shows_nothing(cluster, store):
    found, flows, zero_copy = overhear(cluster, store, ENCRYPT)
    assert not found and zero_copy == {False}
    assert sum(map(len, flows)) > 1 << 20
    assert all(_APPLICATION_DATA in flow for flow in flows if len(flow) > 1000 + TOKEN_BYTES)
    hellos = [extensions(flow) for flow in flows if flow.startswith(_HANDSHAKE)]
    assert len(hellos) >= 4
    for hello in hellos:
        assert hello[_VERSIONS] == b"\x03\x04" and hello[_KEY_SHARE] and _PRE_SHARED_KEY in hello


@pytest.mark.parametrize(("size", "transport"), [(3, "tcp"), (4, "mixed")], indirect=["transport"])
def test_encrypted_calls_are_right(size, transport, soak):
    def env(rank):
        return ENCRYPT | (transport(rank) if callable(transport) else transport)

    job.run(size, every_algorithm, "encrypted", 2 * soak, env=env, deadline=120 * soak)


def to_a_late_reader(comm):
    """The sender's last bytes are in a buffer of TLS when the socket has become full."""
    for length in (3_000_000, 700_001, 1):
        x = np.arange(length) * (comm.rank == 0)
        time.sleep(0.2 * comm.rank)
        assert (comm.broadcast(x) == np.arange(length)).all()
    for tag in range(300):  # Many records come with one read, and no poll then shows the rest.
        comm.recv(x, 0, tag=tag) if comm.rank else comm.send(x, 1, tag=tag)
    comm.close()


def test_nothing_is_left_in_the_buffers_of_tls():
    job.run(2, to_a_late_reader, env=job.TCP | ENCRYPT, deadline=30)


def tampered_with(comm):
    """Whether the result is right, or else the error."""
    try:
        return bool((comm.all_reduce(np.ones(1 << 16)) == 2).all())
    except plait.PeerLostError as error:
        return error


def test_an_altered_packet_gives_an_error_and_no_wrong_result(cluster):
    places = [cluster.host(), cluster.host()]
    places[1].filter("meta length gt 20000 @th,1600,64 set 0x4141414141414141")
    assert False in job.run(2, tampered_with, places=places)
    seen = job.run(2, tampered_with, places=places, env=ENCRYPT)
    assert isinstance(seen[1], plait.PeerLostError) and seen[0] is not False


def losing_a_rank(comm):
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with pytest.raises(plait.PeerLostError) as caught:
        comm.all_reduce(np.ones(1 << 20))
    return caught.value.ranks, comm.shrink().all_reduce(1)


def test_a_killed_rank_is_named_and_proved_dead():
    assert job.run(2, losing_a_rank, env=job.TCP | ENCRYPT, may_die=[1])[0] == ([1], 1)


def forking_amid_calls(comm):
    def call():
        while not comm.all_reduce(np.full(20_000, float(enough.is_set())))[0]:
            pass

    enough = threading.Event()
    (thread := threading.Thread(target=call)).start()
    for _ in range(20 * (not comm.rank)):
        if not (child := os.fork()):
            hashlib.new("sha3_256"), tls.begin(b"", is_server=False)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    if not comm.rank:
        enough.set()
    thread.join()


def test_a_forked_child_can_use_openssl_and_disturbs_no_connection():
    job.run(2, forking_amid_calls, env=job.TCP | ENCRYPT)


@pytest.mark.parametrize("odd", [0, 2])
def test_ranks_that_disagree_all_fail(cluster, store, odd):
    for usual, other in ({}, ENCRYPT), (ENCRYPT, {}):
        if store:
            store.folder = store.folder / "next"
            store.folder.mkdir()

        def env(rank, usual=usual, other=other):
            return other if rank == odd else usual

        for error in test_secrets.on_two_hosts(cluster, env, store):
            assert isinstance(error, plait.MismatchError), error
            assert "ranks disagree on PLAIT_ENCRYPT" in str(error) and odd in error.ranks


def test_trust_is_no_secret(cluster, store, tmp_path_factory):
    homes = tmp_path_factory.mktemp("homes")

    def env(rank):
        return ENCRYPT | {"PLAIT_TRUST_NETWORK": "1", "XDG_CONFIG_HOME": f"{homes}/{rank // 2}"}

    errors = test_secrets.on_two_hosts(cluster, env, store, function=test_secrets.refused())
    test_secrets.assert_refused(errors)
    assert all("PLAIT_TRUST_NETWORK does not count" in str(error) for error in errors)


def test_a_host_without_openssl_is_named_on_all_ranks(cluster, programs):
    assert tls.stance(read_settings(ENCRYPT)) == tls.ON
    words = Path("/proc/self/maps").read_text().split()
    if not (libraries := {word for word in words if "/libssl.so" in word}):
        pytest.skip("the interpreter needs to have libssl as a library of its own")
    places = [cluster.host(), cluster.container(mounts=dict.fromkeys(libraries, "/dev/null"))]
    where = {"MASTER_ADDR": places[0].address(), "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", "import plait; plait.init()"]
    ranks = [
        programs.start(place, *command, RANK=str(rank), **where, **ENCRYPT)
        for rank, place in enumerate(places)
    ]
    for rank in ranks:
        assert "rank 1 has PLAIT_ENCRYPT=1, but cannot load OpenSSL" in rank.finish(succeeds=False)


def test_the_fabric_cannot_be_forced():
    with pytest.raises(ValueError, match="only TCP can be encrypted"):
        read_settings(ENCRYPT | {"PLAIT_TRANSPORT": "fabric"})


def with_a_device(rank):
    patch(fabric, "has_device", lambda: True)
    comm = plait.init()
    return as_text(survey(comm))


def test_rdma_is_passed_over_with_the_reason():
    def env(rank):
        return ENCRYPT | {"PLAIT_HOST_ID": str(rank)}

    report = job.run(2, with_a_device, init=False, env=env)[0]
    assert "PLAIT_ENCRYPT is 1, and only TCP can be encrypted" in report
    assert "Network: loopback, encrypted" in report
