"""`python torch_census.py [--use-plait]` prints PyTorch's state and how its own backends behave.

The state is taken right after the import. With `--use-plait`, the behaviour is taken once more
after a request for a Plait group.
"""

import gc
import json
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from types import FunctionType

import torch
import torch.distributed as dist

REQUESTS = (None, "gloo", "cpu:gloo", "cpu:gloo,cuda:gloo", "nccl", "cpu:absent", "absent")


def describe(value, depth=2):
    """The same in every process, and different for a wrapper or a table with one more entry."""
    kind = type(value)
    if kind is FunctionType:
        return f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
    if kind in (classmethod, staticmethod):
        return describe(value.__func__)
    if kind in (bool, str):
        return value
    if kind is list and depth:
        return [describe(item, depth - 1) for item in value]
    if kind is dict and depth:
        return {key: describe(item, depth - 1) for key, item in value.items() if type(key) is str}
    return f"{kind.__module__}.{kind.__qualname__}"


def state():
    """Every attribute of PyTorch's modules and their classes, and the process's own hooks."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "torch":
            continue
        # Tables elsewhere are filled in an order, or hold paths, that differ from run to run.
        depth = 2 if name.startswith("torch.distributed") else 0
        for attribute, value in list(vars(module).items()):
            found[f"{name}.{attribute}"] = describe(value, 0 if attribute[:2] == "__" else depth)
            if issubclass(type(value), type) and value.__module__ == name:
                for member, inner in vars(value).items():
                    found[f"{name}.{attribute}.{member}"] = describe(inner, depth)
    return found | {
        "operators": sorted(torch._C._dispatch_get_all_op_names()),
        "modules": sorted(name for name in sys.modules if not name.startswith("plait")),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "signals": [describe(signal.getsignal(number)) for number in range(1, signal.SIGRTMIN)],
        "hooks": describe([sys.excepthook, *sys.meta_path, *gc.callbacks]),
        "filters": len(warnings.filters),
        "environment": sorted(os.environ),
    }


def outcome(function, *arguments):
    try:
        return str(function(*arguments))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def use_group(asked):
    dist.init_process_group(asked, store=dist.HashStore(), rank=0, world_size=1)
    try:
        return [
            outcome(question, group)
            for group in (dist.group.WORLD, dist.new_group(backend=asked))
            for question in (
                *(dist.get_backend, dist.get_backend_config, dist.barrier, dist.monitored_barrier),
                lambda group: (group.name(), group._device_types),
                lambda group: dist.all_reduce(torch.ones(1), group=group),
                lambda group: group._get_sequence_number_for_group(),
                lambda group: group._has_hooks(),
            )
        ]
    finally:
        dist.destroy_process_group()


def behaviour():
    # Where there is a GPU, NCCL would start, which takes long and shows no more.
    requests = REQUESTS[1:4] if torch.cuda.is_available() else REQUESTS
    return {str(asked): outcome(use_group, asked) for asked in requests}


if __name__ == "__main__":
    census = {"state": state(), "behaviour": behaviour()}
    census["loaded"] = sorted(name for name in sys.modules if name.startswith("plait"))
    if "--use-plait" in sys.argv:
        with suppress(ImportError):  # From a PyTorch that is too old.
            dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
            dist.destroy_process_group()
        census["behaviour after use"] = behaviour()
    print(json.dumps(census))  # As the last line: Gloo prints too.
