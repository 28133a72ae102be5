"""After a loss the survivors get one communicator, and a partition never leaves two."""

import os
import signal
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import plait
from plait.bootstrap.transports.local_peers import LocalPeers
from plait.runtime.faults.membership import MembershipAgreement
from tests.multiprocess.calls.test_concurrency import holdings, until_holdings_are
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until

QUICK = job.SHORT_HEARTBEAT


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until_loss(comm):
    with pytest.raises(plait.PeerLostError) as caught:
        while True:
            comm.all_reduce(np.ones(50_000))
    return caught.value


def members_of(comm):
    """Proves that the communicator works, and returns its members' first ranks."""
    while True:
        try:
            first = int(os.environ["RANK"])
            assert (comm.all_reduce(np.ones(100_000)) == comm.size).all()
            members = comm.all_gather(first).tolist()
            comm.barrier()
            return members
        except plait.PeerLostError:
            comm = comm.shrink()


def losing(comm, victims):
    comm.barrier()
    if comm.rank in victims:
        die()
    assert set(until_loss(comm).ranks) <= set(victims)
    rest = comm.shrink()
    assert rest.parent_ranks[rest.rank] == comm.rank and rest.size == comm.size - len(victims)
    with pytest.raises(plait.PlaitError):
        comm.barrier()
    with pytest.raises(plait.PlaitError, match="already"):
        comm.shrink()
    assert rest.split(0).all_gather(comm.rank).tolist() == rest.parent_ranks
    return rest.parent_ranks


@pytest.mark.parametrize("victims", [[0], [2, 3], [1, 2, 3, 4]], ids=str)
def test_the_survivors_go_on(victims, transport):
    survivors = [rank for rank in range(5) if rank not in victims]
    results = job.run(5, losing, victims, env=transport, may_die=victims)
    assert [results[rank] for rank in survivors] == [survivors] * len(survivors)


def unlinked(comm, delay):
    if comm.rank > 1:
        die()
    time.sleep(0.5 + delay * comm.rank)
    return members_of(comm.shrink())


@pytest.mark.parametrize("delay", [0, 11])  # For a rank never heard from, heartbeats allow 8 s.
def test_ranks_whose_neighbours_all_died_too_are_proved_dead(delay):
    assert job.run(8, unlinked, delay, env=job.TCP, may_die=range(2, 8))[:2] == [[0, 1]] * 2


def dying_meanwhile(comm, second, notes):
    comm.barrier()
    if comm.rank == 3:
        die()
    if comm.rank == second:
        say, left = MembershipAgreement._say, iter(range(notes, -1, -1))
        patch(
            MembershipAgreement, "_say", lambda self, note: say(self, note) if next(left) else die()
        )
    until_loss(comm)
    comm = comm.shrink()
    return die() if second == int(os.environ["RANK"]) else members_of(comm)


@pytest.mark.parametrize("env", [job.SHM, job.two_hosts], ids=["shm", "mixed"])
@pytest.mark.parametrize("notes", range(10))
def test_another_rank_may_die_at_any_step_of_shrinking(notes, env):
    second = notes % 2
    results = job.run(5, dying_meanwhile, second, notes, env=env, may_die=[3, second])
    survivors = [1 - second, 2, 4]
    assert [results[rank] for rank in survivors] == [survivors] * 3


def one_by_one(rank):
    before, comm = holdings(), plait.init()
    while comm.size > 1:
        comm.barrier()
        if comm.rank == 0:
            die()
        until_loss(comm)
        comm = comm.shrink()
        assert comm.parent_ranks == list(range(1, comm.size + 1))
    assert comm.shrink().all_reduce(3) == 3
    until_holdings_are(before)


def test_it_can_be_done_down_to_one_rank_and_leaves_nothing(transport):
    job.run(4, one_by_one, init=False, env=transport, may_die=[0, 1, 2])


def after_a_mismatch(comm):
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(np.ones(1 + comm.rank))
    with pytest.raises(ValueError, match="positive"):
        comm.shrink(timeout=0)
    return members_of(comm.shrink())


def test_it_drops_nobody_after_a_mismatch():
    assert job.run(3, after_a_mismatch) == [[0, 1, 2]] * 3


def one_is_busy(comm):
    comm.barrier()
    if comm.rank == 3:
        die()
    if comm.rank == 1:
        job.hold_the_gil(job.HEARTBEAT_SECONDS + 1.5)
    until_loss(comm)
    return members_of(comm.shrink())


def test_it_waits_for_a_rank_that_is_busy():
    assert job.run(4, one_is_busy, env=job.TCP | QUICK, may_die=[3])[:3] == [[0, 1, 2]] * 3


def one_comes_back(comm, how):
    pids = comm.all_gather(os.getpid())
    if comm.rank == 1:
        if how == "late":
            job.until_ended(pids[0])
            job.until_ended(pids[2])
        else:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(plait.PeerLostError, match="without rank 1, this one"):
            comm.shrink()
        return None
    with comm.shrink(timeout=job.HEARTBEAT_SECONDS if how == "late" else None) as rest:
        members = members_of(rest)
    # Their sockets are closed by the time that it looks, and yet it does not go on alone.
    with suppress(ProcessLookupError):  # The other has woken it, and it has ended already.
        os.kill(pids[1], signal.SIGCONT)
    return members


@pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])
@pytest.mark.parametrize("how", ["late", "frozen"])
def test_a_majority_drops_a_silent_rank_for_good(how, env):
    assert job.run(3, one_comes_back, how, env=env | QUICK) == [[0, 2], None, [0, 2]]


def half_frozen(comm):
    comm.barrier()
    if comm.rank == 2:
        die()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(plait.PeerLostError, match="majority") as caught:
        comm.shrink()
    assert caught.value.ranks == [1]


def test_half_of_those_not_proved_dead_is_no_majority():
    job.run(3, half_frozen, env=QUICK, may_die=[1, 2])


def freezing_meanwhile(comm):
    if comm.rank == 1:
        patch(LocalPeers, "share_memory", lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    comm.barrier()
    return members_of(comm.shrink(timeout=job.HEARTBEAT_SECONDS))


def test_the_timeout_drops_the_frozen_rank_and_not_those_behind_it():
    results = job.run(5, freezing_meanwhile, may_die=[1])
    assert [results[rank] for rank in (0, 2, 3, 4)] == [[0, 2, 3, 4]] * 4


def outnumbered(comm):
    comm.barrier()
    if comm.rank > 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    rest = comm.shrink()
    rest.barrier()
    if rest.rank < 2:
        die()
    until_loss(rest)
    with pytest.raises(plait.PeerLostError, match="2 ranks that were dropped earlier"):
        rest.shrink()


def test_ranks_that_were_dropped_for_silence_count_against_later_survivors():
    job.run(5, outnumbered, env=QUICK, may_die=[0, 1, 3, 4])


def partitioned(comm, ready, cut):
    comm.barrier()
    ready.wait()
    if comm.rank == 0:
        cut()
    until_loss(comm)
    try:
        return members_of(comm.shrink())
    except plait.PeerLostError as error:
        assert "majority" in str(error)
        return None


@pytest.mark.parametrize(
    ("sides", "goes_on"), [("aabbb", [2, 3, 4]), ("abab", []), ("aaaaabbb", [0, 1, 2, 3, 4])]
)
def test_a_partition_leaves_one_job_or_none(cluster, sides, goes_on):
    hosts = {side: cluster.host() for side in "ab"}
    cut = cluster.unplugging(hosts["b"])
    places = [hosts[side] for side in sides]
    results = job.run(
        len(sides), partitioned, job.muster(len(sides)), cut, env=QUICK, places=places
    )
    assert results == [goes_on if rank in goes_on else None for rank in range(len(sides))]


def after_the_partition(comm, ready, cut, mend, forget, folder):
    comm.barrier()
    ready.wait()
    if comm.rank == 2:
        wait_until((folder / "mended").exists)
        with pytest.raises(plait.PeerLostError, match=r"majority|this one"):
            comm.shrink()
        return (folder / "gave up").touch()
    if comm.rank == 0:
        cut()
    until_loss(comm)
    rest = comm.shrink()
    comm.close()
    if rest.rank == 0:
        forget()
        mend()
        (folder / "mended").touch()
    wait_until((folder / "gave up").exists)
    return members_of(rest)


def test_a_rank_that_slept_through_a_partition_does_not_take_resets_for_deaths(cluster, tmp_path):
    here, there = cluster.host(), cluster.host()
    # As the kernel does with connections that have been unanswered for a quarter of an hour.
    forget = partial(here.configure, f"ss --kill --tcp state established dst {there.address()}")
    steps = cluster.unplugging(there), cluster.unplugging(there, "up"), forget
    places = [here, here, there]
    results = job.run(
        3, after_the_partition, job.muster(3), *steps, tmp_path, env=QUICK, places=places
    )
    assert results == [[0, 1], [0, 1], None]


def input_kept(comm, shared):
    x, out = ((comm if shared else np).empty(1 << 19, np.float32) for _ in "xo")
    x[:] = values = np.arange(x.size) + comm.rank
    comm.barrier()
    if comm.rank == 1:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(plait.PeerLostError):
        while True:
            for algorithm in ("two_shot", "ring", "one_shot", "recursive_halving"):
                comm.all_reduce(x, out=out, algorithm=algorithm)
            comm.reduce_scatter(x, out=out[: x.size // 4])
    rest = comm.shrink()
    assert (x == values).all()
    assert (rest.all_reduce(x, out=out) == 3 * np.arange(x.size) + 5).all()


@pytest.mark.parametrize("shared", [False, True])
def test_the_input_of_a_failed_call_is_intact_and_can_be_used_again(shared, transport):
    job.run(4, input_kept, shared, env=transport, may_die=[1])
