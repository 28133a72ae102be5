"""The private names of PyTorch and Triton that the devices need.

A build of PyTorch for CPUs lacks those for CUDA, so each is looked up only when it is wanted.
"""

from collections.abc import Callable
from typing import Any

import torch


def raw_stream_getter() -> Callable[[int], int]:
    """It gives a device's current stream, as for Inductor. The public way takes microseconds."""
    return torch._C._cuda_getCurrentRawStream


def current_device_getter() -> Callable[[], int]:
    """The native function under `torch.cuda.current_device`."""
    return torch._C._cuda_getDevice


def export_storage(storage: Any) -> tuple[bytes, int, int]:
    """A handle for other processes, the storage's length, and its offset in the allocation.

    PyTorch's own count of importers is released: it complains when an owner exits first.
    """
    _, handle, nbytes, offset, counter, position, _, _ = storage._share_cuda_()
    storage._release_ipc_counter_cuda(counter, position)
    return handle, nbytes, offset


def import_storage(device: int, handle: bytes, nbytes: int, offset: int) -> torch.UntypedStorage:
    """Map what `export_storage` gave in another process, with no count and no event to wait for."""
    where = device, handle, nbytes, offset
    return torch.UntypedStorage._new_shared_cuda(*where, b"/plait-none", 0, b"", False)


def patch_languages(function: Callable[..., object]) -> Any:
    """Have Triton interpret the languages among `function`'s globals, until `restore()`."""
    from triton.runtime import interpreter

    return interpreter._patch_lang(function)
