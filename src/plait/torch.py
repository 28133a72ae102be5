"""Plait for PyTorch, beyond the backend that `torch.distributed` finds by name."""

from datetime import timedelta

from torch.distributed import ProcessGroup, Store  # type: ignore[attr-defined]
from torch.nn import Module

from plait.integrations.torch import groups, register

__all__ = ["ProcessGroupPlait", "replace_gloo", "share_fsdp_buffers"]


def ProcessGroupPlait(
    store: Store, rank: int, size: int, timeout: timedelta | float | None = None
) -> ProcessGroup:
    """Make a process group of `size` ranks that meet in `store`, as `ProcessGroupGloo` does.

    It needs no `init_process_group`. Every rank must call it, and end it with `shutdown()`.
    `timeout` is in seconds or a `timedelta`; the default is as for `init_process_group`.
    """
    module = groups.implementation()
    from plait.integrations.torch.base import Request

    register()
    if not isinstance(store, Store):
        raise TypeError(f"store must be a torch.distributed.Store, not {type(store).__name__}")
    if timeout is not None and not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)
    request = Request(store, rank, size, timeout, spans_jobs=True)
    group: ProcessGroup = module.standalone_group(request)
    return group


def replace_gloo() -> None:
    """From now on, serve this process's requests for Gloo, as `PLAIT_REPLACE_GLOO=1` does.

    Every rank must call it before the same group.
    """
    register()
    groups.replace_gloo(announce=False)


def share_fsdp_buffers(model: Module) -> None:
    """Put the communication buffers of FSDP2 in shared memory, where they are reused.

    Call it after `fully_shard`. It covers the model and all of its parts, and takes the place of
    their custom collectives. It helps CPU tensors on a Plait group, with PyTorch 2.9 to 2.14, and
    changes nothing otherwise.
    """
    from plait.integrations.torch import fsdp

    fsdp.share_buffers(model)
