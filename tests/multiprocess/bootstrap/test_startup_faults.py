"""Whatever befalls a rank during start-up, all the others name that rank."""

import logging.handlers
import os
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import count

import pytest

import plait
from plait.bootstrap import deadline, root_address
from plait.bootstrap.auth import challenge
from plait.bootstrap.rendezvous import direct, star, through_store
from plait.bootstrap.transports import fabric, local_peers, tcp
from plait.bootstrap.transports.endpoints import Startup
from plait.runtime import startup
from tests.multiprocess import libfabric
from tests.multiprocess.bootstrap.test_startup import CheckedStore, FolderStore
from tests.support import job, startup_clock
from tests.support.network import note_binds
from tests.support.patching import patch
from tests.support.shell import wait_until


def outcome(**arguments):
    """The kind of error from start-up or the first call, and whom it blames."""
    try:
        with plait.init(**arguments) as comm:
            return comm.all_reduce(1)
    except plait.PlaitError as error:
        return type(error).__name__, getattr(error, "ranks", None)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def stop(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def before(owner, name, action):
    original = getattr(owner, name)
    patch(owner, name, lambda *arguments: (action(), original(*arguments))[1])


def die_at(step):
    """A step is a call on a socket that a peer could notice, once this rank has made contact."""
    steps, contact = count(), (challenge.enter.__code__, direct.admit_all.__code__)
    noticed = {"send", "sendall", "sendmsg", "connect_ex", "_accept", "listen"}

    def watch(frame, event, function):
        if event == "return" and frame.f_code in contact:
            sys.setprofile(counting)

    def counting(frame, event, function):
        on_socket = event == "c_call" and isinstance(function.__self__, socket.socket)
        is_step = on_socket and function.__name__ in noticed
        is_last = event == "call" and frame.f_code is plait.Communicator.__init__.__code__
        if (is_step or is_last) and next(steps) == step:
            die()

    sys.setprofile(watch)


def killed_at_each_step(rank, victim, store, together):
    """The survivors start again at once, as a program that retries would."""
    outcomes = []
    patch(direct, "_LINGER_SECONDS", 30)  # It ends when all have come.
    for step in count():
        if store and not isinstance(store, CheckedStore):
            store = FolderStore(store.folder / "next")
            store.folder.mkdir(exist_ok=True)
        together.wait()
        if rank != victim:
            outcomes.append(outcome(store=store))
            if isinstance(outcomes[-1], int):
                return outcomes
        elif child := os.fork():
            if not os.waitpid(child, 0)[1]:
                return None
        else:
            die_at(step)
            outcome(store=store)
            os._exit(0)


def check_each_step(victim, store, env, size=4):
    arguments = (victim, store, job.muster(size))
    results = job.run(size, killed_at_each_step, *arguments, init=False, env=env, deadline=100)
    for *failures, last in filter(None, results):
        assert len(failures) >= 6 and last == size
        assert failures == [("PeerLostError", [victim])] * len(failures)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("transport", ["shm", "tcp", "mixed"])
@pytest.mark.parametrize("store", ["star", "store"], indirect=True)
def test_a_rank_killed_at_any_step_is_named(store, transport, victim):
    check_each_step(victim, store, job.TRANSPORTS[transport])


def test_a_rank_killed_at_any_step_is_named_with_a_store_without_check(tmp_path):
    check_each_step(1, FolderStore(tmp_path), job.two_hosts)


def struck(rank, victim, where, fault):
    if rank == victim:
        before(*where, fault)
    return outcome()


def others(victim, where, fault, env):
    results = job.run(3, struck, victim, where, fault, init=False, env=env, may_die=[victim])
    return results[:victim] + results[victim + 1 :]


SHARING = (local_peers.LocalPeers, "share_memory")
GREETING = (Startup, "key")


def test_a_rank_killed_in_the_fabrics_trial_is_named():
    libfabric.require()
    where = (fabric._Trial, "_greet")
    assert others(1, where, die, job.FABRIC) == [("PeerLostError", [1])] * 2


def one_dies_and_two_are_late(rank, store, gone, heard):
    """Rank 1 dies as soon as it has come. Rank 2 comes after that, and rank 3 once 2 has heard."""
    patch(direct, "_LINGER_SECONDS", 30)
    if rank == 0:
        before(star.RendezvousServer, "settle", gone.set)
    if rank == 1:
        before(star.RendezvousClient, "exchange", die)
    if rank > 1:
        wait_until((gone if rank == 2 else heard).is_set)
    found = outcome(store=store)
    heard.set()
    return found


def test_a_loss_is_known_while_others_are_still_to_come(store):
    events = job.event(), job.event()
    seen = job.run(4, one_dies_and_two_are_late, store, *events, init=False, may_die=[1])
    assert seen[0] == seen[2] == seen[3] == ("PeerLostError", [1])


def after_rank_0_has_given_up(rank, store, gone):
    if rank == 1:
        before(star.RendezvousClient, "exchange", die)
    if rank == 2:
        wait_until(gone.is_set)
    found = outcome(store=store)
    gone.set()
    return found


def test_a_rank_that_has_an_answer_hears_why_it_is_too_late(tmp_path):
    arguments = (FolderStore(tmp_path), job.event())
    seen = job.run(3, after_rank_0_has_given_up, *arguments, init=False, may_die=[1])
    assert seen[0] == seen[2] == ("PeerLostError", [1])


def answered_too_late(rank, folder, second_goes_on):
    """Rank 3 calls rank 1, finds that rank 2 has died, and leaves before rank 1 can answer."""
    (folder / str(rank)).write_text(str(os.getpid()))
    assert outcome() == 4  # The next call need not be planned.

    def pid(peer):
        return int((folder / str(peer)).read_text())

    def pause():
        if rank == 0:  # The only rank that can pass on why rank 3 has left.
            second_goes_on.wait()
            time.sleep(0.04)
        elif rank == 1:
            stop()
            second_goes_on.set()
        else:
            job.until_stopped(pid(1))
            if rank == 2:
                threading.Timer(0.2, die).start()
                threading.Event().wait()

    original = plait.Communicator.__init__
    patch(plait.Communicator, "__init__", lambda *a, **k: (pause(), original(*a, **k))[1])
    found = outcome()
    if rank == 3:
        os.kill(pid(1), signal.SIGCONT)
    return found


def test_a_rank_that_leaves_while_its_socket_opens_is_not_blamed(tmp_path):
    arguments = (tmp_path, job.event())
    seen = job.run(4, answered_too_late, *arguments, init=False, env=job.two_hosts, may_die=[2])
    assert seen[0] == seen[1] == seen[3] == ("PeerLostError", [2])


def short_of_descriptors(rank, victim, together):
    outcomes, (soft, hard) = [], resource.getrlimit(resource.RLIMIT_NOFILE)
    held, spare = [], 0

    def use_up_descriptors():
        with suppress(OSError):
            while True:
                held.append(os.dup(0))
        for _ in range(spare):
            os.close(held.pop())

    if rank == victim:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 600), min(hard, 600)))
        before(startup, "connect", use_up_descriptors)
    while not outcomes or outcomes[-1] != 3:
        together.wait()
        outcomes.append(outcome())
        while held:
            os.close(held.pop())
        spare += 1
    return outcomes[:-1]


def test_a_rank_without_descriptors_is_named_wherever_they_run_out():
    arguments = (1, job.muster(3))
    first, own, last = job.run(3, short_of_descriptors, *arguments, init=False, env=job.two_hosts)
    assert len(own) > 5 and first == last == [("PeerLostError", [1])] * len(own)


def stalled(rank, victim, where, store, is_stuck, have_warned):
    """The victim stops at `where`, or never comes. Gives the outcome, and the warnings."""
    if rank == victim:
        if where:
            before(*where, lambda: (is_stuck.set(), stop()))
            startup_clock.no_timeout()
            outcome()
        return None
    if not where:
        startup_clock.set_once_admitted(is_stuck, len(have_warned) - 1)
        startup_clock.long_roll_calls()
    logging.getLogger("plait").addHandler(heard := logging.handlers.BufferingHandler(10))
    before(deadline, "warn_of_wait", have_warned[rank].set)
    startup_clock.no_warning(until=is_stuck.is_set)
    startup_clock.no_timeout(until=lambda: all(each.is_set() for each in have_warned.values()))
    return outcome(store=store, timeout=1), [record.getMessage() for record in heard.buffer]


def stalled_by(victim, size, where=None, store=None, env=None):
    have_warned = {rank: job.event() for rank in range(size) if rank != victim}
    arguments = victim, where, store, job.event(), have_warned
    results = job.run(size, stalled, *arguments, init=False, env=env, may_die=[victim])
    return [results[rank] for rank in have_warned]


def test_a_missing_rank_is_named_in_one_warning_and_then_in_the_error(store):
    for found, warnings in stalled_by(1, 3, store=store):
        assert found == ("StallError", [1])
        assert len(warnings) == 1 and " s for rank 1" in warnings[0]


@pytest.mark.parametrize(
    ("victim", "where", "env"),
    [(0, SHARING, job.SHM), (1, SHARING, job.SHM), (2, GREETING, job.TCP)],
)
def test_a_stopped_rank_is_named_and_not_its_neighbour(victim, where, env):
    for found, warnings in stalled_by(victim, 4, where, env=env):
        assert found == ("StallError", [victim])
        assert len(warnings) == 1 and f" s for rank {victim}," in warnings[0]


def one_is_impatient(rank, admitted):
    startup_clock.set_once_admitted(admitted, 1)
    startup_clock.no_timeout(until=admitted.is_set)
    startup_clock.long_roll_calls()
    return rank != 2 and outcome(timeout=0.3 if rank else 600)


def test_the_first_timeout_ends_start_up_for_all():
    seen = job.run(3, one_is_impatient, job.event(), init=False)
    assert seen[:2] == [("StallError", [2])] * 2


def dawdle():
    time.sleep(1.5)


def test_a_busy_rank_is_not_taken_for_dead():
    env = job.TCP | {"PLAIT_HEARTBEAT_TIMEOUT": "0.5"}
    assert others(1, (Startup, "__init__"), dawdle, env) == [3, 3]


def cut_off(rank, store, place):
    if rank == 2:
        before(tcp, "connect_inter_node", lambda: place.configure("ip link set eth0 down"))
    return outcome(store=store)


def test_a_host_that_falls_silent_is_lost(cluster, store):
    places, env = [cluster.host() for _ in range(3)], job.SHORT_HEARTBEAT
    seen = job.run(3, cut_off, store, places[2], init=False, places=places, env=env)
    assert seen[:2] == [("PeerLostError", [2])] * 2 and seen[2][0] == "PeerLostError"


def with_no_network(rank, store, place):
    if rank:
        place.configure("ip link set eth0 down")
    return outcome(store=store)


@pytest.mark.parametrize("store", ["store", "store-without-check"], indirect=True)
def test_a_store_and_a_directory_are_enough_to_meet(cluster, store, tmp_path):
    places, env = [cluster.host(), cluster.host()], {"PLAIT_SOCKET_DIR": str(tmp_path / "sockets")}
    assert job.run(2, with_no_network, store, places[1], init=False, places=places, env=env) == [
        2,
        2,
    ]
    assert not os.listdir(tmp_path / "sockets")


def addresses_bound(rank, store):
    bound = note_binds()
    with plait.init(store=store):
        pass
    return bound, threading.active_count()


def test_a_store_on_one_host_opens_no_port_and_leaves_no_thread(tmp_path):
    assert job.run(2, addresses_bound, CheckedStore(tmp_path), init=False) == [([], 1)] * 2


class DeafStore:
    """Its `get` is like native code that never looks at signals."""

    def set(self, key, value):
        pass

    def get(self, key):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGALRM])
        time.sleep(100)


def interrupted(rank, store):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with root_address.reserve() as port, pytest.raises(KeyboardInterrupt):
        os.environ["MASTER_PORT"] = str(port.getsockname()[1])
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        plait.init(store=store)


@pytest.mark.parametrize("store", [None, DeafStore()])
def test_ctrl_c_interrupts_the_wait_for_others(store):
    job.run(2, interrupted, store, init=False, deadline=20)


def interrupted_halfway(rank):
    if rank == 1:
        before(*SHARING, lambda: signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt if rank == 1 else plait.PeerLostError) as caught:
        plait.init()
    return str(caught.value)


def test_an_interrupted_rank_is_named():
    first, _, last = job.run(3, interrupted_halfway, init=False)
    assert first == last == "rank 1 failed during start-up: KeyboardInterrupt"


def through_pytorch(rank, victim, where):
    import torch.distributed as dist

    if rank == victim:
        before(*where(), die)
    with pytest.raises(plait.PlaitError) as caught:
        dist.init_process_group("plait")
    return caught.value


WITH_PYTORCH = {"init": False, "may_die": [0], "preload": ("torch",)}


def in_sharing():
    return SHARING


def with_a_join_request_unanswered():
    return through_store.StoreTask, "set"


@pytest.mark.slow
def test_pytorch_names_rank_0_although_its_store_dies_with_it():
    errors = job.run(3, through_pytorch, 0, in_sharing, **WITH_PYTORCH)[1:]
    assert [(type(error), error.ranks) for error in errors] == [(plait.PeerLostError, [0])] * 2


@pytest.mark.slow
def test_a_store_that_dies_before_ranks_have_met_is_named():
    error = job.run(2, through_pytorch, 0, with_a_join_request_unanswered, **WITH_PYTORCH)[1]
    assert "rank 1 cannot use the store" in str(error)
