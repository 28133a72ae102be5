"""The device communicator of vLLM's CPU backend. Its methods' names and arguments are vLLM's."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.constants import default_pg_timeout
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from plait.integrations.vllm import _compat, messages
from plait.integrations.vllm.operators import Collectives, Counts, Operators
from plait.runtime import adapters


class PlaitCommunicator(DeviceCommunicatorBase):  # type: ignore[misc]
    """One of vLLM's groups, on a communicator of its own. Ranks are numbered within the group."""

    def __init__(self, cpu_group: dist.ProcessGroup, *arguments: Any, **named: Any) -> None:
        super().__init__(cpu_group, *arguments, **named)
        store = dist.PrefixStore("vllm", cpu_group.get_group_store())  # type: ignore[attr-defined]
        place, name = (self.rank_in_group, self.world_size), f"vllm {self.unique_name}"
        self._comm = adapters.join(*place, store, _timeout(), name, self.ranks)
        self._eager = Collectives(self._comm)
        self._traced = Operators(self.unique_name, self._eager)
        # Between hosts vLLM's general path is better, since each tensor-parallel rank sends only a
        # slice there. That path uses the CPU group, which is Plait's too.
        self.supports_tensor_dict = self._comm.local_size == self.world_size
        if self.use_all2all:
            self.all2all_manager = _compat.expert_router(cpu_group)

    def destroy(self) -> None:
        adapters.close_or_fail(self._comm)  # Raising would stop vLLM halfway through its groups.

    def _collectives(self) -> Any:
        """Outside a graph, PyTorch's dispatcher would only add to each call's time."""
        return self._traced if is_compiling() else self._eager

    def all_reduce(self, input_: Tensor) -> Tensor:
        self._collectives().all_reduce(input_)
        return input_

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        dim %= input_.dim()
        parts = self._collectives().all_gather(input_[None], self.world_size, None)
        return _concatenated(parts, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: Counts = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, Tensor):
            return self._all_gatherv(input_, dim, sizes)
        return [self._all_gatherv(each, dim, sizes) for each in input_]

    def _all_gatherv(self, x: Tensor, dim: int, sizes: Counts) -> Tensor:
        if sizes is None:
            return self.all_gather(x, dim)
        out: Tensor = self._collectives().all_gather(x.movedim(dim, 0), sum(sizes), sizes)
        return out.movedim(0, dim).contiguous()

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: Counts = None) -> Tensor:
        x = input_.movedim(dim, 0)
        rows = x.shape[0] // self.world_size if sizes is None else sizes[self.rank_in_group]
        out: Tensor = self._collectives().reduce_scatter(x, rows, sizes)
        return out.movedim(0, dim).contiguous()

    def all_to_all_single(
        self, input_: Tensor, output_split_sizes: Counts = None, input_split_sizes: Counts = None
    ) -> Tensor:
        rows = input_.shape[0] if output_split_sizes is None else sum(output_split_sizes)
        sent, received = input_split_sizes, output_split_sizes
        # Given one list, Plait would exchange counts. To PyTorch a missing list means even shares.
        if sent is None and received is not None:
            sent = [input_.shape[0] // self.world_size] * self.world_size
        if received is None and sent is not None:
            received = [rows // self.world_size] * self.world_size
        out: Tensor = self._collectives().all_to_all(input_, rows, sent, received)
        return out

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        parts = self._comm.gather(input_[None], dst)
        return None if parts is None else _concatenated(parts, dim % input_.dim())

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        self._comm.broadcast(tensor, src)
        return tensor

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        self._comm.send(tensor, self._neighbour(1) if dst is None else dst)

    def recv(self, size: torch.Size, dtype: torch.dtype, src: int | None = None) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=self.device)
        self._comm.recv(tensor, self._neighbour(-1) if src is None else src)
        return tensor

    def _neighbour(self, step: int) -> int:
        return (self._comm.rank + step) % self._comm.size

    def batch_isend_irecv(self, p2p_ops: list[dist.P2POp]) -> None:
        calls: dict[object, Any] = {dist.isend: self._comm.send, dist.irecv: self._comm.recv}
        for work in [calls[op.op](op.tensor, op.group_peer, async_op=True) for op in p2p_ops]:
            work.wait()

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        messages.send_dict(self._comm, tensor_dict, dst)

    def recv_tensor_dict(self, src: int) -> dict[str, Any]:
        return messages.recv_dict(self._comm, src)

    def dispatch_router_logits(self, *arguments: Any, **named: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*arguments, **named)

    def dispatch(self, *arguments: Any, **named: Any) -> Any:
        return self.all2all_manager.dispatch(*arguments, **named)

    def combine(self, *arguments: Any, **named: Any) -> Any:
        return self.all2all_manager.combine(*arguments, **named)


def _concatenated(parts: Tensor, dim: int) -> Tensor:
    """From the ranks' tensors, stacked. There is no copy if all axes before `dim` have length 1."""
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _timeout() -> timedelta | None:
    """As for the group's twin in `torch.distributed`. None stands for PLAIT_TIMEOUT."""
    default = None if os.environ.get("PLAIT_TIMEOUT", "").strip() else default_pg_timeout
    return _compat.configured_timeout() or default
