"""Jobs whose ranks share a "plait" process group, and a folder to work in."""

import os
import warnings
from datetime import timedelta

import torch.distributed as dist

from tests.frameworks.pytorch import spellings
from tests.support import job

PLAIN = ("torch",)
WITH_COMPILER = ("tests.frameworks.pytorch.preload_compiler",)


def run(folder, size, function, *arguments, env=None, deadline=280, preload=PLAIN, **options):
    """Each rank's `function(rank, *arguments)`. No group has been made yet."""
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")} | (
        env or {}
    )
    options |= {"env": env, "deadline": deadline, "preload": preload}
    return job.run(size, _in_folder, folder, function, *arguments, init=False, **options)


def _in_folder(rank, folder, function, *arguments):
    os.chdir(folder)
    warnings.simplefilter("default", UserWarning)  # PyTorch has many of its own.
    result = function(rank, *arguments)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def join(store, rank=0, size=1, backend="plait"):
    """Make the default group anew. PyTorch then numbers the groups from "0" again."""
    if dist.is_initialized():
        dist.destroy_process_group()
    place = {"store": dist.FileStore(store, size), "rank": rank, "world_size": size}
    dist.init_process_group(backend, timeout=timedelta(seconds=120), **place)


def call_in_turn(rank, size, functions):
    join("store", rank, size)
    assert dist.get_backend() == spellings.served_by() == "plait"
    for function in functions:
        function(rank, size)
