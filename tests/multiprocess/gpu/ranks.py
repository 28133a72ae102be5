"""Jobs whose tensors are on a device: Triton's interpreter, or with TEST_ON_GPU=1 real GPUs."""

import os
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.multiprocess import cases
from tests.support import job
from tests.support.patching import patch

ON_GPU = os.environ.get("TEST_ON_GPU") == "1"
PRELOAD = ("torch", "triton")
if not ON_GPU:
    PRELOAD += ("plait.gpu.interpreter", "plait.gpu.primitives.kernel")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="`make test-gpu` runs it")


def device(rank):
    """Ranks share GPUs if there are too few."""
    if not ON_GPU:
        return torch.device("cpu")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _environment(more, rank):
    mode = {} if ON_GPU else {"PLAIT_GPU": "interpreter"}
    return mode | (more(rank) if callable(more) else more or {})


def _on_device(function, self_test, first, *arguments):
    from plait.gpu.executor import startup

    if not ON_GPU:  # Beside other tests, the interpreter may get a small share of a core.
        patch(startup, "_SELF_TEST_SECONDS", 200.0)
        if not self_test:
            patch(startup, "_self_test", lambda *_: None)
    torch.set_num_threads(1)
    device(int(os.environ["RANK"]))
    return function(first, *arguments)


def run(size, function, *arguments, env=None, deadline=280, self_test=False, **options):
    """Start-up's self-test takes the interpreter a second a rank, so there it must be asked for."""
    main = partial(_on_device, function, self_test)
    env = partial(_environment, env)
    return job.run(size, main, *arguments, env=env, deadline=deadline, preload=PRELOAD, **options)


def tensor(array):
    """A copy on this rank's device."""
    array = np.asarray(array, order="C")
    data = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    data = data.to("cuda" if ON_GPU else "cpu")
    dtype = getattr(torch, array.dtype.name)
    return (
        data.view(dtype).view(array.shape)
        if array.size
        else data.new_empty(array.shape, dtype=dtype)
    )


def array(tensor):
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return (
        flat.as_strided((len(flat),), (1,))
        .view(torch.uint8)
        .numpy()
        .view(dtype)
        .reshape(tensor.shape)
    )


class Placed:
    """As `cases.Placed`, on the device. Kernels have all of these types' arithmetic."""

    types = (np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.complex64, np.bool_)
    types += (np.int8, np.uint8, np.int16, np.int32, np.int64)
    longest = (0, 40, 600, 9000, 300_000, 9_000_000) if ON_GPU else (0, 40, 600, 600, 9000, 20_000)
    read = staticmethod(array)

    def __init__(self, comm, rng, shape, dtype):
        dtype = np.dtype(dtype)
        layout = rng.choice(["flat", "flat", "flat", "column", "fortran"])
        count = int(np.prod(shape)) * (2 if layout == "column" else 1)
        margin = int(rng.choice([16, 16, 17, 18]))
        self.raw = tensor(np.full((count + 2 * margin) * dtype.itemsize, cases.GUARD, np.uint8))
        self._guard = array(self.raw[: dtype.itemsize]).view(dtype)
        flat = self.raw.view(getattr(torch, dtype.name))[margin:-margin]
        if layout == "fortran":
            self.array = flat.view(shape[::-1]).permute(list(range(len(shape)))[::-1])
        else:
            self.array = flat[:: 2 if layout == "column" else 1].view(shape)

    def fill(self, contents):
        self.array.copy_(tensor(contents))

    def check_surroundings(self):
        # A boolean's copy would be 1, whatever its byte.
        is_bool = self.array.dtype == torch.bool
        target = self.array.view(torch.uint8) if is_bool else self.array
        target.copy_(tensor(self._guard.view(np.uint8) if is_bool else self._guard)[0])
        assert (self.raw == cases.GUARD).all(), "bytes outside the array changed"
