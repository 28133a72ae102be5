"""What the backend must know of a call's GPU. Nothing here starts a GPU's driver."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait.integrations.torch.observers import tensors_in

uses_gpu: Callable[[], bool] = torch.cuda.is_initialized


def on_gpus(tensors: Any) -> list[Tensor]:
    return [x for x in tensors_in(tensors) if x.is_cuda] if uses_gpu() else []


def stream_of(handle: object) -> torch.cuda.Stream | None:
    """Where a call's kernel was enqueued. A call that the host carries out has none."""
    return getattr(handle, "stream", None)


def capturing() -> bool:
    return uses_gpu() and torch.cuda.is_current_stream_capturing()
