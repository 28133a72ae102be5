"""Shows calls to PyTorch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from plait.integrations.torch import _compat
from plait.integrations.torch.names import NAME

profiling = _compat.profiling


@contextmanager
def event(name: str, arguments: Any = ()) -> Iterator[None]:
    """An event for the profiler, which shows the shapes of the tensors among `arguments`."""
    record = _compat.enter_profiler_event(f"{NAME}:{name}", *tensors_in(arguments))
    try:
        yield
    finally:
        _compat.exit_profiler_event(record)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from tensors_in(item)
