"""`python -m tests.frameworks.pytorch.ranks SIZE MODULE FUNCTION ...` runs each on all ranks.

A function gets the rank and the size.

The ranks share a "plait" group. They are forked, so that PyTorch's slow import is paid once.
"""

import importlib
import sys
from datetime import timedelta

import torch.distributed as dist
import torch.multiprocessing


def rank_main(rank, size, functions):
    store = dist.FileStore("store", size)
    dist.init_process_group(
        "plait", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )
    assert dist.get_backend() == dist.group.WORLD.name() == "plait"
    for function in functions:
        function(rank, size)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    size, module = int(sys.argv[1]), importlib.import_module(sys.argv[2])
    functions = [getattr(module, name) for name in sys.argv[3:]]
    torch.multiprocessing.start_processes(rank_main, (size, functions), size, start_method="fork")
