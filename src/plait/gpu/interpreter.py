"""Triton's interpreter as a device: the same kernels on the CPU, in the host's shared memory.

Triton's own launch runs one block after another, and ours wait for each other's peers. So each
lane has a thread, which takes its channels in turn. Launches from several threads run at once, as
those on several streams do.
"""

import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language import core  # noqa: F401  (Triton patches the languages that it finds here.)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from plait._util import memfd
from plait.gpu import _compat
from plait.gpu.device import Device, Launcher, PeerMemory
from plait.gpu.primitives import waits

_PAUSE_SECONDS = 0.002  # Between two spins, so that the peers get the cores.

_parsing = threading.Lock()  # Some releases of Python fail if two threads are in `ast.parse`.


class Interpreter(Device):
    torch_device = torch.device("cpu")
    vendor = bus = identity = ""
    multiprocessors = 132  # An H100's, so that the planner chooses as it would there.
    unrolling = 4  # Its time goes on operations, whatever their length.

    def allocate(self, nbytes: int) -> PeerMemory:
        return _SharedFile(nbytes)

    def reaches(self, identity: str) -> bool:
        return True

    def host_memory(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def load(self, function: Any, **constants: object) -> Launcher:
        return partial(_launch, function, constants)

    def current_stream(self) -> None:
        return None

    def new_stream(self) -> None:
        return None


class _SharedFile:
    def __init__(self, nbytes: int) -> None:
        self._file = os.fdopen(memfd.create("plait-peer-memory"), "r+b")
        self._file.truncate(nbytes)
        self.own = self._map(self._file.fileno())
        self._mapped: list[torch.Tensor] = []

    @staticmethod
    def _map(descriptor: int) -> torch.Tensor:
        return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)

    def offer(self) -> Any:
        return os.getpid(), self._file.fileno(), os.fstat(self._file.fileno()).st_ino

    def accept(self, offer: Any) -> int:
        pid, descriptor, inode = map(int, offer)
        path = f"/proc/{pid}/fd/{descriptor}"
        if os.stat(path).st_ino != inode:
            raise OSError(f"process {pid} is another one in this namespace")
        with open(path, "r+b") as file:
            self._mapped.append(self._map(file.fileno()))
        return self._mapped[-1].data_ptr()

    def close(self) -> None:
        self._file.close()
        self._mapped.clear()
        self.own = self.own.new_empty(0)


class _AxesOfThread(threading.local):
    axes = (0, 0, 0)

    def __getitem__(self, axis: int) -> int:
        return self.axes[axis]


_grid, _block = _AxesOfThread(), _AxesOfThread()


class _Interpreting:
    """Patches `triton.language` for the whole process, for as long as any launch is running.

    TRITON_INTERPRET would do as much for all kernels, and only if set before any import.
    """

    def __init__(self) -> None:
        self._lock, self._launches = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._launches:
                self._patches = _compat.patch_languages(_launch)
                # Triton 3.6's own fails from NumPy 2.4 on.
                self._patches.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())
                self._refusal, JITFunction.__call__ = JITFunction.__call__, _call
                builder = interpreter.interpreter_builder
                builder.grid_dim, builder.grid_idx = _grid, _block
                # It takes a third of the time, and sums here are meant to wrap.
                self._options = builder.options
                builder.options = replace(builder.options, sanitize_overflow=False)
            self._launches += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._launches -= 1
            if not self._launches:
                JITFunction.__call__ = self._refusal
                interpreter.interpreter_builder.options = self._options
                self._patches.restore()


_interpreting = _Interpreting()


@cache
def _rewritten(function: Any) -> Any:
    with _parsing:
        return interpreter.InterpretedFunction(function).rewrite()


def _call(function: Any, *arguments: object, **named: object) -> Any:
    if function is waits.spin:
        time.sleep(_PAUSE_SECONDS)
    return _rewritten(function.fn)(*map(_plain, arguments), **named)


def _plain(argument: Any) -> Any:
    if isinstance(argument, tl.constexpr):
        return argument.value
    # The interpreter makes integers of a condition that it broadcasts, and then refuses the mask.
    if isinstance(argument, tl.tensor) and argument.dtype is tl.int1:
        argument.handle = interpreter.TensorHandle(argument.handle.data.astype(bool), tl.int1)
    return argument


def _launch(function: Any, constants: Any, columns: int, rows: int, *numbers: Any) -> None:
    def run_row(row: int) -> None:
        _grid.axes = columns, rows, 1
        with np.errstate(all="ignore"):
            for column in range(columns):
                _block.axes = column, row, 0
                _call(function, *map(_scalar, numbers), **constants)

    with _interpreting, ThreadPoolExecutor(max(rows - 1, 1)) as pool:
        others = pool.map(run_row, range(1, rows))
        run_row(0)
        list(others)


def _scalar(number: int | tuple[int, ...]) -> Any:
    if isinstance(number, tuple):
        return tuple(map(_scalar, number))
    return tl.tensor(interpreter.TensorHandle(np.array([number], np.int64), tl.int64), tl.int64)
