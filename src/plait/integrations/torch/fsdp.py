"""FSDP2's collectives, with their temporary buffers in shared memory.

A forked child shares such a buffer, where it would get a copy of any other tensor. So only buffers
that FSDP2 keeps to itself are shared: an all-gather's output, which it copies to the parameters,
and a reduce-scatter's input. The output of a reduce-scatter becomes the parameters' gradients.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from plait import Communicator
from plait.integrations.torch import _compat
from plait.integrations.torch.base import Base
from plait.runtime import adapters

_MIN_SHARED_BYTES = 1 << 20  # A shorter buffer takes longer to make than it saves.

# PyTorch 2.13 renamed these, and warns of the old names.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)


def share_buffers(model: torch.nn.Module) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ValueError("no part of the model is sharded: call `fully_shard` on it first")
    if not _compat.has_known_fsdp_hooks():
        return
    all_gather: Any = _AllGather  # PyTorch's base classes for these are private.
    reduce_scatter: Any = _ReduceScatter
    for module in modules:
        with suppress(ValueError):  # A module whose parameters are on several meshes has no hooks.
            module.set_custom_all_gather(all_gather())
            module.set_custom_reduce_scatter(reduce_scatter())


class _Collective:
    """FSDP2 names the group only in a call, so the buffers of the first are ordinary."""

    _group: dist.ProcessGroup | None = None
    _comm: Communicator | None = None

    def _note_group(self, group: dist.ProcessGroup, output: Tensor) -> None:
        if torch.compiler.is_compiling() or group is self._group or type(output) is not Tensor:
            return
        backend = _compat.backends_of(group).get(torch.device("cpu")) if group.size() > 1 else None
        self._group, self._comm = group, backend.communicator if isinstance(backend, Base) else None

    def _shared(
        self, size: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor | None:
        if torch.compiler.is_compiling() or self._comm is None or device.type != "cpu":
            return None
        if (nbytes := math.prod(size) * dtype.itemsize) < _MIN_SHARED_BYTES:
            return None
        buffer = torch.from_numpy(self._comm.empty(nbytes, "uint8"))
        adapters.fault_in(buffer.data_ptr(), nbytes)
        return buffer.view(dtype).view(*size)


class _AllGather(_Collective):
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        shared = self._shared(size, dtype, device)
        return torch.empty(*size, dtype=dtype, device=device) if shared is None else shared

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        self._note_group(group, output_tensor)
        return getattr(dist, _ALL_GATHER)(output_tensor, input_tensor, group, async_op)


class _ReduceScatter(_Collective):
    """FSDP2 allocates the input and then the output, and does not say which is which.

    So only one buffer is shared from one call to the next. If the input was too short for that, the
    output is shorter still.
    """

    _has_input = False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._has_input or (shared := self._shared(size, dtype, device)) is None:
            return torch.empty(*size, dtype=dtype, device=device)
        self._has_input = True
        return shared

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        self._has_input = False
        self._note_group(group, output_tensor)
        return getattr(dist, _REDUCE_SCATTER)(output_tensor, input_tensor, op, group, async_op)
