"""Ways round the few places where PyTorch never asks a group that is written in Python.

They are installed with the first such group, and leave the calls on other groups as they were.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import (
    _register_work,
    _resolve_process_group,
)

from plait.integrations.torch import DEVICE_TYPES, ddp
from plait.integrations.torch.group import PlaitGroup
from plait.integrations.torch.untraced import untraced


@functools.cache
def install() -> object:
    """Returns the library, whose kernels last only as long as it does."""
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for kernel in (all_gather_into_tensor_out, batch_p2p_ops):
        if hasattr(torch.ops._c10d_functional, kernel.__name__):
            for key in map(str.upper, DEVICE_TYPES):
                library.impl(kernel.__name__, _for_plait_groups(kernel), key)  # type: ignore[no-untyped-call]
    c10d = dist.distributed_c10d
    dist.monitored_barrier = c10d.monitored_barrier = _admit_plait(c10d.monitored_barrier)
    ddp.install()
    return library


def all_gather_into_tensor_out(group: PlaitGroup, x: Tensor, _size: int, *, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, x))
    return out


def batch_p2p_ops(
    group: PlaitGroup, kinds: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    """What is waited for is a receive's tensor, or an empty one that stands for a send."""
    results = []
    for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors, strict=True):
        work = {"isend": group.send, "irecv": group.recv}[kind]([tensor], peer, tag)
        results.append(tensor if kind == "irecv" else tensor.new_empty(0))
        _register_work(results[-1], work)
    return results


def _for_plait_groups(kernel: Callable[..., Any]) -> Callable[..., Any]:
    operator = getattr(torch.ops._c10d_functional, kernel.__name__).default

    @untraced
    def dispatch(*arguments: Any, **named: Any) -> Any:
        *others, group = arguments
        group = group if isinstance(group, dist.ProcessGroup) else _resolve_process_group(group)
        if isinstance(group, PlaitGroup):
            return kernel(group, *others, **named)
        built_in = torch._C.DispatchKey.CompositeExplicitAutograd
        return operator._op_dk(built_in, *arguments, **named)

    return dispatch


def _admit_plait(monitored_barrier: Callable[..., None]) -> Any:
    """PyTorch 2.13's refuses every back end that is not named "gloo"."""

    @functools.wraps(monitored_barrier)
    def admitting(*arguments: Any, **named: Any) -> None:
        given = inspect.signature(monitored_barrier).bind(*arguments, **named).arguments
        if isinstance(group := given.get("group") or dist.group.WORLD, PlaitGroup):
            return group.monitored_barrier(given.get("timeout"))
        return monitored_barrier(*arguments, **named)

    return admitting
