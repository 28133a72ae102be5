"""Futures for calls in flight. PyTorch only ever sleeps on one, so a thread must complete it."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from plait.integrations.torch import threads
from plait.integrations.torch.operations import Handle

Future = torch.futures.Future[Any]

# The Python functions under which DDP runs its communication hook: in the backward pass, and on a
# rank that has run out of inputs.
_HOOK_CALLERS = ("_engine_run_backward", "_match_all_reduce_for_bwd_pass")

# By thread: set once the futures that its last hook asked for have run their callbacks.
hook_callbacks: dict[int, list[threading.Event]] = {}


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


def make_future(
    handle: Handle, result: Callable[[], object], watcher: Watcher, number: int | None
) -> Future:
    """`result` raises the call's error. The caller must be `get_future`, for its caller counts."""
    # `set_exception` leaves the C++ future holding the error as its value, on which DDP crashes.
    # Only a callback that raises fails a future for both languages.
    gate: Future = torch.futures.Future()
    future = gate.then(lambda _: result())
    settled = threading.Event()

    def settle() -> None:
        gate.set_result(None)
        settled.set()

    if handle.done():
        settle()
        return future
    if number is not None:
        _join_backward(handle, settled)
    watcher.watch(handle, number, settle)
    return future


def await_hook_callbacks() -> None:
    """A callback may issue collectives, as PowerSGD's do. They must precede the next bucket's on
    every rank, whether or not that rank had to wait for the future."""
    for settled in hook_callbacks.pop(threading.get_ident(), ()):
        settled.wait()


def _join_backward(handle: Handle, settled: threading.Event) -> None:
    names, frame = [], sys._getframe(2).f_back
    while frame:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    built_in_hook = bool(names) and names[0] in _HOOK_CALLERS
    if not built_in_hook and not set(names).isdisjoint(_HOOK_CALLERS):
        hook_callbacks.setdefault(threading.get_ident(), []).append(settled)
    if torch._C._current_graph_task_id() >= 0:
        # DDP's own wait follows, and is deaf to Ctrl-C and knows no error but RuntimeError. A
        # hook in Python may handle a failure itself.
        wait = handle.wait if built_in_hook else partial(_outlast, handle)
        torch.autograd.Variable._execution_engine.queue_callback(wait)


def _serve_alone(handle: Handle, ended: Callable[[], None]) -> None:
    _outlast(handle)
    ended()


def _outlast(handle: Handle) -> None:
    with suppress(Exception):  # The next wait raises it again.
        handle.wait()
