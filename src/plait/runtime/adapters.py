"""What a framework's adapter may use of a communicator, beyond its public methods."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from plait import _native
from plait._native import abort, fault_in, raise_if_failed, refuse, set_timeout
from plait.runtime.calls import checking
from plait.runtime.communicator import Communicator
from plait.runtime.lifetime import after_closing_all, close_or_fail, unseen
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
    "earlier_calls",
    "fault_in",
    "ignore_shapes",
    "join",
    "launchers_place",
    "raise_if_failed",
    "refuse",
    "set_timeout",
    "unseen",
]


def ignore_shapes(comm: Communicator) -> None:
    """From now on ranks need only agree on the number of elements, as in PyTorch."""
    _native.ignore_shapes(comm)


def calls_in_python(comm: Communicator) -> set[Any]:
    """The handles of calls that an adapter is still finishing. Closing waits for them."""
    return comm.state.unfinished


def earlier_calls(comm: Communicator, async_op: bool) -> list[Any]:
    """The handles of the calls that `comm.barrier(async_op=True)` would not wait for.

    For a caller that blocks, those on a GPU are waited for here if any is left.
    """
    gpu, handles = comm.state.gpu, list(comm.state.unfinished.copy())
    if gpu and async_op:
        return handles + gpu.unfinished(comm)
    if gpu and handles:
        gpu.await_calls(comm)
    return handles


def await_writers(comm: Communicator, tensor: Tensor) -> None:
    """For one who reads a tensor before its call's turn: earlier collectives write it first."""
    if tensor.is_cpu and comm.state.settings.gpu != "interpreter":
        _native.await_writers(comm, tensor)
    elif comm.state.gpu:
        comm.state.gpu.follow_writers(tensor)
