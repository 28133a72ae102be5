"""Threads for jobs that may block for as long as a collective, or in a user's callback.

A job never waits for a thread, so one that blocks holds up no other. The standard library's pool
will not do: the end of a program waits for its jobs before any communicator is closed.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from plait.runtime import adapters

# How long the end of a program waits for callbacks that are still running.
_GRACE_SECONDS = 5.0

_IDLE_SECONDS = 10.0


class _Pool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._threads = self._unfinished = 0
        self._dismissed = False  # Until the next job, no thread stays idle.

    def start(self, job: Callable[[], object]) -> None:
        with self._changed:
            if self._threads == self._unfinished:
                threading.Thread(target=self._serve, name="plait-future", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._dismissed = False
        self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                job = None
            if job is None:
                with self._changed:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
                continue
            job()
            del job  # Its tensors go now, while the end of the program would still wait.
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()
                if self._dismissed:
                    self._jobs.put(None)

    def dismiss(self) -> None:
        with self._changed:
            self._dismissed = True
            for _ in range(self._threads - self._unfinished):
                self._jobs.put(None)

    def drain(self) -> None:
        """A thread that is inside PyTorch when the interpreter stops would abort the process."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, _GRACE_SECONDS)


def start(job: Callable[[], object]) -> None:
    """`job` must not raise."""
    _pool.start(job)


def dismiss() -> None:
    """End the threads as they fall idle. Later jobs get new ones."""
    _pool.dismiss()


def _reset() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
os.register_at_fork(after_in_child=_reset)
adapters.after_closing_all(lambda: _pool.drain())
