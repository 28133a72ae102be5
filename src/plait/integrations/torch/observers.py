"""Tells PyTorch's tools of calls. They watch its dispatcher, which a group in Python bypasses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from plait.integrations.torch import _compat
from plait.integrations.torch._compat import count_dispatch_modes, jit_tracing
from plait.integrations.torch.names import NAME

profiling = _compat.profiling

# The dispatcher's operator for each call that CommDebugMode counts.
_OPERATORS = {
    "all_reduce": "allreduce_",
    "sparse_all_reduce": "allreduce_",
    "all_reduce_coalesced": "allreduce_coalesced_",
    "reduce": "reduce_",
    "broadcast": "broadcast_",
    "all_gather": "allgather_",
    "all_gather_single": "_allgather_base_",
    "all_gather_coalesced": "allgather_coalesced_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "gather": "gather_",
    "scatter": "scatter_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "all_to_all": "alltoall_",
    "all_to_all_single": "alltoall_base_",
}


@contextmanager
def event(name: str, arguments: Any = ()) -> Iterator[None]:
    """An event for the profiler, which shows the shapes of the tensors among `arguments`."""
    record = _compat.enter_profiler_event(f"{NAME}:{name}", *tensors_in(arguments))
    try:
        yield
    finally:
        _compat.exit_profiler_event(record)


def admit(name: str) -> bool:
    """Counts the call, and says whether its tensors are real. No tracer could record it."""
    if not (count_dispatch_modes() or jit_tracing()):
        return True
    if jit_tracing() or _compat.in_dispatch_mode("PROXY"):
        raise NotImplementedError(
            f'A trace would leave out {name} on the "{NAME}" backend. Use torch.compile, or the '
            "functional collectives"
        )
    debug = sys.modules.get("torch.distributed.tensor.debug")
    for mode in _compat.dispatch_modes():
        if debug and isinstance(mode, debug.CommDebugMode) and name in _OPERATORS:
            mode.comm_counts[getattr(torch.ops.c10d, _OPERATORS[name])] += 1
    return not _compat.in_dispatch_mode("FAKE")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from tensors_in(item)
