"""bare_loop.c as a library. Its loop is not Python's."""

import ctypes
import mmap
import os
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ranks.libraries import PAGE, Library

SOURCES = [Path(__file__).resolve().parents[1] / name for name in ("bare_loop.c", "bare_copy.c")]
KIB = 1024
# In the order of `enum Form`.
FORMS = ["one-line", "cells", "cells-swapped", "one-shot", "one-shot-swapped", "staged", "shared"]


def forms(nbytes: int) -> list[str]:
    """The forms for ordinary arrays that fit this size and have a chance of being fastest."""
    found = ["one-line"] if nbytes <= 12 else []
    if nbytes <= 16 * KIB:
        found += ["cells", "cells-swapped"]
    if nbytes <= 256 * KIB:
        found += ["one-shot", "one-shot-swapped"]
    slices = [32] + [kib for kib in (128, 512) if nbytes > kib * KIB // 4]
    return found + [f"staged:{kib}" for kib in slices]


def build(folder: Path) -> Path:
    library = folder / "bare_loop.so"
    flags = ["-std=c11", "-O3", "-march=native", "-funroll-loops", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, *SOURCES, "-o", library], check=True)
    return library


class Bare(Library):
    def __init__(self, rank: int, library: str, memory: str) -> None:
        """`memory` is the number of an inherited, empty memfd."""
        self.rank, self.memory, self.mapped = rank, int(memory), 0
        self.code = ctypes.CDLL(library)
        pointer, integer, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
        self.code.bare_shared_bytes.restype = size
        self.code.bare_barrier.argtypes = [pointer, integer]
        self.code.bare_repeat.argtypes = [pointer, integer, integer, pointer, pointer, *[size] * 3]
        self.shared = self.map(self.code.bare_shared_bytes())
        self.peer_of: dict[int, np.ndarray] = {}

    def map(self, nbytes: int) -> np.ndarray:
        """The next stretch of the memfd. Both ranks ask in the same order, so they get the same."""
        start, length = self.mapped, -(-nbytes // PAGE) * PAGE
        self.mapped += length
        os.posix_fallocate(self.memory, start, length)  # Unlike ftruncate, it never shrinks.
        return np.frombuffer(mmap.mmap(self.memory, length, offset=start), np.uint8, nbytes)

    def loop(self, x: np.ndarray, form: str) -> Callable[[int], None]:
        name, _, slice_kib = form.partition(":")
        peer = self.peer_of.get(x.size, x)
        where = (self.shared.ctypes.data, self.rank, FORMS.index(name))
        what = (x.ctypes.data, peer.ctypes.data, x.size, int(slice_kib or 0) * KIB // 4)
        return partial(self.code.bare_repeat, *where, *what)

    def barrier(self) -> None:
        self.code.bare_barrier(self.shared.ctypes.data, self.rank)


class BareShared(Bare):
    def empty(self, count: int) -> np.ndarray:
        arrays = [self.map(4 * count).view(np.float32) for _ in range(2)]
        self.peer_of[count] = arrays[1 - self.rank]
        return arrays[self.rank]
