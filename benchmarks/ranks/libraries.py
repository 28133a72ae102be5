"""Each library behind the few methods that the timing loop needs."""

import ctypes
import os
import sys
from collections.abc import Callable
from itertools import repeat
from pathlib import Path

import numpy as np

PAGE = 4096
MALLOC_OFFSET = 16  # Where glibc puts a large array within its first page.


def as_tensor(x: np.ndarray) -> object:
    import torch

    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))


class Library:
    def empty(self, count: int) -> np.ndarray:
        """An ordinary array. Its alignment is fixed, or luck would favour one process."""
        raw = np.empty(4 * count + PAGE, np.uint8)
        start = (MALLOC_OFFSET - raw.ctypes.data) % PAGE
        return raw[start : start + 4 * count].view(np.float32)

    def bind(self, x: np.ndarray) -> tuple:
        """The function for one in-place sum of `x`, then its one or two arguments."""
        raise NotImplementedError

    def loop(self, x: np.ndarray, form: str) -> Callable[[int], None]:
        """The Python loop, the same for every library."""
        call, first, *rest = self.bind(x)
        second = rest[0] if rest else None

        # Called as a program would: `partial` or `*arguments` would add a tenth of a microsecond.
        def with_one(calls: int) -> None:
            for _ in repeat(None, calls):
                call(first)

        def with_two(calls: int) -> None:
            for _ in repeat(None, calls):
                call(first, second)

        return with_two if rest else with_one

    def barrier(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Mpi(Library):
    thread_level = "single"  # mpi4py's default makes MPI take locks that it need not.

    def __init__(self) -> None:
        import mpi4py

        mpi4py.rc.thread_level = self.thread_level
        from mpi4py import MPI

        self.mpi = MPI

    def bind(self, x: np.ndarray) -> tuple:
        return self.mpi.COMM_WORLD.Allreduce, self.mpi.IN_PLACE, [x, self.mpi.FLOAT]

    def barrier(self) -> None:
        self.mpi.COMM_WORLD.Barrier()


class OneCcl(Mpi):
    """oneccl.cpp, which harness/peers.py builds in this environment. MPI serves for barriers."""

    thread_level = "multiple"

    def __init__(self) -> None:
        super().__init__()
        world, self.code = self.mpi.COMM_WORLD, ctypes.CDLL(f"{sys.prefix}/lib/oneccl_binding.so")
        address = ctypes.create_string_buffer(self.code.oneccl_address_bytes())
        if world.rank == 0:
            self.code.oneccl_make_store(address)
        self.code.oneccl_connect(world.rank, world.size, world.bcast(address.raw))

    def bind(self, x: np.ndarray) -> tuple:
        return self.code.oneccl_all_reduce, ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.size)

    def close(self) -> None:
        self.code.oneccl_close()


class TorchDistributed(Library):
    def __init__(self, backend: str) -> None:
        import torch

        self.torch = torch
        torch.distributed.init_process_group(backend)

    def bind(self, x: np.ndarray) -> tuple:
        return self.torch.distributed.all_reduce, self.torch.from_numpy(x)

    def barrier(self) -> None:
        self.torch.distributed.barrier()

    def close(self) -> None:
        self.torch.distributed.destroy_process_group()


class Plait(Library):
    def __init__(self) -> None:
        import plait

        self.comm = plait.init()

    def bind(self, x: np.ndarray) -> tuple:
        return self.comm.all_reduce, x

    def barrier(self) -> None:
        self.comm.barrier()

    def close(self) -> None:
        self.comm.close()


class PlaitShared(Plait):
    def empty(self, count: int) -> np.ndarray:
        return self.comm.empty((count,), np.float32)


class PlaitTensor(Plait):
    def bind(self, x: np.ndarray) -> tuple:
        return self.comm.all_reduce, as_tensor(x)


class DeepSpeed(TorchDistributed):
    """Its operator for shared memory, without the Python that `deepspeed.comm` puts round it."""

    def __init__(self) -> None:
        os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": os.environ["WORLD_SIZE"]}
        import deepspeed
        import torch

        import plait

        self.torch = torch
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        self.barrier = plait.init().barrier  # Ranks leave Gloo's far apart.

    def bind(self, x: np.ndarray) -> tuple:
        return self.torch.ops.deepspeed.inference_all_reduce_.default.op, as_tensor(x)

    def close(self) -> None:
        super().close()
        # It leaves its segment behind.
        names = (os.getuid(), *map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT", "RANK")))
        Path("/dev/shm/deepspeed_allreduce_buffer_{}_{}_{}_{}".format(*names)).unlink(True)
