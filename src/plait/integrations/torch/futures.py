"""Futures for calls in flight. PyTorch only ever sleeps on one, so a thread must complete it."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from plait import PlaitError
from plait.integrations.torch import ddp, threads
from plait.integrations.torch._compat import NativeFuture
from plait.integrations.torch.gpus import on_gpus, uses_gpu
from plait.integrations.torch.operations import Handle
from plait.runtime import adapters

Future = torch.futures.Future[Any]

# A short collective of ranks in step ends sooner than another thread could be woken to watch it.
_SECONDS_BEFORE_WATCHING = 100e-6


class Watcher:
    """Waits for one group's calls. Collectives end in order, so one thread serves them all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._line: deque[tuple[int, Handle, Callable[[], None]]] = deque()

    def is_idle(self) -> bool:
        return not self._line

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
    """For a call that the host carries out."""
    # With devices, a future orders the streams of its callbacks with those of their successors.
    devices: list[Any] = list({x.device for x in on_gpus(tensors)}) if uses_gpu() else []
    if number is not None and not devices and not handle.done():
        future: Future | None = ddp.future_for_default_hook(handle.wait, tensors)
        if future is not None:
            return future
    patience = _SECONDS_BEFORE_WATCHING if number is not None and watcher.is_idle() else 0
    if not devices and adapters.ends_within(handle, patience):
        try:
            handle.wait()
        except Exception:
            pass  # The next wait raises it again.
        else:
            complete: Future = NativeFuture(devices)
            complete.set_result(tensors)
            return complete
    return _watched_future(handle, tensors, devices, watcher, number)


def _watched_future(
    handle: Handle, tensors: list[Any], devices: list[Any], watcher: Watcher, number: int | None
) -> Future:
    def result(_: object) -> list[Any]:
        try:
            handle.wait()
        except PlaitError as error:
            ddp.note_failure(error)
            raise
        return tensors

    # `set_exception` leaves the C++ future holding the error as its value, on which DDP crashes.
    # Only a callback that raises fails a future for both languages.
    gate: Future = torch.futures.Future(devices=devices)
    future = gate.then(result)
    settled = threading.Event()

    def settle() -> None:
        # Callbacks inherit this thread's device, and a new thread starts on the first.
        with torch.cuda.device(devices[0]) if devices else nullcontext():
            gate.set_result(None)
        settled.set()

    if number is not None:
        ddp.note_future(handle.wait, partial(_outlast, handle), settled)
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
