"""Threads and signal handlers that use a communicator at the worst moment."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import plait
from tests.support import job
from tests.support.shell import wait_until

NOTHING = np.empty(0)


def two_collectives_at_once(comm):
    """Had the second been let in, the ranks would have added up different threads' arrays."""
    comm.all_reduce(np.ones(1))
    if comm.rank:
        comm.recv(NOTHING, 0)
        assert comm.all_reduce(np.array([10.0])) == 11
        with pytest.raises(plait.MismatchError, match="refused"):
            comm.all_reduce(np.array([20.0]))
        return
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(comm.all_reduce, np.array([1.0])) for _ in range(2)]
        wait_until(lambda: any(call.done() for call in calls))
        comm.send(NOTHING, 1)
    (error,) = filter(None, (call.exception() for call in calls))
    assert isinstance(error, plait.PlaitError) and "another thread is in a collective" in str(error)
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(np.array([2.0]))


def test_a_blocking_collective_is_refused_while_another_thread_is_in_one():
    job.run(2, two_collectives_at_once)


def first_calls(comm):
    def use(group):
        with group, group.split(0) as again:
            x = np.arange(6000.0)
            together.wait()
            assert np.array_equal(again.all_reduce(x.copy()), 2 * x)
            assert np.array_equal(again.all_gather(again.reduce_scatter(x)), 2 * x)
            return again.all_gather_object(again.rank)

    groups, together = [comm.split(0) for _ in range(4)], threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, groups)) == [[0, 1]] * 4


def test_threads_start_and_plan_on_a_communicator_each(transport):
    job.run(2, first_calls, env=transport)


def interrupt_next_wait(comm, handler):
    signal.signal(signal.SIGALRM, lambda *_: handler())
    job.when_waiting(comm, partial(signal.pthread_kill, threading.get_ident(), signal.SIGALRM))


def handlers(comm):
    comm.all_reduce(np.ones(1))
    if comm.rank:
        comm.recv(NOTHING, 0)
        assert [comm.all_reduce(np.array([value])) for value in (10.0, 20.0)] == [11, 22]
    else:
        inner = np.array([2.0])
        interrupt_next_wait(comm, lambda: (comm.send(NOTHING, 1), comm.all_reduce(inner)))
        assert comm.all_reduce(np.array([1.0])) == 11 and inner == 22

    for end, text in (("close", "is closed"), ("abort", "abort")):
        group = comm.split(0)
        if comm.rank == 0:
            interrupt_next_wait(group, getattr(group, end))
            with pytest.raises(plait.PlaitError, match=text):
                group.recv(NOTHING, 1)
        else:
            with pytest.raises(plait.PeerLostError):
                group.barrier()


def test_a_signal_handler_may_use_the_communicator_that_it_interrupts(transport):
    job.run(2, handlers, env=transport)


def interrupted_between_halves(comm):
    x = np.ones(1 << 20)
    if comm.rank:
        comm.recv(NOTHING, 0, 1)
        comm.recv(x, 0)
        comm.recv(NOTHING, 0, 1)
        comm.send(x, 0)
        return comm.barrier()

    def outlast_the_send():
        comm.send(NOTHING, 1, 1)
        time.sleep(0.5)
        raise KeyboardInterrupt

    y = x.copy()
    work, out = comm.sendrecv(x, 1, y, 1, async_op=True), weakref.ref(y)
    with pytest.raises(KeyboardInterrupt):
        interrupt_next_wait(comm, outlast_the_send)
        work.wait()
    del work, y
    gc.collect()
    assert out() is not None
    comm.send(NOTHING, 1, 1)
    comm.barrier()


def test_an_interrupted_wait_frees_no_array_that_is_still_in_use():
    job.run(2, interrupted_between_halves)


def ended_at_any_moment(comm, rounds):
    def collectives(group):
        while True:
            assert group.all_reduce(np.ones(50_000), async_op=True).wait().min() == 2
            shared = group.empty(50_000, int)
            shared.fill(1)
            assert group.all_reduce(shared).min() == 2

    def messages(group):
        while True:
            assert group.sendrecv(np.ones(9000), 1 - group.rank, np.zeros(9000)).min() == 1

    random = np.random.default_rng(comm.rank)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(rounds):
            group = comm.split(0)
            users = [pool.submit(use, group) for use in (collectives, messages)]
            time.sleep(random.uniform(0, 0.01))
            ends = [pool.submit(getattr(group, n)) for n in random.choice(["close", "abort"], 2)]
            for user in users:
                with pytest.raises(plait.PlaitError, match=r"closed|abort|left"):
                    user.result()
            for end in ends:
                assert isinstance(end.exception(), plait.PlaitError | None)


def test_close_and_abort_race_with_calls_and_with_each_other(transport, soak):
    job.run(2, ended_at_any_moment, 40 * soak, env=transport, deadline=60 * soak)
