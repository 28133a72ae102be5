"""The stage that times what a short all-reduce on a GPU costs its caller, outside a graph."""

import statistics
import tempfile
import time

import torch
import torch.distributed as dist

from tests.long.hardware.streams import require_device
from tests.multiprocess.gpu import ranks

CALLS, ROUNDS = (100, 9) if ranks.ON_GPU else (1, 1)  # So few never fill the driver's queue.


def _rank_main(comm, path):
    x = ranks.tensor([0.0] * 128)
    store = dist.FileStore(path, comm.size)
    dist.init_process_group("plait", store=store, rank=comm.rank, world_size=comm.size)
    calls = {
        "PyTorch's add_": lambda: x.add_(0),
        "communicator": lambda: comm.all_reduce(x),
        "communicator, async and wait": lambda: comm.all_reduce(x, async_op=True).wait(),
        "torch.distributed": lambda: dist.all_reduce(x),
        "torch.distributed, async and wait": lambda: dist.all_reduce(x, async_op=True).wait(),
    }

    def microseconds(call):
        call()
        comm.barrier()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        seconds = time.perf_counter() - start
        assert not torch.any(x)  # It also waits for the kernels.
        return seconds / CALLS * 1e6

    rounds = [list(map(microseconds, calls.values())) for _ in range(ROUNDS)]
    dist.destroy_process_group()
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main():
    require_device()
    with tempfile.TemporaryDirectory() as folder:
        times, _ = ranks.run(2, _rank_main, f"{folder}/store")
    print("; ".join(f"{name} {each:.0f}" for name, each in times.items()), "us")


if __name__ == "__main__":
    main()
