"""The handles that a process group returns to PyTorch."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

import plait


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch spells "no limit of its own" as None, as zero and as -1 ms."""
    return timeout.total_seconds() if timeout is not None and timeout > timedelta(0) else None


class Finished(dist.Work):
    """A call that has completed, and the tensors that it wrote."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        """Waits first, so a failure is raised here: a future failed from Python crashes DDP."""
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future


class Pending(Finished):
    """A call in flight.

    `deliver` moves its result into `tensors` afterwards; `limit` serves a wait without a timeout.
    """

    def __init__(
        self,
        work: plait.Work,
        tensors: list[torch.Tensor],
        deliver: Callable[[], object] | None = None,
        limit: float | None = None,
    ) -> None:
        super().__init__(tensors)
        self._work = work
        self._deliver = deliver
        self._limit = limit

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._work.wait(timeout=seconds(timeout) or self._limit)
        # Only once: by a second wait, the caller may have written to the tensors.
        if self._deliver is not None:
            self._deliver()
            self._deliver = None
        return True

    def is_completed(self) -> bool:
        return self._work.done() and self.wait()


# Blocking calls share one handle: a new one costs more than a small all-reduce, and None, which
# `torch.distributed` would accept, crashes its callers in C++.
FINISHED = Finished([])
