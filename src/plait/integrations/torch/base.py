"""A process group apart from its operations: its communicator, names, timeout and end."""

import logging
import os
from datetime import timedelta
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from plait.integrations.torch import threads
from plait.integrations.torch.gpus import uses_gpu
from plait.integrations.torch.names import DEVICE_TYPES, NAME
from plait.integrations.torch.options import seconds
from plait.integrations.torch.untraced import untraced
from plait.runtime import adapters
from plait.settings import read_settings


@untraced
class BaseGroup(dist.ProcessGroup):
    def __init__(self, request: Any) -> None:
        """`request` is what PyTorch gives a backend that is registered with `extended_api`."""
        # The stubs list only the form that takes the store, which a subclass cannot use.
        super().__init__(request.group_rank, request.group_size)  # type: ignore[call-arg]
        self._store = request.store
        self._name = self._description = ""
        self._timeout = _choose_timeout(request.timeout)
        members = request.global_ranks_in_group  # Empty for the default group.
        name = f"group {request.group_id}" if members else "world"
        place = (request.group_rank, request.group_size)
        self._comm = adapters.join(*place, self._store, self._timeout, name, members)
        # With PyTorch's other backends, ranks need only agree on the number of elements.
        adapters.ignore_shapes(self._comm)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout) or float("inf")
        adapters.set_timeout(self._comm, self._timeout)

    def compile_kernels(
        self, dtype: Any = "float32", op: str = "sum", *, precision: str | None = None
    ) -> None:
        """As `Communicator.compile_kernels`. It is Plait's own, and no method of PyTorch's."""
        self._comm.compile_kernels(dtype, op, precision=precision)

    def shutdown(self) -> None:
        # Raising would stop PyTorch halfway through its groups, unable to start new ones.
        log = partial(logging.getLogger(__name__).error, "A call left pending has failed: %s")
        adapters.close_or_fail(self._comm, log)
        threads.dismiss()

    def abort(self) -> None:
        self._comm.abort()
        self.shutdown()  # PyTorch forgets a group that it has aborted, and never shuts it down.

    # PyTorch keeps the rest in an inner backend, which a group written in Python cannot have.

    supports_coalescing = supports_splitting = supports_time_estimate = False

    # `bound_device_id` stays None: with one, a device mesh would insist on `split_group`.

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _get_backend(self, device: torch.device) -> Self:  # type: ignore[override]
        if device.type not in DEVICE_TYPES:
            raise RuntimeError(f'The "{NAME}" backend serves "cpu" and "cuda", and not {device}')
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """PyTorch warns about a group with two, which a program without a GPU should be spared."""
        return [torch.device(kind) for kind in (DEVICE_TYPES if uses_gpu() else ["cpu"])]

    def get_group_store(self) -> Any:
        return self._store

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


def _choose_timeout(given: timedelta) -> float:
    """PyTorch passes its default as if the program had chosen it."""
    if given == default_pg_timeout and os.environ.get("PLAIT_TIMEOUT", "").strip():
        return read_settings().timeout
    return seconds(given) or float("inf")
