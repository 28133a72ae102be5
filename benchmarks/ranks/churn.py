"""Makes, uses and closes one communicator after another."""

import ctypes
import gc
import os
import time
from datetime import timedelta
from pathlib import Path

import numpy as np

import plait
from ranks.memory import expect, status_bytes

LONG = 100_000


def allocated_bytes() -> int:
    """What `malloc` has handed out and not had back. Unlike resident memory, it has no gaps."""

    class Totals(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    read = ctypes.CDLL(None).mallinfo2
    read.restype = Totals
    mapped, in_arenas = 4, 7
    counts = read().counts
    return counts[mapped] + counts[in_arenas]


class Rank:
    def __init__(self, rank: int, size: int, way: str) -> None:
        self.rank, self.size, self.one = rank, size, getattr(self, way)
        if way == "split":
            self.world = plait.init()
        elif way == "new_group":
            import torch.distributed as dist

            dist.init_process_group("plait", timeout=timedelta(seconds=60))

    def init(self) -> None:
        self.use(plait.init())

    def split(self) -> None:
        self.use(self.world.split(0))

    def use(self, comm: plait.Communicator) -> None:
        with comm:
            x = comm.empty(LONG, np.float32)
            x.fill(1)
            expect(comm.all_reduce(x), self.size)
            expect(comm.all_reduce(np.ones(LONG), async_op=True).wait(), self.size)
            expect(comm.all_gather(np.array([self.rank])), *range(self.size))
            comm.sendrecv(x, (self.rank + 1) % self.size, np.empty_like(x))

    def new_group(self) -> None:
        import torch
        import torch.distributed as dist

        group, x = dist.new_group(), torch.ones(LONG)
        dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        dist.broadcast(x, 0, group)
        expect(x.numpy(), self.size**2)
        dist.destroy_process_group(group)

    def churn(self, count: int) -> dict[str, int]:
        """What the process holds after `count` more."""
        for _ in range(count):
            self.one()
        gc.collect()
        time.sleep(0.2)  # A thread that has ended stays listed for a moment.
        return {
            "resident KiB": status_bytes("VmRSS") >> 10,
            "allocated KiB": allocated_bytes() >> 10,
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
            "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        }

    def close(self) -> None:
        pass
