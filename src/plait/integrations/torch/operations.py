"""PyTorch's forms of the collectives, on a communicator that ignores shapes.

`torch.distributed` and Torchcomms share these. With `async_op` each returns a handle, and
without it nothing of use. Arguments are left for the communicator to judge where it can. It counts
a call that it refuses, so a rank that catches the error cannot pair its next call with its peers'
last; what is refused here is counted in the same way.
"""

import operator
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from plait import Communicator, PlaitError, StallError
from plait.integrations.torch.gpus import stream_of
from plait.runtime import adapters

Tensors = Sequence[Tensor]

_MIN_FRESH_BYTES = 4 << 20  # Below this, a tensor mostly gets memory that has been used before.
_MIN_FRESH_ELEMENTS = _MIN_FRESH_BYTES // 16  # Of the widest type. They are quicker to count.


class Handle(Protocol):
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> Any: ...


class Several:
    """One handle for several calls."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self._handles = handles

    @property
    def stream(self) -> torch.cuda.Stream | None:
        """Only if it stands for all of the calls."""
        streams = {stream_of(handle) for handle in self._handles}
        return streams.pop() if len(streams) == 1 else None

    def done(self) -> bool:
        return all(handle.done() for handle in self._handles)

    def wait(self, timeout: float | None = None) -> None:
        """One call's error waits for the others, which are still writing their tensors."""
        start, errors = time.monotonic(), []
        for handle in self._handles:
            try:
                handle.wait(timeout and max(timeout - (time.monotonic() - start), 0))
            except StallError:
                raise
            except PlaitError as error:
                errors.append(error)
        if errors:
            raise errors[0]


class ScaledSum(NamedTuple):
    """PyTorch's PREMUL_SUM. Each rank may have a factor of its own."""

    factor: float | Tensor

    def scale(self, x: Tensor) -> Tensor:
        if not (x.is_floating_point() or x.is_complex()):
            raise TypeError(f"PREMUL_SUM is not defined for tensors of type {x.dtype}")
        factor = self.factor
        widens = x.element_size() == 1  # PyTorch has no arithmetic on floats of one byte.
        if isinstance(factor, Tensor):
            if factor.is_cpu or x.is_cpu:
                factor = factor.item()
            else:  # Reading it would make the host wait for the GPU.
                factor = factor.detach().reshape(()).to(x.device)
                widens = x.element_size() < 4  # Unlike a number, it would be rounded to x's type.
        return torch.mul(x.detach().float() if widens else x.detach(), factor).to(x.dtype)


Operator = str | ScaledSum


def operator_name(pytorch_name: str) -> str:
    return "prod" if pytorch_name == "PRODUCT" else pytorch_name.lower()


def all_reduce(
    comm: Communicator, x: Tensor, op: Operator, async_op: bool, alias: str | None = None
) -> Any:
    if isinstance(op, str):
        return comm.all_reduce(x, op, async_op=async_op, _alias=alias)
    return comm.all_reduce(
        _scaled(comm, "all_reduce", x, op), out=x, async_op=async_op, _alias=alias
    )


def reduce(comm: Communicator, x: Tensor, root: int, op: Operator, async_op: bool) -> Any:
    if isinstance(op, str):
        return comm.reduce(x, root, op, async_op=async_op)
    return comm.reduce(_scaled(comm, "reduce", x, op), root, out=x, async_op=async_op)


def broadcast(comm: Communicator, x: Tensor, root: int, async_op: bool) -> Any:
    return comm.broadcast(x, root, async_op=async_op)


def all_gather(
    comm: Communicator, out: Tensor | Tensors, x: Tensor, async_op: bool, alias: str | None = None
) -> Any:
    if not async_op and type(out) is Tensor and out.numel() >= _MIN_FRESH_ELEMENTS:
        _fault_in(out)
    return comm.all_gather(x, out=out, async_op=async_op, _alias=alias)


def gather(
    comm: Communicator, out: Tensor | Tensors | None, x: Tensor, root: int, async_op: bool
) -> Any:
    return comm.gather(x, root, out=out, async_op=async_op)


def scatter(comm: Communicator, out: Tensor, x: Tensors | None, root: int, async_op: bool) -> Any:
    return comm.scatter(x, root, out=out, async_op=async_op)


def reduce_scatter(
    comm: Communicator,
    out: Tensor,
    x: Tensor | Tensors,
    op: Operator,
    async_op: bool,
    alias: str | None = None,
) -> Any:
    if not isinstance(op, str):
        x, op = _scaled(comm, "reduce_scatter", x, op), "sum"
    if not async_op and type(out) is Tensor and out.numel() >= _MIN_FRESH_ELEMENTS:
        _fault_in(out)
    return comm.reduce_scatter(x, op, out=out, async_op=async_op, _alias=alias)


def all_to_all(comm: Communicator, out: Tensors, x: Tensors, async_op: bool) -> Any:
    return comm.all_to_all(x, out=out, async_op=async_op)


def all_to_all_single(
    comm: Communicator,
    out: Tensor,
    x: Tensor,
    out_rows: Sequence[int],
    x_rows: Sequence[int],
    async_op: bool,
) -> Any:
    """Without its rows, a tensor is split evenly."""
    if len(out_rows) == len(x_rows) == 0 and x.dim() and not x.shape[0] % comm.size:
        return comm.all_to_all(x, out=out, async_op=async_op)
    with adapters.checking(comm, "all_to_all"):
        sent = _elements("input", x, x_rows, comm.size)
        received = _elements("output", out, out_rows, comm.size)
    return comm.all_to_all(x, out=out, send_counts=sent, recv_counts=received, async_op=async_op)


def barrier(comm: Communicator, async_op: bool) -> Any:
    """Once it has ended, so has every earlier call, a sparse one included."""
    if not (earlier := adapters.earlier_calls(comm, async_op)):
        return comm.barrier(async_op=async_op)
    handle = Several([*earlier, comm.barrier(async_op=True)])
    return handle if async_op else handle.wait()


def coalesced(
    comm: Communicator,
    operation: Callable[..., Any],
    columns: Sequence[Sequence[Any]],
    common: Sequence[Any],
    async_op: bool,
) -> Handle:
    """One call for each row of `columns`. Its name says which, so ranks must agree on how many."""
    name = operation.__name__
    with adapters.checking(comm, name):
        if len(lengths := {len(column) for column in columns}) > 1:
            raise ValueError(f"a coalesced {name} needs as many outputs as inputs")
    (count,) = lengths
    # Between hosts, short asynchronous calls in a row travel together.
    overlaps = (
        comm.local_size < comm.size and count > 1 and getattr(columns[-1][0], "is_cpu", False)
    )
    same = map(repeat, (*common, async_op or overlaps))
    calls = map(operation, repeat(comm), *columns, *same, _aliases(name, count))
    handles: list[Handle] = []
    try:
        handles.extend(calls)
    finally:
        if overlaps and not async_op:  # Even if one is refused, those before it are writing.
            Several(handles).wait()
    return Several(handles if async_op else [])


@lru_cache(maxsize=32)
def _aliases(name: str, count: int) -> list[str]:
    return [f"coalesced {name} {number} of {count}" for number in range(1, count + 1)]


def _fault_in(out: Tensor) -> None:
    """FSDP2 allocates every output afresh, and its page faults would outlast the transfer.

    This changes no contents, so the call that follows is still free to refuse `out`.
    """
    if out.layout != torch.strided or out.nbytes < _MIN_FRESH_BYTES:
        return
    if out.is_cpu and out.is_contiguous() and (address := out.data_ptr()):
        adapters.fault_in(address, out.nbytes)


def _scaled(comm: Communicator, name: str, x: Tensor | Tensors, op: ScaledSum) -> Any:
    with adapters.checking(comm, name):
        # The input is read here, and not in the call's turn.
        for block in [x] if isinstance(x, Tensor) else x:
            adapters.await_writers(comm, block)
        return op.scale(x) if isinstance(x, Tensor) else [op.scale(block) for block in x]


def _elements(role: str, tensor: Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    shape = tensor.shape or torch.Size([1])
    rows = [operator.index(count) for count in rows]
    split = rows or [shape[0] // ranks] * ranks
    if len(split) != ranks or sum(split) != shape[0] or min(split) < 0:
        how = f"as {rows}" if rows else "evenly"
        raise ValueError(f"the {shape[0]} rows of the {role} do not split {how} over {ranks} ranks")
    return [count * shape[1:].numel() for count in split]
