"""Futures for calls in flight. PyTorch only ever sleeps on one, so a thread must complete it."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from plait.integrations.torch import _compat, ddp, quotes, threads
from plait.integrations.torch.gpus import on_gpus
from plait.integrations.torch.operations import Handle
from plait.runtime import adapters

Future = torch.futures.Future[Any]


class Watcher:
    """Waits for one group's calls. Collectives end in order, so one thread serves them all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._line: deque[tuple[int, Handle, Callable[[], None]]] = deque()

    def watch(self, handle: Handle, number: int | None, ended: Callable[[], None]) -> None:
        """`number` is a collective's place in the order of issue."""
        with self._lock:
            if number is None or (self._line and number < self._line[-1][0]):
                return threads.start(partial(_serve_alone, handle, ended))
            self._line.append((number, handle, ended))
            if len(self._line) == 1:
                threads.start(self._serve_first)

    def _serve_first(self) -> None:
        _, handle, ended = self._line[0]
        _outlast(handle)
        with self._lock:
            self._line.popleft()
            if self._line:  # On another thread, because a callback may wait for a later future.
                threads.start(self._serve_first)
        ended()


def future_on_stream(stream: torch.cuda.Stream, tensors: list[Any]) -> Future:
    """Complete at once, as NCCL's are. It records an event, for which its users' streams wait."""
    future: Future = torch.futures.Future(devices=[stream.device])
    with torch.cuda.stream(stream):
        future.set_result(tensors)
    return future


def make_future(handle: Handle, tensors: list[Any], watcher: Watcher, number: int | None) -> Future:
    """For a call that the host carries out. The caller must be `get_future`, whose own counts."""

    def result() -> list[Any]:
        handle.wait()
        return tensors

    # With devices, a future orders the streams of its callbacks with those of their successors.
    devices: list[Any] = list({x.device for x in on_gpus(tensors)})
    # `set_exception` leaves the C++ future holding the error as its value, on which DDP crashes.
    # Only a callback that raises fails a future for both languages.
    gate: Future = torch.futures.Future(devices=devices)
    future = gate.then(lambda _: quotes.remembering(result))
    settled = threading.Event()

    def settle() -> None:
        # Callbacks inherit this thread's device, and a new thread starts on the first.
        with torch.cuda.device(devices[0]) if devices else nullcontext():
            gate.set_result(None)
        settled.set()

    if number is not None:
        ddp.note_future(_compat.calling_frame(2), handle.wait, partial(_outlast, handle), settled)
    if handle.done():
        settle()
    else:
        watcher.watch(handle, number, settle)
    return future


def _serve_alone(handle: Handle, ended: Callable[[], None]) -> None:
    _outlast(handle)
    ended()


def _outlast(handle: Handle) -> None:
    with adapters.unseen(), suppress(Exception):  # The next wait raises it again.
        handle.wait()
