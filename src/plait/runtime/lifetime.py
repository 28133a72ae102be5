"""Closing, by the program or at its end, so that what a rank still owes its peers is sent.

A communicator stays open for as long as Python code can run, which is longer than Plait's own can.
So the end of a program has here only the steps that need Python, and native/bindings/exit.cpp has
the rest: it finishes pending work, reports a failure and sets the exit status.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from weakref import WeakSet

from plait import _native
from plait._native import Closing
from plait.errors import PlaitError, error_observers
from plait.runtime import finalizing
from plait.runtime.state import BaseCommunicator, close_at_once

# How long `close` waits for a send's receive, where that wait could hold up other communicators.
_GRACE_SECONDS = 1.0

_open: WeakSet[BaseCommunicator] = WeakSet()
_registered_in = 0  # A process id.

# Closed to the program, with sends that nobody has received yet.
_lingering: dict[BaseCommunicator, list[_native.Work]] = {}

# Collected during the capture of a GPU's graph, which closing them would have spoilt.
_collected: list[BaseCommunicator] = []

_last_steps: list[Callable[[], None]] = []

_forgives = ContextVar("forgives", default=False)


def communicators() -> list[BaseCommunicator]:
    return list(_open)


def after_closing_all(step: Callable[[], None]) -> None:
    """Add a last step at the end of the program that may still count on Python's threads."""
    if step not in _last_steps:
        _last_steps.append(step)


def close(comm: BaseCommunicator) -> None:
    if comm in _lingering:
        return
    try:
        _finish_calls_in_python(comm)
        owed = Closing(comm).leave()
        if owed and _has_company(comm) and _starts_to_linger(comm, owed):
            _lingering[comm] = owed
        else:
            _finish(comm, owed)
    finally:
        if comm not in _lingering:
            close_at_once(comm)
    if _lingering:
        _close_lingering(waits=not _has_company(comm))


def close_or_fail(comm: BaseCommunicator, tell: Callable[[PlaitError], None] | None = None) -> None:
    """For a caller that cannot raise. A failure is told, and fails the process at its end."""
    with suppress(PlaitError) if _forgives.get() else _failing_the_process(comm, tell):
        close(comm)


@contextmanager
def forgiving() -> Iterator[None]:
    """For a framework that recovers by replacing groups: `close_or_fail` ignores what it finds."""
    token = _forgives.set(True)
    try:
        yield
    finally:
        _forgives.reset(token)


def collect(comm: BaseCommunicator) -> None:
    """The program has dropped a communicator whose kernels may still use its memory."""
    if comm.internal.gpu and comm.internal.gpu.is_capturing():
        _collected.append(comm)
    else:
        close_or_fail(comm)


def close_collected() -> None:
    for _ in range(len(_collected)):
        collect(_collected.pop(0))


def close_at_exit(comm: BaseCommunicator) -> None:
    """The package's first module has told `atexit` of `begin_exit`."""
    global _registered_in
    _open.add(comm)
    util = sys.modules.get("multiprocessing.util")
    if util and util.process.parent_process() and _registered_in != os.getpid():
        _registered_in = os.getpid()
        util.Finalize(None, _end_child, exitpriority=0)


def begin_exit() -> None:
    if _crashed():
        _abandon_all()
    # `atexit` does not call a handler that comes this late, but lets go of it after the last one.
    atexit.register(_AfterHandlers())


@contextmanager
def unseen() -> Iterator[None]:
    """For waits whose errors do not reach the program, so that closing still reports them."""
    before = _native.hide_errors(True)
    try:
        yield
    finally:
        _native.hide_errors(before)


def _fail_if_uncaught() -> None:
    """An error is about to be raised. At exit, Python would only print it if nobody catches it."""
    if is_ending():
        finalizing.on_uncaught(PlaitError, _native.fail_at_exit)


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)


def _finish_calls_in_python(comm: BaseCommunicator) -> None:
    for unfinished in list(comm.internal.unfinished):
        unfinished.wait()
    if gpu := comm.internal.gpu:
        with unseen():  # Draining swallows the errors of its calls.
            gpu.drain(comm)


def _finish(comm: BaseCommunicator, owed: list[_native.Work]) -> None:
    for work in owed:
        work.wait()
    Closing(comm).audit()
    if gpu := comm.internal.gpu:
        gpu.audit(comm)


def _has_company(comm: BaseCommunicator) -> bool:
    return any(other is not comm and Closing(other).is_open for other in list(_open))


def _starts_to_linger(comm: BaseCommunicator, owed: list[_native.Work]) -> bool:
    """A send's receiver may be waiting for this rank in another communicator."""
    for work in owed:
        while not _native.outlast(work, _GRACE_SECONDS):
            if sends := Closing(comm).linger():
                _warn_of_lingering(comm, sends)
                return True
    return False


def _warn_of_lingering(comm: BaseCommunicator, sends: list[str]) -> None:
    more = f" and {len(sends) - 1} more" if sends[1:] else ""
    message = (
        f'plait: rank {comm.rank} closed communicator "{comm.internal.name}" before anybody had '
        f"received its {sends[0]}{more}. Sending goes on, and this process fails if the receiver "
        "leaves first"
    )
    if sys.is_finalizing():
        return print(message, file=sys.stderr)
    import logging  # Most jobs never come here, and need not load it.

    logging.getLogger("plait").warning("%s", message)


def _close_lingering(waits: bool) -> None:
    for comm, owed in list(_lingering.items()):
        if (waits or all(_native.outlast(work, 0) for work in owed)) and _lingering.pop(comm, []):
            try:
                with _failing_the_process(comm):
                    _finish(comm, owed)
            finally:
                close_at_once(comm)


@contextmanager
def _failing_the_process(
    comm: BaseCommunicator, tell: Callable[[PlaitError], None] | None = None
) -> Iterator[None]:
    is_pardoned = Closing(comm).is_pardoned
    try:
        yield
    except PlaitError as error:
        if not is_pardoned:
            _native.fail_at_exit()
        if tell:
            tell(error)
        else:
            print(f"plait: rank {comm.rank} found a failure in closing: {error}", file=sys.stderr)


def is_ending() -> bool:
    return sys.is_finalizing() or not threading.main_thread().is_alive()


def _crashed() -> bool:
    if not is_clean(sys.exception()):  # As multiprocessing runs its finalisers.
        return True
    # An error that a shell or a test runner only showed has frames above it.
    trace = getattr(sys, "last_traceback", None)
    return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _abandon_all() -> None:
    """After a crash the peers are better off learning at once that this rank is gone."""
    for comm in list(_open):
        close_at_once(comm)


class _AfterHandlers:
    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        try:
            _end_python_work()
            # After the futures' callbacks, which may write. Not in `_end_child`, where the buffers
            # hold the parent's data.
            if any(Closing(comm).has_pending for comm in list(_open)):
                finalizing.flush_files()
        except BaseException:  # Ctrl-C, on which Python would go on to exit with 0.
            _native.fail_at_exit()
            raise
        finally:
            _native.park_other_threads()


def _end_python_work() -> None:
    """Other threads stop for good after this, and imports fail."""
    _native.begin_exit()
    try:
        for comm in list(_open):
            with _failing_the_process(comm):
                _settle(comm)
    except BaseException:
        _abandon_all()
        raise
    finally:
        _native.dismiss_waiters()
        for step in _last_steps:
            step()
        finalizing.keep_modules()


def _settle(comm: BaseCommunicator) -> None:
    _finish_calls_in_python(comm)
    for work in Closing(comm).watched_collectives():  # Their futures may have callbacks.
        _native.outlast(work, float("inf"))
    # Finished work's arrays may keep the program's globals, and so its files, open.
    Closing(comm).forget_finished()
    comm.internal.retained_parents.release()
    if gpu := comm.internal.gpu:
        # Nobody could wait for a later kernel. Without any, the host path refuses later calls.
        try:
            gpu.audit(comm)
        finally:
            gpu.release()


def _end_child() -> None:
    """A child of multiprocessing runs its finalisers before its threads have ended.

    Only a spawned one ends like a program. The others call `os._exit`, which runs no handler and
    offers no other way to learn or change the status.
    """
    if _crashed():
        return _abandon_all()
    if sys.modules["multiprocessing"].get_start_method(allow_none=True) == "spawn":
        return None
    end, ending = os._exit, (os.getpid(), threading.get_ident())

    def finish_and_end(status: int) -> None:
        try:
            if status == 0 and ending == (os.getpid(), threading.get_ident()):
                status = 1
                _end_python_work()
                finalizing.restore_signals()
                status = _native.final_status(0)
        finally:
            end(status)

    os._exit = finish_and_end  # type: ignore[assignment]
    return None


error_observers.append(_fail_if_uncaught)
os.register_at_fork(after_in_child=_open.clear)
os.register_at_fork(after_in_child=_lingering.clear)
