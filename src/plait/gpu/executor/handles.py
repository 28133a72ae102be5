"""The handles of calls that kernels run."""

from datetime import timedelta
from typing import Any

import torch

from plait._native import Communicator, raise_if_failed, raise_timeout, warn_if_due
from plait.bootstrap.timeouts import wait_limit
from plait.gpu.executor.streams import await_events


class Reached:
    """It is done when the GPU has reached some events, and makes the host wait for that."""

    def __init__(self, comm: Communicator, name: str, events: list[Any]) -> None:
        self._comm, self._name, self._events = comm, name, events

    def done(self) -> bool:
        return all(event.query() for event in self._events)

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        seconds = wait_limit(timeout)

        def meanwhile(waited: float) -> None:
            if waited >= seconds:
                raise_timeout(self._comm, self._name, seconds, [])
            warn_if_due(self._comm)

        await_events(self._events, meanwhile)


class Enqueued(Reached):
    """A call whose kernels are on `stream`."""

    def __init__(self, comm: Communicator, name: str, stream: Any, result: Any) -> None:
        super().__init__(comm, name, [] if stream is None else [stream.record_event()])
        self.stream, self._result = stream, result

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        """Make the current stream wait. Only with a `timeout` does the host wait too."""
        if timeout is not None:
            super().wait(timeout)
        else:
            for event in self._events:
                torch.cuda.current_stream(self.stream.device_index).wait_event(event)
        raise_if_failed(self._comm)
        return self._result
