"""Runs a test's function on real processes, under a deadline, and leaves none behind."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest

import plait._native
from plait._native import ControlPlane
from plait.bootstrap import root_address
from testbed import hosts
from tests.support.patching import patch
from tests.support.shell import LAUNCHERS, PYTHONPATH, wait_until

_context = multiprocessing.get_context("forkserver")

DIED = "died"

# The transports, as settings for each rank.
SHM = {"PLAIT_TRANSPORT": "shm"}
TCP = {"PLAIT_TRANSPORT": "tcp"}


def two_hosts(rank):
    return {"PLAIT_HOST_ID": str(rank // 2 % 2)}


FABRIC = {"PLAIT_TRANSPORT": "fabric", "FI_PROVIDER": "tcp"}
TRANSPORTS = {"shm": SHM, "tcp": TCP, "fabric": FABRIC, "mixed": two_hosts}

# For a test in which the transport only decides the plan. The fabric gets the plans of TCP.
every_layout = pytest.mark.parametrize("transport", ["shm", "tcp", "mixed"], indirect=True)

# A rank that a busy machine holds up for longer than this is taken for lost.
HEARTBEAT_SECONDS = 4
SHORT_HEARTBEAT = {"PLAIT_HEARTBEAT_TIMEOUT": str(HEARTBEAT_SECONDS)}


def pull_regardless():
    """For a rank before `init`: use process_vm_readv wherever it is allowed, even if it is slow."""
    patch(plait._native, "cma_is_faster", lambda: True)


def hold_the_gil(seconds):
    """For a rank: be as busy as a long call into a library that lets no Python run."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def _states(pid):
    """Of all the threads of a process, which neither stop nor end at the same moment."""
    states = set()
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(FileNotFoundError, ProcessLookupError):
                stat = Path(f"/proc/{pid}/task/{thread}/stat").read_text()
                states.add(stat.rpartition(")")[2].split()[0])
    return states


def until_stopped(pid):
    wait_until(lambda: _states(pid) == {"T"})


def until_ended(pid):
    wait_until(lambda: _states(pid) <= {"Z"})


def until_left(comm, rank):
    """For a rank: wait, in no call, until it has heard a peer leave, and so all that it said."""
    wait_until(lambda: ControlPlane(comm).statuses()[rank].left)


def until_waiting(comm, rank):
    """For a rank: wait, in no call, until a peer's call stands still."""

    def is_waiting():
        ControlPlane(comm).probe(True)
        return ControlPlane(comm).statuses()[rank].waiting

    wait_until(is_waiting)


def when_waiting(comm, action):
    """For a rank: have a thread act once this rank's next call stands still."""
    threading.Thread(target=lambda: (until_waiting(comm, comm.rank), action())).start()


def muster(size):
    """A barrier that does not depend on Plait, to give to `run` as an argument.

    A rank that is through a collective cannot tell from that whether its peers are.
    """
    return _context.Barrier(size, timeout=30)


def event():
    """To give to `run` as an argument. A rank that may be killed must not be in a call of it."""
    return _context.Event()


def _once_all_are_there(ready, function, *arguments):
    ready.wait()
    return function(*arguments)


def together(size, function):
    """`function` for `run`, so that a rank's slow start does not count against a short timeout."""
    return partial(_once_all_are_there, muster(size), function)


@contextmanager
def frozen(pid):
    """For a rank: hold a peer where it is while the block runs."""
    os.kill(pid, signal.SIGSTOP)
    until_stopped(pid)
    yield
    os.kill(pid, signal.SIGCONT)


def _rank_main(place, environment, function, arguments, init, results):
    for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
        del os.environ[name]
    os.environ.update(environment)
    warnings.simplefilter("error", UserWarning)
    try:
        if place:
            place.enter()
        first = plait.init() if init else int(environment["RANK"])
        results.send((True, function(first, *arguments)))
    except BaseException:
        results.send((False, traceback.format_exc()))


@cache
def _server(preload):
    """`multiprocessing` has only one, and most ranks must not have PyTorch or JAX."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*preload, "tests.support.preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=PYTHONPATH, OMP_NUM_THREADS="1"):
        server.ensure_running()
    return server


def _start(process, preload):
    connect = _server(preload).connect_to_new_process
    with mock.patch.object(forkserver, "connect_to_new_process", connect):
        process.start()


def run(
    size,
    function,
    *arguments,
    env=None,
    init=True,
    deadline=60,
    may_die=(),
    places=None,
    preload=(),
):
    """Each rank's `function(comm, *arguments)`, or without `init`, `function(rank, *arguments)`.

    `env` is more variables, or a function from the rank to them. Ranks in `may_die` give DIED if
    they do, and are not waited for once the others are done. `places` has a host or container
    of a `hosts.Cluster` for each rank. The modules in `preload` are imported once for all jobs, and
    so before `env` is set.
    """
    port = root_address.reserve()  # One that is only found free may be taken before rank 0 listens.
    common = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": hosts.meeting_point(places) if places else "127.0.0.1",
        "MASTER_PORT": str(port.getsockname()[1]),
        "PLAIT_TIMEOUT": str(deadline / 2),
        "PLAIT_TUNING": "off",
    }
    end = time.monotonic() + deadline
    processes, pending, results = [], {}, [DIED] * size
    try:
        for rank in range(size):
            own = common | {"RANK": str(rank)} | (env(rank) if callable(env) else env or {})
            reader, writer = _context.Pipe(duplex=False)
            pending[reader] = rank
            with writer:
                launch = (places and places[rank], own, function, arguments, init, writer)
                processes.append(_context.Process(target=_rank_main, args=launch))
                _start(processes[-1], preload)
        failures = []
        while set(pending.values()) - set(may_die):
            ready = wait(pending, max(end - time.monotonic(), 0))
            if not ready:
                failures.append(f"ranks {sorted(pending.values())} passed the deadline")
                break
            for reader in ready:
                rank = pending.pop(reader)
                with reader:
                    try:
                        succeeded, results[rank] = reader.recv()
                    except EOFError:
                        succeeded = rank in may_die
                if not succeeded:
                    failures.append(f"rank {rank}: {results[rank]}")
        assert not failures, "\n".join(failures)
        for rank in set(range(size)) - set(may_die):
            processes[rank].join(max(end - time.monotonic(), 0))
            assert processes[rank].exitcode == 0, f"rank {rank} did not exit cleanly"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
        for reader in pending:
            reader.close()
        port.close()
