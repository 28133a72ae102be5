"""Communicators share their process's connections, and yet do not get in each other's way."""

import faulthandler
import os
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_layouts import shared_bytes
from tests.support import job
from tests.support.shell import wait_until

MIB = 1 << 20


def held():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def use(comm, x):
    comm.sendrecv(x, (comm.rank + 1) % comm.size, x.copy(), (comm.rank - 1) % comm.size)
    return comm.all_reduce(x, async_op=True)


def many_groups(rank, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    comm = plait.init()
    use(comm, np.ones(4)).wait()
    groups = [comm.split(0, (rank + number) % comm.size) for number in range(count)]
    if rank == 0:
        time.sleep(0.3)  # The others' calls are all pending at once.
    works = [use(group, np.full(4, number)) for number, group in enumerate(groups)]
    assert [work.wait()[0] for work in works] == [comm.size * each for each in range(count)]
    return held()


@pytest.mark.parametrize(
    ("transport", "size", "count"),
    [("shm", 8, 300), ("mixed", 4, 300), ("fabric", 2, 300)],
    indirect=["transport"],
)
def test_groups_outnumber_descriptors_and_threads(transport, size, count):
    for descriptors, threads in job.run(size, many_groups, count, init=False, env=transport):
        assert descriptors < 100 and threads < 10


def opening(comm):
    comm.all_gather_object(None)
    before = held()
    made = [comm.split(0), comm.split(comm.rank), plait.init(), plait.init(rank=0, size=1)]
    assert held()[0] <= before[0]
    assert [each.all_reduce(1) for each in made] == [2, 1, 2, 1]
    comm.close()
    assert [each.all_reduce(1) for each in made] == [2, 1, 2, 1]


def test_opening_a_communicator_takes_no_descriptor(transport):
    job.run(2, opening, env=transport)


def test_traced_communicators_share_one_descriptor(tmp_path):
    job.run(2, opening, env={"PLAIT_TRACE": str(tmp_path)})


def started_again(comm):
    reverse = plait.init(rank=comm.size - 1 - comm.rank, size=comm.size)
    assert reverse.internal.pool is comm.internal.pool
    assert reverse.all_gather_object(comm.rank) == [2, 1, 0]
    assert reverse.local_size == comm.local_size

    os.environ["PLAIT_TRANSPORT"] = "tcp"
    apart = plait.init()
    assert apart.internal.pool is not comm.internal.pool
    assert "over TCP" in repr(apart) and apart.all_reduce(1) == 3


def test_a_start_up_shares_connections_unless_the_settings_differ():
    job.run(3, started_again, env=job.two_hosts)


def after_a_loss(comm):
    group = comm.split(0)
    if comm.rank:
        group.close()
    else:
        with pytest.raises(plait.PeerLostError) as caught:
            group.recv(np.empty(1), 1)
        assert caught.value.ranks == [1]
    assert comm.all_reduce(1) == comm.split(0).all_reduce(1) == 2
    assert plait.init().internal.pool is comm.internal.pool


def test_a_rank_that_closes_one_group_is_lost_only_there(transport):
    job.run(2, after_a_loss, env=transport)


def closed_before_any_contact(comm):
    """Start-up has given ranks 0 and 3 no control socket."""
    pair = comm.split(0 if comm.rank in (0, 3) else None)
    if comm.rank == 3:
        pair.close()
    if comm.rank == 0:
        time.sleep(0.2)
        with pytest.raises(plait.PeerLostError) as caught:
            pair.recv(np.empty(1), 1)
        assert caught.value.ranks == [1]
    comm.barrier()


def test_a_group_that_was_closed_before_its_ranks_ever_spoke_is_found_out():
    job.run(6, closed_before_any_contact, env=job.TCP)


def spoken_to_after_closing(comm, size, call, closed):
    """Start-up has given rank 0 no control socket to rank 3."""
    members = [0, 3] if size == 2 else list(range(size))
    group = comm.split(0 if comm.rank in members else None)
    comm.all_to_all(np.ones(comm.size), algorithm="direct")
    if comm.rank == 3:
        group.close()
        closed.set()
    elif comm.rank == 0:
        assert closed.wait(20)
        with pytest.raises(plait.PlaitError, match=r"never received|left"):
            group.send(np.ones(4), members.index(3)) if call == "send" else group.broadcast(
                np.ones(4)
            )
            group.close()
    comm.barrier()
    if group:
        group.abort()


@pytest.mark.parametrize(("size", "call"), [(2, "send"), (2, "broadcast"), (6, "send")])
def test_a_message_for_a_group_that_its_receiver_has_closed_is_reported(size, call):
    job.run(6, spoken_to_after_closing, size, call, job.event(), env=job.TCP)


def briefly_out_of_descriptors(comm):
    unlucky = comm.split(0)
    comm.all_reduce(1)
    if comm.rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with ExitStack() as files, pytest.raises(plait.PlaitError, match="Too many open files"):
            with suppress(OSError):
                while True:
                    files.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            unlucky.send(np.ones(4), 1)
    else:
        time.sleep(0.3)
    assert comm.all_reduce(1) == 2
    unlucky.abort()
    assert comm.sendrecv(np.ones(1), 1 - comm.rank, np.zeros(1)) == 1


def test_a_shortage_of_descriptors_ends_only_the_group_that_met_it():
    job.run(2, briefly_out_of_descriptors, env=job.TCP)


def outliving_a_peer(comm):
    alone = comm.split(comm.rank)
    x = comm.empty(50 * MIB * comm.rank, np.uint8)
    x.fill(1)
    comm.barrier()
    if comm.rank:
        os._exit(0)
    job.until_left(comm, 1)
    assert shared_bytes() > 50 * MIB
    comm.close()
    assert shared_bytes() < MIB and alone.all_reduce(1) == 1


def test_a_dead_ranks_memory_goes_with_the_last_group_that_it_was_in():
    job.run(2, outliving_a_peer, may_die=[1])


def sent_and_closed(comm):
    x = np.arange(20_000.0) * (comm.rank == 0)
    for _ in range(3):  # Each group may get the memory of the one before.
        group = comm.split(0)
        if comm.rank:
            job.until_left(group, 0)
            x.fill(0)
        group.broadcast(x, algorithm="direct")
        if comm.rank == 0:
            group.send(x[:100], 1)
        else:
            assert group.recv(y := np.empty(100), 0) == 0 and (y == x[:100]).all()
        assert (x == np.arange(20_000)).all()
        group.close()


def test_what_a_rank_sent_before_it_closed_a_group_arrives(transport):
    job.run(2, sent_and_closed, env=transport)


def behind_a_flood(comm, sent):
    flooded, x = comm.split(0), np.ones(256 * MIB, np.uint8) * comm.rank
    small = np.ones(10_000)
    comm.all_reduce(small.copy())
    before = resident_bytes()
    if comm.rank:
        work = flooded.broadcast(x, 1, async_op=True)
        job.until_waiting(flooded, 1)
        comm.broadcast(small, 1)
        sent.set()
    else:
        assert sent.wait(20)  # This rank is in no call.
        comm.broadcast(small, 1)
    for _ in range(200):
        assert comm.all_reduce(1) == 2
    assert resident_bytes() - before < 64 * MIB
    comm.barrier()
    assert (work.wait() if comm.rank else flooded.broadcast(x, 1)).min() == 1


def test_a_group_whose_receiver_is_late_holds_up_no_other(transport):
    job.run(2, behind_a_flood, job.event(), env=transport)


def beside_aborts(comm):
    rng, x = random.Random(comm.rank), np.empty(8 * MIB, np.float32)
    for turn in range(12):
        doomed = comm.split(0)
        doomed.all_reduce(x[:0].copy())
        x.fill(1)
        work = doomed.all_reduce(x, async_op=True)
        if turn % comm.size == comm.rank:
            time.sleep(rng.random() / 50)
            doomed.abort()
        y = np.arange(300_000.0)
        assert (comm.all_reduce(y) == comm.size * np.arange(300_000)).all()
        with suppress(plait.PlaitError):
            assert (work.wait() == comm.size).all()
        x.fill(7)
        assert comm.all_reduce(1) == comm.size
        assert (x == 7).all()  # Nothing lands there any more.
        doomed.abort()


def test_a_group_that_fails_in_mid_message_leaves_the_others_whole(transport):
    job.run(3, beside_aborts, env=transport)


def leaving_with_bytes_unread(comm, left):
    doomed, x = comm.split(0), np.empty(16_000, np.uint8)
    if comm.rank == 0:
        doomed.broadcast(np.ones(16 * MIB), 0, async_op=True)
        job.until_waiting(doomed, 0)
    comm.send(np.ones(1), 1) if comm.rank == 0 else comm.recv(np.ones(1), 0)
    doomed.abort()
    doomed.close()
    if comm.rank == 0:
        assert left.wait(20)
    for turn in range(30):  # More than the receiver's kernel takes, and less than the sender's.
        x.fill(turn * comm.rank)
        assert comm.broadcast(x, 1).min() == turn
    comm.close()
    left.set()


def test_a_failed_groups_bytes_do_not_cost_the_last_message_of_another():
    job.run(2, leaving_with_bytes_unread, job.event(), env=job.TCP)


def on_threads(comm):
    def work(number):
        group, shared, own = (
            groups[number],
            random.Random(number),
            random.Random(comm.rank + number),
        )
        for turn in range(40):
            x = np.full(shared.choice([1, 100, 5000, 70_000, 400_000]), turn + number, np.int32)
            time.sleep(0.004 * (own.random() < 0.2))  # The others fall asleep.
            if shared.random() < 0.3:
                y, rank = np.empty_like(x), group.rank
                group.sendrecv(x, (rank + 1) % group.size, y, (rank - 1) % group.size)
                assert (y == turn + number).all()
            result = group.all_reduce(x, async_op=(waits := own.random() < 0.5))
            assert ((result.wait() if waits else result) == group.size * (turn + number)).all()

    groups = [comm.split(0, comm.rank * (-1) ** number) for number in range(4)]
    with ThreadPoolExecutor(len(groups)) as threads:
        list(threads.map(work, range(len(groups))))


def test_threads_use_groups_side_by_side(transport):
    job.run(3, on_threads, env=transport)


def using_groups_in_turn(comm):
    x = np.ones(MIB, np.float32)
    groups = [comm.split(0) for _ in range(150)]
    for _ in range(2):
        for group in groups:
            x.fill(1)
            assert group.all_reduce(x).max() == x.min() == 2
            assert group.all_reduce(np.ones(100)).sum() == 200
    assert shared_bytes() < 80 * MIB  # Both ranks' memory.
    for group in groups:
        group.close()
    wait_until(lambda: shared_bytes() < MIB)


def test_idle_and_closed_groups_give_their_memory_back():
    job.run(2, using_groups_in_turn)


def after_short_calls(comm):
    groups, x = [comm.split(0) for _ in range(200)], np.zeros(MIB, np.float32)
    for group in groups:
        for _ in range(5):
            group.all_reduce(x[:200])
    for _ in range(100):  # These exceed the budget, and close again.
        groups.append(comm.split(0))
        groups[-1].all_reduce(x)
    for group in groups[200:]:
        group.close()
    wait_until(lambda: shared_bytes() < 200 * 2 * 6000)  # A page for each rank's slots.
    comm.barrier()


@pytest.mark.skipif(resource.getpagesize() != 4096, reason="counts pages of 4 KiB")
def test_the_pages_of_short_messages_are_given_back_too():
    job.run(2, after_short_calls, env={"PLAIT_PROTOCOL": "simple"})


def faults_in_a_cycle(comm):
    groups, x = [comm.split(0) for _ in range(50)], np.zeros(MIB, np.float32)
    faults = []
    for _ in range(5):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for group in groups:
            group.all_reduce(x)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return faults


def test_groups_that_are_used_in_a_cycle_keep_their_memory():
    for faults in job.run(4, faults_in_a_cycle):
        assert faults[-1] < faults[0] / 10 < faults[1]  # The first round was trimmed.


def after_a_cycle(comm):
    faults_in_a_cycle(comm)
    groups, x = [comm.split(0) for _ in range(150)], np.zeros(MIB, np.float32)
    held = []
    for group in groups:
        group.all_reduce(x)
        held.append(shared_bytes())
    return held[40], held[-1]


def test_a_cycle_that_has_ended_keeps_no_memory():
    for during, afterwards in job.run(4, after_a_cycle):
        assert afterwards < 0.7 * during


def with_a_truncated_file(comm, folder, victim):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    one, other, x = comm.split(0), comm.split(0), np.ones(MIB, np.float32)
    one.broadcast(x, 0)
    other.barrier()
    if comm.rank == victim:
        x = np.memmap(folder / "array", np.float32, "w+", shape=x.shape)
        os.truncate(folder / "array", 0)
    with pytest.raises(plait.PeerLostError, match="was killed") as loss:
        one.broadcast(x, 0)
        other.barrier()
    return loss.value.ranks


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_an_unreadable_array_is_its_own_ranks_fault_and_not_the_sockets(tmp_path, victim):
    results = job.run(2, with_a_truncated_file, tmp_path, victim, env=job.TCP, may_die=[victim])
    assert results[victim] is job.DIED and list(results[1 - victim]) == [victim]


def late_borrower(comm):
    doomed = comm.split(0)
    x = doomed.empty(100_000, np.float64)
    x.fill(1)
    doomed.all_reduce(x, algorithm="two_shot")
    place = heap_offset(x)
    if comm.rank == 0:
        doomed.all_reduce(x, algorithm="two_shot", async_op=True)  # It lends the array.
        doomed.abort()
        doomed.close()
        del x, doomed
        later = comm.empty(100_000, np.float64)
        assert abs(heap_offset(later) - place) >= later.nbytes
    comm.barrier()
    if comm.rank:
        doomed.abort()


def heap_offset(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= array.ctypes.data < end:
            return int(offset, 16) + array.ctypes.data - start
    raise AssertionError("the array is mapped")


def test_no_new_array_takes_the_place_of_one_that_a_failed_call_had_lent():
    job.run(2, late_borrower)
