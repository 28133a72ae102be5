"""`python ranks.py SIZE FILE FUNCTION ...` calls each `FUNCTION(rank, size)` on SIZE ranks.

The ranks are forked, so that PyTorch's slow import is paid once.
"""

import runpy
import sys
from datetime import timedelta

import torch.distributed as dist
import torch.multiprocessing


def rank_main(rank, size, functions):
    store = dist.FileStore("store", size)
    dist.init_process_group(
        "plait", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=30)
    )
    for function in functions:
        function(rank, size)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    size, module = int(sys.argv[1]), runpy.run_path(sys.argv[2])
    functions = [module[name] for name in sys.argv[3:]]
    torch.multiprocessing.start_processes(rank_main, (size, functions), size, start_method="fork")
