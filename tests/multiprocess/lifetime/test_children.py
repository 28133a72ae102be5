"""A rank's child processes: they get nothing of its communicator, and hide nothing from peers."""

import multiprocessing
import os
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.bootstrap.rendezvous import star
from plait.runtime import startup
from tests.multiprocess.bootstrap.test_startup import FolderStore
from tests.multiprocess.bootstrap.test_startup_faults import before
from tests.support import job
from tests.support.patching import patch


def open_files(pid):
    names = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            names.append(os.readlink(path))
    return names


def inherited(pid):
    """Without libfabric's sockets, which only it knows of, and on which no verdict rests."""
    names = open_files(pid) + Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [name for name in names if "memfd:plait" in name or "eventfd" in name]


def in_a_child(comm, work):
    for use in (comm.barrier, work.wait, work.done, comm.abort, lambda: comm.split(0)):
        with pytest.raises(plait.PlaitError, match="forked"):
            use()
    assert not inherited("self")
    with plait.init(rank=0, size=1) as own:
        assert own.all_reduce(np.ones(3), async_op=True).wait().sum() == 3


def forking_amid_calls(comm):
    def calls():
        going = True
        while going:
            x = np.ones(100_000)
            x[0] = done.is_set()
            comm.all_reduce(x, async_op=True).wait()
            going = comm.all_reduce(x)[0] < 4
            sums.add(x[-1])

    done, sums, work = threading.Event(), set(), comm.barrier(async_op=True)
    (thread := threading.Thread(target=calls)).start()
    try:
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(
                target=in_a_child, args=(comm, work), daemon=True
            )
            child.start()
            child.join(20)
            assert child.exitcode == 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(["cat"], **pipes, close_fds=False) as program:
            program.stdin.write(b".")
            assert program.stdout.read(1)  # So its exec is over.
            assert not inherited(program.pid)
    finally:
        done.set()
        thread.join()
    assert sums == {4}


def test_children_come_and_go_while_another_thread_is_in_calls(transport):
    job.run(2, forking_amid_calls, env=transport)


def linger(pipe):
    """Fork a child that lives until the test ends. Opening the pipe after that would hang."""
    source = os.open(pipe, os.O_RDONLY)
    if not os.fork():
        os.read(source, 1)
        os._exit(0)
    return source


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    end = os.open(path, os.O_RDWR)
    yield path
    os.close(end)


def killed_with_children(comm, pipe):
    x = comm.all_reduce(np.ones(100_000), async_op=True).wait()
    if comm.rank == 1:
        reading = [(os.POSIX_SPAWN_DUP2, linger(pipe), 0)]
        os.posix_spawnp("cat", ["cat"], os.environ, file_actions=reading)
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    job.until_left(comm, 1)  # No heartbeat or timeout can stand in for that.
    with pytest.raises(plait.PeerLostError) as caught:
        comm.all_reduce(x)
    assert caught.value.ranks == [1]


def test_a_killed_rank_is_missed_at_once_although_its_children_live(transport, pipe):
    job.run(2, killed_with_children, pipe, env=transport, may_die=[1])


def forked_in_start_up(rank, pipe):
    connect = startup.connect

    def forking(*arguments):  # As another thread's data loader could.
        wiring = connect(*arguments)
        if rank == 1:
            linger(pipe)
        return wiring

    patch(startup, "connect", forking)
    comm = plait.init()
    comm.barrier()
    if rank == 1:
        os._exit(1)
    job.until_left(comm, 1)
    with pytest.raises(plait.PeerLostError):
        comm.barrier()


@pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])
def test_a_child_forked_during_start_up_hides_no_death(env, pipe):
    job.run(2, forked_in_start_up, pipe, init=False, env=env, may_die=[1])


def forked_while_ranks_meet(rank, store):
    """How many of start-up's sockets a child has."""
    earlier, counts = set(open_files("self")), []

    def fork():
        if not (child := os.fork()):
            os._exit(sum("socket:" in name for name in set(open_files("self")) - earlier))
        counts.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    before(*((startup, "connect") if rank else (star.RendezvousServer, "add")), fork)
    plait.init(store=store).barrier()
    return counts


@pytest.mark.parametrize("has_store", [False, True])
def test_a_child_keeps_neither_rank_0s_port_nor_the_way_to_it(has_store, tmp_path):
    store = FolderStore(tmp_path) if has_store else None
    assert job.run(2, forked_while_ranks_meet, store, init=False) == [[0], [0]]
