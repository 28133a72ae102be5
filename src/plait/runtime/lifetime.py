"""Closing, by the program or at its end, so that what a rank still owes its peers is sent."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

from plait import _native
from plait.errors import PlaitError, StallError

_QUIET_SECONDS = 5.0

_open: WeakSet[_native.Communicator] = WeakSet()
_registered_in = 0  # A process id.

after_closing_all: list[Callable[[], None]] = []


def excuse(lost: set[str], error: str, silent: bool = False) -> None:
    """Tell all peers whom to blame if this process leaves. With no `error`, take that back."""
    for comm in list(_open):
        processes: tuple[str, ...] = getattr(comm, "_processes", ())
        with suppress(PlaitError):  # It belongs to the parent of a fork.
            comm._excuse(
                [rank for rank, each in enumerate(processes) if each in lost], error, silent
            )


def close(comm: _native.Communicator, at_exit: bool = False) -> None:
    try:
        for unfinished in list(getattr(comm, "_unfinished", ())):
            unfinished.wait()
        if gpu := vars(comm).get("_gpu"):
            gpu.drain(comm)
        for work in comm._leave(at_exit):
            if at_exit:
                _explain_if_slow(work, comm.rank)
            work.wait()
        comm._audit()
        if gpu:
            gpu.audit(comm)
    finally:
        comm._close()


def close_at_exit(comm: _native.Communicator) -> None:
    """The package's first module has told `atexit` of `close_all`."""
    global _registered_in
    _open.add(comm)
    util = sys.modules.get("multiprocessing.util")
    if util and util.process.parent_process() and _registered_in != os.getpid():
        _registered_in = os.getpid()
        util.Finalize(None, _end_child, exitpriority=0)


def _end_child() -> None:
    """A child of multiprocessing runs its finalisers before its threads have ended, and only a
    spawned one goes on to `atexit`."""
    if not _crashed():
        if sys.modules["multiprocessing"].get_start_method(allow_none=True) == "spawn":
            return
        threading._shutdown()  # type: ignore[attr-defined]
    close_all()


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)


def _explain_if_slow(work: _native.Work, rank: int) -> None:
    try:
        work.wait(_QUIET_SECONDS)
    except StallError as slow:
        if not work.done():
            print(f"plait: rank {rank} cannot exit yet: {slow}", file=sys.stderr)


def _crashed() -> bool:
    if not is_clean(sys.exception()):  # As multiprocessing runs its finalisers.
        return True
    # An error that a shell or a test runner only showed has frames above it.
    trace = getattr(sys, "last_traceback", None)
    return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")


def close_all() -> None:
    # After a crash the peers are better off learning at once that this rank is gone.
    finish = not _crashed()
    for comm in list(_open):
        try:
            close(comm, at_exit=True) if finish else comm._close()
        except PlaitError as error:
            print(f"plait: rank {comm.rank} found a failure at exit: {error}", file=sys.stderr)
    for step in after_closing_all:
        step()
