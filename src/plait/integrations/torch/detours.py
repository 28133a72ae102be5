"""Ways round the few places where PyTorch never asks a group that is written in Python.

They are installed with the first such group, and leave the calls on other groups as they were.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from plait.integrations.torch import _compat, ddp
from plait.integrations.torch.group import PlaitGroup
from plait.integrations.torch.names import DEVICE_TYPES
from plait.integrations.torch.untraced import untraced


@functools.cache
def install() -> object:
    """Returns the library, whose kernels last only as long as it does."""
    library = _compat.functional_library()
    for kernel in (all_gather_into_tensor_out, batch_p2p_ops):
        if hasattr(_compat.functional_operators, kernel.__name__):
            for key in map(str.upper, DEVICE_TYPES):
                library.impl(kernel.__name__, _for_plait_groups(kernel), key)
    c10d = dist.distributed_c10d
    dist.monitored_barrier = c10d.monitored_barrier = _admit_plait(c10d.monitored_barrier)
    ddp.install()
    return library


def all_gather_into_tensor_out(group: PlaitGroup, x: Tensor, _size: int, *, out: Tensor) -> Tensor:
    _compat.register_work(out, group.all_gather_single(out, x))
    return out


def batch_p2p_ops(
    group: PlaitGroup, kinds: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    """What is waited for is a receive's tensor, or an empty one that stands for a send."""
    results = []
    for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors, strict=True):
        work = {"isend": group.send, "irecv": group.recv}[kind]([tensor], peer, tag)
        results.append(tensor if kind == "irecv" else tensor.new_empty(0))
        _compat.register_work(results[-1], work)
    return results


def _for_plait_groups(kernel: Callable[..., Any]) -> Callable[..., Any]:
    operator = getattr(_compat.functional_operators, kernel.__name__).default
    built_in = _compat.built_in_kernel(operator)

    @untraced
    def dispatch(*arguments: Any, **named: Any) -> Any:
        *others, group = arguments
        group = group if isinstance(group, dist.ProcessGroup) else _compat.resolve_group(group)
        if isinstance(group, PlaitGroup):
            return kernel(group, *others, **named)
        return built_in(*arguments, **named)

    return dispatch


def _admit_plait(monitored_barrier: Callable[..., None]) -> Any:
    """PyTorch's ignores the group's timeout, and before 2.14 refuses all backends but Gloo."""

    @functools.wraps(monitored_barrier)
    def admitting(*arguments: Any, **named: Any) -> None:
        given = inspect.signature(monitored_barrier).bind(*arguments, **named).arguments
        if isinstance(group := given.get("group") or dist.group.WORLD, PlaitGroup):
            return group.monitored_barrier(given.get("timeout"))
        return monitored_barrier(*arguments, **named)

    return admitting
