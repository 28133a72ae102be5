"""A PyTorch process group over one communicator.

Arguments are left for the communicator to judge. It counts a call that it refuses, so a rank that
catches the error cannot pair its next call with its peers' last.
"""

# Of PyTorch's overloads of a method, the group has the one that `torch.distributed` calls.
# mypy: disable-error-code="override"

import logging
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

import plait
from plait.integrations.torch import NAME
from plait.integrations.torch.missing import MissingOperations
from plait.integrations.torch.work import FINISHED, Pending, seconds

# By number, which is the hash of a ReduceOp. Going through its `op` takes five times as long.
_OPERATORS = {
    op.value: "prod" if name == "PRODUCT" else name.lower()
    for name, op in dist.ReduceOp.RedOpType.__members__.items()
}

# For callers that pass no options: a sum, from rank 0, asynchronous, with no timeout of its own.
_DEFAULTS = dist.ReduceOptions()


class PlaitGroup(MissingOperations, dist.ProcessGroup):
    """The methods' names and arguments are PyTorch's. Its lists of inputs hold one tensor."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        # The stubs list only the form that takes the store, which a subclass cannot use.
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._comm = plait.init(rank=rank, size=size, store=store, timeout=seconds(timeout))
        # With PyTorch's other back ends, ranks need only agree on the number of elements.
        self._comm._compare_shapes = False

    def allreduce(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> dist.Work:
        (tensor,) = tensors
        op = _OPERATORS[hash(opts.reduceOp)]
        if opts.asyncOp:
            return Pending(self._comm.all_reduce(tensor, op, async_op=True), tensors)
        self._comm.all_reduce(tensor, op)
        return FINISHED

    def broadcast(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> dist.Work:
        (tensor,) = tensors
        return _issue(partial(self._comm.broadcast, tensor, opts.rootRank), opts, tensors)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _DEFAULTS
    ) -> dist.Work:
        (parts,), (tensor,) = outputs, inputs
        counts = [part.numel() for part in parts]
        even = counts == [tensor.numel()] * self._comm.size
        joined = tensor.new_empty(sum(counts))
        call = partial(
            self._comm.all_gather, _flat(tensor), out=joined, counts=None if even else counts
        )
        return _issue(call, opts, parts, partial(_unpack, joined, parts))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = _DEFAULTS) -> dist.Work:
        return _issue_into(output, partial(self._comm.all_gather, _flat(tensor)), opts)

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = _DEFAULTS
    ) -> dist.Work:
        op = _OPERATORS[hash(opts.reduceOp)]
        return _issue_into(output, partial(self._comm.reduce_scatter, _flat(tensor), op), opts)

    def barrier(self, opts: Any = _DEFAULTS) -> dist.Work:
        if (limit := seconds(opts.timeout)) is None:
            return _issue(self._comm.barrier, opts, [])
        work = Pending(self._comm.barrier(async_op=True), [], limit=limit)
        if not opts.asyncOp:
            try:
                work.wait()
            except plait.StallError:
                self.abort()  # Nobody holds the handle, and `shutdown` would wait for the call.
                raise
        return work

    def shutdown(self) -> None:
        try:
            self._comm.close()
        except plait.PlaitError as error:
            # Raising would stop PyTorch halfway through its groups, unable to start new ones.
            logging.getLogger(__name__).error("A call left pending has failed: %s", error)

    def abort(self) -> None:
        self._comm.abort()

    # The base class keeps these in an inner back end, which a group written in Python lacks.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _issue(
    call: Callable[..., Any],
    opts: Any,
    results: list[Tensor],
    deliver: Callable[[], object] | None = None,
) -> dist.Work:
    if opts.asyncOp:
        return Pending(call(async_op=True), results, deliver)
    call()
    if deliver is not None:
        deliver()
    return FINISHED


def _issue_into(output: Tensor, call: Callable[..., Any], opts: Any) -> dist.Work:
    """Flat tensors serve both of PyTorch's layouts, the concatenated and the stacked."""
    if output.is_contiguous():
        return _issue(partial(call, out=_flat(output)), opts, [output])
    dense = output.new_empty(output.numel())
    return _issue(partial(call, out=dense), opts, [output], partial(_unpack, dense, [output]))


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.detach().reshape(-1)


def _unpack(joined: Tensor, parts: list[Tensor]) -> None:
    # A part may require gradients, or have been made in inference mode; this admits both.
    with torch.inference_mode():
        for part, piece in zip(parts, torch.split(joined, [p.numel() for p in parts]), strict=True):
            part.copy_(piece.view(part.shape))
