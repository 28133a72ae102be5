"""Keeps a communicator's kernels in the order of their calls, whatever streams those come on."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch

from plait.gpu.device import Device


def using(stream: Any) -> AbstractContextManager[Any]:
    """As `torch.cuda.stream`, which takes several times as long to find the current device."""
    if stream is None:
        return nullcontext()
    if stream.device_index != torch.cuda.current_device():
        return torch.cuda.stream(stream)
    return _switched(stream)


@contextmanager
def _switched(stream: Any) -> Iterator[None]:
    before = torch.cuda.current_stream(stream.device_index)
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


def await_events(events: list[Any], meanwhile: Callable[[float], None]) -> None:
    """The driver's own wait would notice neither Ctrl-C nor a deadline."""
    start = time.monotonic()
    while not all(event.query() for event in events):
        waited = time.monotonic() - start
        meanwhile(waited)
        if waited > 0.001:
            time.sleep(min(waited / 16, 0.005))


class Streams:
    """The kernels share their connections, so no two may run at once."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last: Any = None
        self._last_number: int | None = None

    @cached_property
    def side(self) -> Any:
        return self._device.new_stream()

    def follow(self) -> None:
        """Make the current stream wait for the latest call."""
        if (number := self._device.stream_number()) == self._last_number:
            return
        last, current = self._last, self._device.current_stream()
        if last is not None:
            with using(last):
                last_captures = self._device.is_capturing()
            # A graph cannot wait for what is outside it. Its replay is the caller's to order.
            if last_captures == self._device.is_capturing():
                current.wait_stream(last)
        self._last, self._last_number = current, number

    def aside(self, arrays: list[Any]) -> AbstractContextManager[Any]:
        """Work on the side stream, after what the current one has so far."""
        if (side := self.side) is not None:
            side.wait_stream(self._device.current_stream())
            for array in arrays:
                if isinstance(array, torch.Tensor) and array.is_cuda:
                    array.record_stream(side)
        return using(side)

    def ends(self) -> list[Any]:
        """Events after the latest call, and after any replay on the current stream."""
        streams = self._last, self._device.current_stream()
        return [stream.record_event() for stream in streams if stream is not None]
