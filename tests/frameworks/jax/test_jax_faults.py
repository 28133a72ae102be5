"""What goes wrong in a JAX job surfaces as Plait's own error, which names the process at fault."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax

import plait
import plait.jax
from plait.integrations.jax import _compat, communicators
from plait.runtime import adapters
from tests.frameworks.jax import jax_jobs
from tests.frameworks.jax.jax_jobs import local, mapped, mesh_of, spread
from tests.support import job
from tests.support.shell import wait_until

pytestmark = pytest.mark.slow


def connected(body=lambda x: lax.psum(lax.psum(x, "i") + 1, "i"), count=2):
    """A call that has worked once."""
    mesh = mesh_of()
    call = partial(plait.jax.jit(mapped(body, mesh)), spread(np.ones(count, np.float32), mesh))
    call()
    return call


def comm():
    return communicators.communicator_of((0, 1))


def different_programs():
    calls = connected(count=2), connected(count=6)
    with pytest.raises(plait.MismatchError, match="all_reduce"):
        calls[jax.process_index()]()
    with pytest.raises(plait.PlaitError):
        calls[0]()


def test_different_programs():
    jax_jobs.run(2, different_programs)


def with_no_secret_and_then_a_token():
    with pytest.raises(plait.MismatchError, match="export PLAIT_TOKEN="):
        connected()
    os.environ["PLAIT_TOKEN"] = "ours"
    _compat.coordinator()[0].wait_at_barrier("refused", 60_000)
    return local(connected()())[0].tolist()


def test_hosts_need_a_secret_in_common(cluster, tmp_path):
    def env(rank):
        return {"XDG_CONFIG_HOME": str(tmp_path / str(rank))}

    places = [cluster.host(), cluster.host()]
    assert jax_jobs.run(2, with_no_secret_and_then_a_token, places=places, env=env) == [[6]] * 2


def different_trip_counts():
    """The process that leaves its loop early goes on to a collective of another shape."""

    def body(x):
        x = lax.fori_loop(0, 2 + lax.axis_index("i"), lambda _, x: lax.psum(x, "i"), x)
        return lax.all_gather(x, "i", tiled=True)

    with pytest.raises(plait.MismatchError, match="all_gather"):
        connected(body)


def test_different_trip_counts():
    jax_jobs.run(2, different_trip_counts)


def only_a_reference(closes_over):
    """With no result to wait for, the call must still last as long as its program."""
    mesh = mesh_of()

    def step(ref):
        ref[...] = mapped(lambda x: lax.psum(jax.numpy.tanh(x @ x), "i"), mesh)(ref[...])

    def call_on(ref):
        if closes_over:
            return plait.jax.jit(lambda: step(ref))
        return partial(plait.jax.jit(step), ref)

    refs = [jax.new_ref(spread(np.ones((2 * n, n), np.float32), mesh) + 0) for n in (200, 300)]
    calls = list(map(call_on, refs))
    assert [call() for call in calls] == [None, None]
    with pytest.raises(plait.MismatchError, match="all_reduce"):
        calls[jax.process_index()]()


@pytest.mark.parametrize("closes_over", [False, True])
def test_a_program_that_only_writes_a_reference(closes_over):
    jax_jobs.run(2, partial(only_a_reference, closes_over))


def killed(ready):
    call = connected()
    ready.wait()
    if jax.process_index() == 1:
        job.until_waiting(comm(), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(plait.PeerLostError) as caught:
        call()
    return caught.value.ranks


def test_a_killed_process():
    assert jax_jobs.run(2, partial(killed, job.muster(2)), may_die=[1])[0] == [1]


def absent(done):
    call = connected()
    adapters.set_timeout(comm(), 1)
    if jax.process_index() == 0:
        with pytest.raises(plait.StallError) as caught:
            call()
        assert caught.value.ranks == [1]
    done.wait()


def test_an_absent_process():
    jax_jobs.run(2, partial(absent, job.muster(2)))


def interrupted(done):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    call = connected()
    first = comm().broadcast(np.array([os.getpid()]), root=0)[0]
    if jax.process_index() == 0:
        with pytest.raises(KeyboardInterrupt):
            call()
        done.wait()
        return
    job.until_waiting(comm(), 0)
    os.kill(first, signal.SIGINT)
    done.wait()
    with pytest.raises(plait.PlaitError, match="KeyboardInterrupt"):
        call()


def test_ctrl_c_ends_a_wait():
    jax_jobs.run(2, partial(interrupted, job.muster(2)))


def a_failing_callback():
    fails = threading.Event()

    def check(x):
        if fails.is_set():
            raise ValueError("bad batch")
        return x

    call = connected(lambda x: lax.psum(jax.pure_callback(check, x, x), "i"))
    if jax.process_index() == 1:
        fails.set()
        with pytest.raises(Exception, match="bad batch"):
            call()
        fails.clear()
        with pytest.raises(plait.PlaitError):  # Unseen, the mismatch would fail this process.
            call()
    else:
        with pytest.raises(plait.MismatchError, match="a JAX program"):
            call()


def test_a_program_that_fails_on_one_process_leaves_none_waiting():
    jax_jobs.run(2, a_failing_callback)


def two_threads(refused):
    call = connected()
    with ThreadPoolExecutor(2) as pool:
        if jax.process_index() == 0:
            calls = [pool.submit(call) for _ in range(2)]
            wait_until(lambda: any(each.done() for each in calls))
            second, first = sorted(calls, key=lambda each: not each.done())
            assert "from one thread" in str(second.exception())
            refused.wait()
        else:
            refused.wait()
            first = pool.submit(call)
        assert local(first.result()) == [6]
    assert local(call()) == [6]


def test_a_second_thread_is_refused():
    jax_jobs.run(2, partial(two_threads, job.muster(2)))
