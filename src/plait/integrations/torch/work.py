"""The handles that a process group returns to PyTorch."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from plait.integrations.torch import observers
from plait.integrations.torch._compat import (
    PrivateWorkMethods,
    allows_inflight_inputs,
    functional_operators,
    has_backend_class,
    profiling,
    register_work,
)
from plait.integrations.torch.futures import Future, Watcher, future_on_stream, make_future
from plait.integrations.torch.gpus import stream_of
from plait.integrations.torch.operations import Handle, Several
from plait.integrations.torch.untraced import untraced

_ZERO = timedelta(0)


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch spells "no limit of its own" as None, as zero and as -1 ms."""
    return timeout.total_seconds() if timeout is not None and timeout > _ZERO else None


@untraced
class Work(PrivateWorkMethods, dist.Work):
    """A call that may be in flight, and the tensors that it writes."""

    _future: Future | None = None
    _registered: Sequence[torch.Tensor] = ()

    def __init__(
        self, handle: Handle, tensors: list[Any], watcher: Watcher, number: int | None = None
    ) -> None:
        super().__init__()
        self.handle = handle
        self.tensors = tensors
        self._watcher = watcher
        self._number = number
        if allows_inflight_inputs():  # Compiled code may wait in our place.
            self._registered = list(observers.tensors_in(tensors))
            for tensor in () if has_backend_class() else self._registered:  # Or PyTorch does.
                register_work(tensor, self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = None if timeout is None else seconds(timeout)
        if profiling():
            with observers.event("wait"):
                self.handle.wait(limit)
        else:
            self.handle.wait(limit)
        if registered := self._registered:
            self._registered = ()
            for tensor in registered:  # Only this takes a work out of the registry.
                functional_operators.wait_tensor(tensor)
        return True

    def is_completed(self) -> bool:
        return self.handle.done()

    def exception(self) -> Exception | None:
        try:
            if self.handle.done():
                self.handle.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        self.handle.wait()
        return self.tensors

    def get_future(self) -> Future:
        if self._future is None:
            if (stream := stream_of(self.handle)) is not None:
                self._future = future_on_stream(stream, self.tensors)
            else:
                self._future = make_future(self.handle, self.tensors, self._watcher, self._number)
        return self._future

    def source_rank(self) -> int:
        if not isinstance(source := self.handle.wait(), int):
            raise RuntimeError("only the work of a receive has a source rank")
        return source


@untraced
class _Finished(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


# Blocking calls share one handle: a new one costs more than a small all-reduce, and None, which
# `torch.distributed` would accept, crashes its callers in C++.
FINISHED = _Finished(Several([]), [], Watcher())
