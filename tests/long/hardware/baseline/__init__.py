"""Compiles and launches all_reduce.cu, the hand-written kernels that Plait's are timed against."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from plait.gpu import layout

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[3] / "build" / "baseline"

RANKS = (2, 4, 8)
VECTOR_BYTES, THREADS = 16, 512


class Kernel(NamedTuple):
    two_shot: bool
    ll: bool
    slice_bytes: int
    longest: int  # Beyond arrays of so many bytes it has no chance, and would only cost time.

    def __str__(self):
        name = "two_shot" if self.two_shot else "one_shot"
        return f"{name} {'ll' if self.ll else 'simple'} {self.slice_bytes >> 10}K"


# Short slices stay in the L2 cache, and long ones need fewer flags.
KERNELS = [
    Kernel(False, True, 16 << 10, 1 << 20),
    Kernel(True, True, 16 << 10, 16 << 20),
    *(Kernel(shots, False, size << 10, 1 << 40) for shots in (False, True) for size in (32, 128)),
]


class _Call(ctypes.Structure):
    _fields_ = (
        ("buffers", ctypes.c_uint64 * max(RANKS)),
        *((name, ctypes.c_uint64) for name in ("input", "output", "stop", "vectors")),
        *((name, ctypes.c_int32) for name in ("slice", "rank")),
    )


class Unavailable(Exception):
    """Plait's own times are still worth having."""


def find_nvcc():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc")


def compile_library(target):
    """For a GPU such as "sm_90", or with None for the CPU. It is kept for later runs."""
    if target:
        command = [find_nvcc(), "-O3", f"-arch={target}", "-Xcompiler", "-fPIC"]
    else:
        command = ["c++", "-O1", "-fPIC", "-pthread", "-x", "c++"]
    command += ["-std=c++20", "-shared", str(HERE / "all_reduce.cu")]
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))
    library = CACHE / f"{hashlib.sha256(repr(command).encode() + sources).hexdigest()[:16]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        if subprocess.run([*command, "-o", partial], timeout=280).returncode:
            raise Unavailable("it did not compile")
        partial.rename(library)
    return library


def open_library(path):
    """With all its kernels loaded."""
    library = ctypes.CDLL(str(path))
    library.baseline_buffer_bytes.restype = ctypes.c_int64
    library.baseline_load.restype = library.baseline_launch.restype = ctypes.c_char_p
    for ranks, kernel in product(RANKS, KERNELS):
        if error := library.baseline_load(ranks, int(kernel.ll), int(kernel.two_shot)):
            raise Unavailable(f"it did not load: {error.decode()}")
    return library


def _check(error):
    if error:
        raise RuntimeError(f"the baseline failed: {error.decode()}")


class Baseline:
    """One kernel on a group's streams, with at most `budget` blocks for each rank."""

    def __init__(self, library, group, kernel, budget):
        self._library, self._group, self.kernel, self._budget = library, group, kernel, budget
        self._which = group.ranks, int(kernel.ll), int(kernel.two_shot)
        self._slice = kernel.slice_bytes // VECTOR_BYTES
        nbytes = library.baseline_buffer_bytes(*self._which[:2], budget, self._slice)
        device = group.streams.device.torch_device
        self._buffers = torch.zeros(group.ranks, nbytes, dtype=torch.uint8, device=device)

    def blocks(self, nbytes):
        """As many as give each thread a vector."""
        share = nbytes // self._group.ranks if self.kernel.two_shot else nbytes
        return min(-(-share // (VECTOR_BYTES * THREADS)), self._budget)

    def step(self, nbytes, arrays):
        """For aligned arrays of a whole number of vectors for each rank."""
        group, blocks = self._group, self.blocks(nbytes)
        buffers = tuple(buffer.data_ptr() for buffer in self._buffers)

        def step(rank):
            stop = group.kernels[rank].status.ctypes.data + layout.STOP
            places = arrays.sources[rank], arrays.targets[rank], stop
            call = _Call(buffers, *places, nbytes // VECTOR_BYTES, self._slice, rank)
            stream = ctypes.c_void_p(group.streams.device.stream_number())
            _check(self._library.baseline_launch(*self._which, blocks, ctypes.byref(call), stream))

        return step
