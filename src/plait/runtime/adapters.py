"""What a framework's adapter may use of a communicator, beyond its public methods."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from plait import _native
from plait._native import (
    abort,
    count_collectives,
    fault_in,
    ignore_shapes,
    raise_if_failed,
    refuse,
    serve_xla,
    set_timeout,
    take_interruption,
    xla_handler,
)
from plait.runtime.calls import checking
from plait.runtime.communicator import Communicator
from plait.runtime.lifetime import after_closing_all, close_or_fail, forgiving, unseen
from plait.runtime.startup import join, launchers_place
from plait.runtime.watching import Watched

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "Watched",
    "abort",
    "after_closing_all",
    "await_writers",
    "calls_in_python",
    "checking",
    "close_or_fail",
    "count_collectives",
    "earlier_calls",
    "ends_within",
    "fault_in",
    "forgiving",
    "ignore_shapes",
    "join",
    "launchers_place",
    "prepare",
    "raise_if_failed",
    "refuse",
    "serve_xla",
    "set_timeout",
    "take_interruption",
    "unseen",
    "xla_handler",
]

# For each collective, what checks and plans a call without making it, for XLA's handler to run.
prepare = {
    "all_reduce": _native.prepare_all_reduce,
    "all_gather": _native.prepare_all_gather,
    "reduce_scatter": _native.prepare_reduce_scatter,
    "all_to_all": _native.prepare_all_to_all,
}


def calls_in_python(comm: Communicator) -> set[Any]:
    """The handles of calls that an adapter is still finishing. Closing waits for them."""
    return comm.internal.unfinished


def earlier_calls(comm: Communicator, async_op: bool) -> list[Any]:
    """The handles of the calls that `comm.barrier(async_op=True)` would not wait for.

    For a caller that blocks, those on a GPU are waited for here if any is left.
    """
    gpu, handles = comm.internal.gpu, list(comm.internal.unfinished.copy())
    if gpu and async_op:
        return handles + gpu.unfinished(comm)
    if gpu and handles:
        gpu.await_calls(comm)
    return handles


def ends_within(handle: Any, seconds: float) -> bool:
    """Work on a call for so long, if it is the engine's alone. It raises only for a signal."""
    return _native.outlast(handle, seconds) if type(handle) is _native.Work else handle.done()


def await_writers(comm: Communicator, tensor: Tensor) -> None:
    """For one who reads a tensor before its call's turn: earlier collectives write it first."""
    if tensor.is_cpu and comm.internal.settings.gpu != "interpreter":
        _native.await_writers(comm, tensor)
    elif comm.internal.gpu:
        comm.internal.gpu.follow_writers(tensor)
