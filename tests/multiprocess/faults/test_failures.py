"""Every wait can end, and no mismatch gives a result."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from plait._native import ControlPlane
from tests.support import job
from tests.support.shell import wait_until


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def after_a_caught_error(comm):
    with pytest.raises(ValueError, match="mean"):
        comm.all_reduce(ones(4), "mean")
    comm.all_reduce(ones(4))


def four(comm):
    comm.all_reduce(ones(4))


# What ranks 0 and 1 call, what rank 2 calls, and how the error shows that.
MISMATCHES = {
    "length": (four, lambda c: c.all_reduce(ones(8)), "all_reduce(float32[8], sum)"),
    "plan": (four, lambda c: c.all_reduce(ones(1 << 20)), "all_reduce(float32[1048576], sum)"),
    "empty": (four, lambda c: c.all_reduce(ones(0)), "all_reduce(float32[0], sum)"),
    "type": (four, lambda c: c.all_reduce(ones(4, dtype="i4")), "all_reduce(int32[4], sum)"),
    "operator": (four, lambda c: c.all_reduce(ones(4), "max"), "all_reduce(float32[4], max)"),
    "collective": (four, lambda c: c.barrier(), "barrier"),
    "algorithm": (four, lambda c: c.all_reduce(ones(4), algorithm="ring"), "sum) by ring"),
    "refusal": (four, after_a_caught_error, "all_reduce(...), refused for a bad argument"),
    "shape": (lambda c: c.all_reduce(ones(3, 4)), lambda c: c.all_reduce(ones(4, 3)), "[4, 3]"),
    "scalar": (lambda c: c.all_reduce(1), lambda c: c.all_reduce(1, "min"), "(scalar, min)"),
    "counts": (
        lambda c: c.all_gather(ones(1), counts=[1, 1, 2]),
        lambda c: c.all_gather(ones(2), counts=[2, 1, 2]),
        "all_gather(float32[*], counts #",
    ),
    # Every rank waits to receive, so no header ever arrives.
    "root": (lambda c: c.broadcast(ones(4), 2), lambda c: c.broadcast(ones(4), 0), "root 0)"),
}


def mismatching(comm, case):
    comm.barrier()
    if comm.rank == 2:  # The error shows a rank's call only if that rank has made it by then.
        job.until_waiting(comm, 0)
        job.until_waiting(comm, 1)
    with pytest.raises(plait.MismatchError) as caught:
        MISMATCHES[case][comm.rank == 2](comm)
    with pytest.raises(plait.MismatchError):
        comm.barrier()
    return caught.value


@pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])
@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_shows_every_ranks_call(case, env):
    for error in job.run(3, mismatching, case, env=env):
        headline, most, odd, _ = str(error).splitlines()
        assert headline == 'ranks disagree on call 2 of communicator "world"'
        assert most.startswith("  ranks 0-1  ") and odd.startswith("  rank 2  ")
        assert MISMATCHES[case][2] in odd and error.ranks == [2]


def both_roots(comm):
    with pytest.raises(plait.MismatchError, match="call 1 ") as caught:
        comm.broadcast(ones(4), root=comm.rank)
        comm.barrier()
    assert caught.value.ranks == [0, 1]


def test_ranks_that_only_send_learn_of_a_mismatch_at_their_next_call():
    job.run(2, both_roots)


def private_counts(comm):
    out = np.zeros(3 if comm.rank else 2)
    with pytest.raises(plait.MismatchError, match="rank 0 sent rank 1 8 bytes where it expects 16"):
        comm.all_to_all(np.ones(2), out=out, send_counts=[1, 1], recv_counts=[1 + comm.rank, 1])
        comm.barrier()
    assert comm.rank == 0 or not out[:2].any()


def test_all_to_all_counts_must_fit_each_other(transport):
    job.run(2, private_counts, env=transport)


def one_leaves(comm, how, ready):
    comm.barrier()
    ready.wait()
    if comm.rank == 2 and how == "exit":
        return None
    if comm.rank == 2:
        end = comm.abort if how == "abort" else lambda: os.kill(os.getpid(), signal.SIGKILL)
        threading.Timer(0.05, end).start()
    x = ones(1 << 20)
    with pytest.raises(plait.PlaitError) as caught:
        while True:
            comm.all_reduce(x, "max", algorithm="ring")
            comm.all_gather(x[: 1 << 18], out=x)
    return caught.value


@pytest.mark.parametrize("how", ["exit", "kill", "abort"])
def test_every_survivor_names_the_rank_that_left(how, transport):
    errors = job.run(4, one_leaves, how, job.muster(4), env=transport, may_die=[2])
    del errors[2]
    assert [(type(error), error.ranks) for error in errors] == [(plait.PeerLostError, [2])] * 3


def receive_from_the_departed(comm, source):
    if comm.rank == 0:
        with pytest.raises(plait.PeerLostError) as caught:
            comm.recv(ones(1), source)
        assert caught.value.ranks == ([1] if source else [1, 2])


@pytest.mark.parametrize("source", [1, None])
def test_a_receive_ends_when_its_senders_have_left(source, transport):
    job.run(3, receive_from_the_departed, source, env=transport)


def root_leaves_first(comm):
    if comm.rank:
        job.until_left(comm, 0)
    assert comm.broadcast(np.full(100, comm.rank + 5))[-1] == 5


def test_a_rank_that_has_done_its_part_may_leave(transport):
    job.run(3, root_leaves_first, env=transport)


def test_a_receive_that_nobody_answers_times_out(no_launcher):
    with plait.init(timeout=0.1) as comm, pytest.raises(plait.StallError, match="with tag 4"):
        comm.recv(ones(1), 0, 4)


def interrupted(comm):
    if comm.rank:
        with pytest.raises(plait.PeerLostError, match="interrupted by KeyboardInterrupt"):
            comm.recv(ones(1), 0)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    work = comm.barrier(async_op=True)

    def interrupt(call):
        wait_until(lambda: ControlPlane(comm).statuses()[0].issued == call)
        os.kill(os.getpid(), signal.SIGINT)

    for call, wait in enumerate((work.wait, comm.barrier), 1):
        assert not work.done()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, interrupt, [call]).start()
            wait()
    with pytest.raises(plait.PlaitError, match="aborted"):
        work.wait()


def test_ctrl_c_ends_any_wait():
    job.run(2, interrupted)


def lender_gives_up(rank, shared):
    job.pull_regardless()
    comm = plait.init()
    x = (comm if shared else np).empty(1 << 14, np.int64)
    x.fill(1)
    comm.broadcast(x)
    borrower = comm.broadcast(os.getpid(), root=1)
    if rank == 1:
        with pytest.raises(plait.PeerLostError, match="rank 0 aborted"):
            work = comm.broadcast(x, async_op=True)
            comm.send(np.empty(0), 0)
            work.wait()
        return
    # The borrower is in the call, but frozen until the loan is there and the array has changed.
    comm.recv(np.empty(0), 1)
    with job.frozen(borrower):
        comm.broadcast(x, async_op=True)
        comm.abort()
        x.fill(2)
    comm.close()  # It does not raise what this rank did itself.


@pytest.mark.parametrize("shared", [False, True])
def test_an_array_that_changes_after_its_lender_gave_up_is_no_result(shared):
    job.run(2, lender_gives_up, shared, init=False)


def ever_new_labels(comm):
    """Labels hold shapes, so a program can make any number of them."""
    x, resident = ones(1), []
    for number in range(30_000):
        comm.all_reduce(x, "max", _label=f"{number:>1000}")
        if number % 10_000 == 9999:
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]))
    assert (resident[-1] - resident[0]) * os.sysconf("SC_PAGESIZE") < 4 << 20
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(x, _label=f"rank {comm.rank}'s own")


def test_labels_are_compared_but_not_kept_for_ever():
    job.run(2, ever_new_labels)


def one_has_kept_the_label(comm):
    if comm.rank == 1:
        with plait.init(rank=0, size=1) as alone:
            for number in range(5000):
                alone.all_reduce(ones(1), _label=str(number))
    with pytest.raises(plait.MismatchError) as caught:
        comm.all_reduce(ones(1), _label="another" if comm.rank == 2 else "a call")
    assert caught.value.ranks == [2]


def test_a_rank_that_has_not_kept_a_label_is_not_blamed():
    job.run(3, one_has_kept_the_label)


def idle(comm):
    comm.barrier()
    time.sleep(comm.rank)
    before = time.process_time()
    comm.barrier()
    return time.process_time() - before


def test_a_long_wait_sleeps():
    assert job.run(2, idle)[0] < 0.25
