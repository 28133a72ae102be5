"""Plait as a `Backend`, which PyTorch 2.14 and later put inside a process group of their own."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from plait.integrations.torch import _compat
from plait.integrations.torch.base import Request, read_request
from plait.integrations.torch.collectives import Collectives
from plait.integrations.torch.gpus import uses_gpu
from plait.integrations.torch.names import NAME
from plait.integrations.torch.untraced import untraced
from plait.integrations.torch.work import Work

# PyTorch's flight recorder takes its length from the first of these that is set.
_RECORDER_LENGTHS = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")

# Open backends inside PyTorch's checking wrapper, which keeps only their C++ half alive.
_wrapped: set["PlaitBackend"] = set()


@untraced
class PlaitBackend(Collectives, _compat.PrivateBackendMethods, _compat.Backend):  # type: ignore[misc]
    supports_splitting = True
    # PyTorch's own answers to these call themselves for ever on a subclass.
    supports_coalescing = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False

    def __init__(self, request: Request, group: dist.ProcessGroup | None = None) -> None:
        _fill_gaps()
        super().__init__(request)
        self._group = group  # Only until it is complete, since it then refers to this backend.
        self._recorder: Any = None

    @property
    def options(self) -> Any:
        """A new object each time, since a split edits the one that it gets."""
        options = _compat.Backend.Options(NAME, self.timeout)
        options.group_name = self._request.name
        options.global_ranks_in_group = list(self._request.members)
        return options

    def named(self, name: str) -> None:
        """PyTorch names a group once it has all of its backends."""
        self._request = self._request._replace(name=name)
        group, self._group = self._group, None
        if group is None:
            return
        backends = _compat.backends_of(group)
        if all(each is self for each in backends.values()):  # So it needs no borrowed type.
            _compat.add_backend(group, self, backends)
        # Recording takes longer than a small collective, so it waits to be asked for.
        if next(filter(None, map(os.environ.get, _RECORDER_LENGTHS)), "0") != "0":
            self._recorder = _compat.attach_flight_recorder(group)

    def shutdown(self) -> None:
        super().shutdown()
        _wrapped.discard(self)
        recorder, self._recorder, self._group = self._recorder, None, None
        if recorder:
            recorder.remove()

    def split(self, store: Any, ranks: Sequence[int], options: Any) -> Any:
        timeout = _compat.timeout_of(options) or self.timeout
        request = self._request_part(store, ranks, timeout, options.group_name)
        return PlaitBackend(request) if request else _Outsider(-1, len(ranks))

    def merge(self, store: Any, options: Any, rank: int, size: int) -> "PlaitBackend":
        timeout = _compat.timeout_of(options)
        return PlaitBackend(Request(store, rank, size, timeout, spans_jobs=True))

    def perform_nocolor_split(self, device: object) -> None:
        """For ranks outside a `new_group`, of which Plait needs nothing."""

    allreduce_sparse = Collectives.allreduce


class _Outsider(_compat.Backend):  # type: ignore[misc]
    """What a split gives a rank that it leaves out. PyTorch crashes if a backend returns None."""


def create(given: Any, options: object) -> PlaitBackend:
    backend = PlaitBackend(read_request(given, options), given.process_group)
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # type: ignore[attr-defined]
        _wrapped.add(backend)
    return backend


def standalone_group(request: Request) -> dist.ProcessGroup:
    group = dist.ProcessGroup(request.store, request.rank, request.size)
    _compat.add_backend(group, PlaitBackend(request), dist.Backend.backend_capability[NAME])
    return group


@functools.cache
def _fill_gaps() -> None:
    """Wrap what PyTorch does not pass between a program and a backend in Python.

    The wrappers leave the calls on other backends as they were.
    """
    _compat.forward_to_held_works(Work)
    _compat.pass_for_gloo(PlaitBackend, uses_gpu)
    _compat.wrap("torch.distributed:ProcessGroup.split_group", _leaving_out)


def _leaving_out(split: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(split)
    def splitting(*arguments: Any, **named: Any) -> Any:
        group = split(*arguments, **named)
        backends = _compat.backends_of(group).values() if group is not None else ()
        return None if _Outsider in map(type, backends) else group

    return splitting
