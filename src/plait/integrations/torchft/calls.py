"""What has become of a group's calls, which a process group itself cannot be asked."""

import threading

from torch.distributed import Work

from plait.runtime import adapters


class Calls:
    """The calls that have not yet succeeded. torchft makes calls from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._works: list[Work] = []
        self._sweep_at = 1

    def add(self, work: Work) -> None:
        with self._lock:
            if len(self._works) >= self._sweep_at:
                self._sweep()
            self._works.append(work)

    def have_succeeded(self) -> bool:
        with self._lock:
            self._sweep()
            return not self._works

    def first_error(self) -> Exception | None:
        with self._lock:
            self._sweep()
            errors = (_error_of(work) for work in self._works if work.is_completed())
            return next((error for error in errors if error is not None), None)

    def _sweep(self) -> None:
        """Let go of the tensors of calls that have succeeded."""
        with adapters.unseen():
            self._works = [w for w in self._works if not w.is_completed() or _error_of(w)]
        # So that many calls in flight are not each polled by every later call.
        self._sweep_at = 2 * len(self._works) + 1


def _error_of(completed: Work) -> Exception | None:
    try:
        completed.wait()
    except Exception as error:
        return error.with_traceback(None)
    return None
