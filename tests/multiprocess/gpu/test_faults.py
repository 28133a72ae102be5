"""A kernel's wait ends as the engine's does, and its result cannot be taken for a sum."""

import os
import signal
import time

import numpy as np
import pytest

import plait
from plait.gpu import layout
from plait.runtime import adapters
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor
from tests.support import job

pytestmark = pytest.mark.slow


def ones(count, dtype=np.float32):
    return tensor(np.ones(count, dtype))


def warm(comm):
    comm.all_reduce(ones(8))
    comm.barrier()


def failure(comm, call):
    try:
        call()
        comm.synchronize()
    except plait.PlaitError as error:
        return type(error).__name__, getattr(error, "ranks", None), str(error)


def disagree(comm, how):
    warm(comm)
    x, odd = ones(8), comm.rank == 2
    for root in range(3 * (how == "connection")):  # So that no rank is late for compiling.
        comm.broadcast(x, root)
    if how == "refused" and odd:
        with pytest.raises(ValueError, match="no algorithm"):
            comm.all_reduce(x, algorithm="nonesuch")
    call = {
        "length": lambda: comm.all_reduce(x[: 8 - odd]),
        "connection": lambda: comm.broadcast(x, root=(comm.rank + 1) % 3),
        "cpu": lambda: comm.all_reduce(np.ones(8, np.float32) if odd else x),
        "refused": lambda: comm.all_reduce(x),
    }[how]
    found = failure(comm, call)
    assert odd or np.isnan(array(x)).all()
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(x)
    return found


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("length", "rank 2     all_reduce(float32[7], sum)"),
        ("connection", "rank 2  broadcast(float32[8], root 0)"),
        ("cpu", "ranks 0-1  all_reduce(float32[8], sum) by a GPU"),
        ("refused", "ranks disagree"),
    ],
)
def test_mismatch(how, words):
    for kind, _, text in ranks.run(3, disagree, how):
        assert kind == "MismatchError" and words in text, text


def desert(comm, how, gone):
    warm(comm)
    gone.wait()
    if comm.rank == 1:
        time.sleep(0.3)  # So that its peer's kernel is most likely spinning.
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "aborts":
            comm.abort()
        gone.wait()
        return None
    if how == "late":
        adapters.set_timeout(comm, 1.0)
    x = ones(8)
    found = failure(comm, lambda: comm.all_reduce(x))
    assert np.isnan(array(x)).all()
    if how != "killed":
        gone.wait()
    else:
        assert array(comm.shrink().all_reduce(ones(1))) == 1
    return found


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("killed", "PeerLostError", "rank 1 left while call"),
        ("aborts", "PeerLostError", "it called abort()"),
        ("late", "StallError", "waited 1 s for rank 1"),
    ],
)
def test_a_peer_that_never_comes(how, kind, words):
    found = ranks.run(2, desert, how, job.muster(2), may_die=[1] * (how == "killed"))[0]
    assert found[:2] == (kind, [1]) and words in found[2], found


def queued_behind(comm, ready):
    warm(comm)
    comm.broadcast(x := ones(8))
    comm.barrier()
    kernels, launch = comm.internal.gpu._kernels, list(comm.internal.gpu._launches.values())[-1]
    assert failure(comm, lambda: comm.all_reduce(ones(8 + comm.rank)))[0] == "MismatchError"
    # As a GPU would run what was enqueued before the host knew. The root has nothing to wait for.
    ready.wait()
    before = array(kernels.memory.own[layout.FIRST_INBOX :])
    ready.wait()
    kernels.run(launch, 0, x.data_ptr(), x.data_ptr(), 32, 32)
    array(x)  # It waits for the kernel.
    ready.wait()
    assert (array(kernels.memory.own[layout.FIRST_INBOX :]) == before).all()
    assert np.isnan(array(x)).all() if comm.rank else (array(x) == 1).all()


def test_nothing_is_sent_after_a_failure():
    ranks.run(2, queued_behind, job.muster(2))


def only_send(comm, ending, ready):
    warm(comm)
    comm.broadcast(ones(8), root=comm.rank)
    comm.synchronize()
    ready.wait()
    with pytest.raises(plait.MismatchError, match="GPU"):
        getattr(comm, ending)()


@pytest.mark.parametrize("ending", ["barrier", "close"])
def test_ranks_that_only_send_find_out_later(ending):
    ranks.run(2, only_send, ending, job.muster(2))


def collide(comm):
    warm(comm)
    if comm.rank == 0:  # As if one block of another call were running.
        comm.internal.gpu._kernels.memory.own[layout.RUNNING :][:8] = tensor(
            np.array([0x4201]).view(np.uint8)
        )
    x = ones(8)
    found = failure(comm, lambda: comm.all_reduce(x))
    assert np.isnan(array(x)).all() and "two of its calls ran on the GPU at once" in found[2]


def test_two_calls_at_once_are_refused():
    ranks.run(2, collide)


def slow_peer(comm):
    warm(comm)
    for late in (0, 1):
        time.sleep(0.4 * (comm.rank == late))
        assert (array(comm.all_reduce(ones(8))) == 2).all()
    # The root is gone before the other has begun.
    time.sleep(0.4 * comm.rank)
    assert (array(comm.broadcast(ones(8) * (1 - comm.rank))) == 1).all()
    with pytest.raises(TypeError, match=r"one is on GPU \d and another in the CPU's memory"):
        comm.all_reduce(ones(8), out=np.ones(8, np.float32))
    comm.close()


def test_a_slow_peer_is_no_fault():
    ranks.run(2, slow_peer)
