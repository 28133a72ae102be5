"""Calls that the supported versions of PyTorch spell differently."""

import inspect

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from plait.integrations.torch import _compat

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

if hasattr(functional, "all_gather_single"):
    gathered, reduce_scattered = functional.all_gather_single, functional.reduce_scatter_single
else:
    gathered, reduce_scattered = functional.all_gather_tensor, functional.reduce_scatter_tensor

premul_sum = dist.ReduceOp.PREMUL_SUM
if not callable(premul_sum):
    premul_sum = dist._make_nccl_premul_sum

HAS_BACKEND = _compat.has_backend_class()
KEEPS_ORDER_OF_RANKS = "sort_ranks" in inspect.signature(dist.new_group).parameters


def barrier(group, timeout, async_op=False):
    if "timeout" in inspect.signature(dist.barrier).parameters:
        return dist.barrier(group, async_op, timeout=timeout)
    options = dist.BarrierOptions()
    options.timeout, options.asyncOp = timeout, async_op
    return group.barrier(options)


def cpu_backend(group=None):
    """Before PyTorch 2.14, a Plait group is its own backend."""
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))
