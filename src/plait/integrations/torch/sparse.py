"""All-reduce of sparse tensors: every rank gets all ranks' entries, and adds them in rank order.

A collective on the numbers of entries gives the call its place in the order, and checks that ranks
agree on it. The entries travel as messages, since their lengths are not known until that has
ended, and by then the caller may have issued other collectives. For the same reason, the entries
of a GPU's tensor go through the host.
"""

import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import Communicator
from plait.integrations.torch import _compat
from plait.integrations.torch.futures import Watcher
from plait.integrations.torch.operations import Operator, ScaledSum
from plait.runtime import adapters

# The first of the communicator's tags that PyTorch's, which are signed, do not reach.
FIRST_OWN_TAG = 1 << 31


class SparseSum:
    """The handle of one such call. `numbers` tell its messages from those of other calls."""

    def __init__(
        self, comm: Communicator, x: Tensor, op: Operator, numbers: Iterator[int], watcher: Watcher
    ) -> None:
        with adapters.checking(comm, "all_reduce"):
            # The entries are read here, and not in the call's turn.
            for earlier in adapters.calls_in_python(comm).copy():
                if earlier.writes(x):
                    earlier.wait()
            own = _entries(x, op)
        self._comm, self._x, self._average = comm, x, op == "avg"
        self._stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
        self._tag = FIRST_OWN_TAG + next(numbers) % FIRST_OWN_TAG
        self._own = (own.indices(), own.values())
        what = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
        how = f"{x.sparse_dim()} sparse axes, {'avg' if self._average else 'sum'}"
        self._counts = comm.all_gather(
            np.array([len(own.values())]), async_op=True, _label=f"all_reduce({what}, {how})"
        )
        self._sends = [
            comm.send(part, peer, self._tag, async_op=True)
            for peer in range(comm.size)
            for part in self._own
            if peer != comm.rank
        ]
        self._ended = threading.Event()
        self._error: Exception | None = None
        adapters.calls_in_python(comm).add(self)
        watcher.watch(self._counts, self._tag, self._finish)

    def writes(self, x: Tensor) -> bool:
        return _owner(self._x) is _owner(x)

    def done(self) -> bool:
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> None:
        # Past this, every rank has made the call, and the rest needs nothing of their programs.
        try:
            self._counts.wait(timeout)
        except BaseException:
            # The end of the program must not wait again.
            adapters.calls_in_python(self._comm).discard(self)
            raise
        self._ended.wait()
        if self._error:
            adapters.raise_if_failed(self._comm)  # Only now has the program seen it.
            raise self._error

    @adapters.unseen()
    def _finish(self) -> None:
        try:
            counts = self._counts.wait().tolist()
            with torch.inference_mode(self._x.is_inference()), torch.no_grad():
                total = self._add(*self._receive(counts), counts)
                for send in self._sends:  # They may be reading the tensor's own entries.
                    send.wait()
                if self._stream is None:
                    self._store(total)
                else:
                    # The allocator ties the new entries to a stream, which must be the caller's.
                    with torch.cuda.stream(self._stream):
                        self._store(total.to(self._x.device))
                    self._stream.synchronize()
        except Exception as error:
            self._error = error
        self._ended.set()
        adapters.calls_in_python(self._comm).discard(self)

    def _store(self, total: Tensor) -> None:
        self._x.copy_(total)
        # PyTorch passes a complex tensor as a real view, which shares no new entries.
        base = _compat.base_of(self._x)
        if base is not None and base.is_complex() and not self._x.is_complex():
            base.copy_(torch.view_as_complex(total))

    def _receive(self, counts: list[int]) -> tuple[Tensor, Tensor]:
        own_indices, own_values = self._own
        indices = own_indices.new_empty(own_indices.shape[0], sum(counts))
        values = own_values.new_empty(sum(counts), *own_values.shape[1:])
        receives = []
        for peer, places in enumerate(
            zip(torch.split(indices, counts, 1), torch.split(values, counts), strict=True)
        ):
            for place, own in zip(places, self._own, strict=True):
                if peer == self._comm.rank:
                    place.copy_(own)
                else:
                    receives.append(self._comm.recv(place, peer, self._tag, async_op=True))
        for receive in receives:
            receive.wait()
        return indices, values

    def _add(self, indices: Tensor, values: Tensor, counts: list[int]) -> Tensor:
        """With the bits of a dense sum in rank order. `coalesce` promises no order."""
        shape, dtype = self._x.shape, self._x.dtype
        keys = indices.new_zeros(indices.shape[1])
        for axis, length in zip(indices, shape, strict=False):
            keys = keys * length + axis
        _, places, shares = torch.unique(keys, return_inverse=True, return_counts=True)
        united = indices.new_empty(len(indices), len(shares))
        united[:, places] = indices

        parts = torch.view_as_real(values) if dtype.is_complex else values
        is_narrow = parts.is_floating_point() and parts.element_size() < 4
        wide = parts.float() if is_narrow else parts  # To round once.
        total = wide.new_zeros(len(shares), *wide.shape[1:])
        if total.is_floating_point():  # A rank without an entry adds 0.0, and -0.0 adds nothing.
            total[shares == len(counts)] = -0.0
        for where, entries in zip(
            torch.split(places, counts), torch.split(wide, counts), strict=True
        ):
            total.index_add_(0, where, entries)
        if self._average:
            total.div_(len(counts))
        total = total.to(parts.dtype)
        if total.is_floating_point():  # Which NaN PyTorch makes depends on the position.
            total = torch.where(total.isnan(), total.new_tensor(math.nan), total)
        total = torch.view_as_complex(total) if dtype.is_complex else total
        return torch.sparse_coo_tensor(
            united, total, shape, check_invariants=False, is_coalesced=True
        )


def all_reduce(
    comm: Communicator,
    x: Tensor,
    op: Operator,
    numbers: Iterator[int],
    watcher: Watcher,
    async_op: bool,
) -> Any:
    handle = SparseSum(comm, x, op, numbers, watcher)
    return handle if async_op else handle.wait()


def _owner(x: Tensor) -> Tensor:
    """PyTorch makes a new real view of a complex tensor for each call."""
    base: Tensor | None = _compat.base_of(x)
    return x if base is None else base


def _may_hide_complex(x: Tensor) -> bool:
    """An inference tensor does not know its base, but that would share its values."""
    if not (x.is_inference() and x.is_floating_point() and x.dense_dim() and x.shape[-1] == 2):
        return False
    return _compat.shares_values(x)


def _entries(x: Tensor, op: Operator) -> Tensor:
    if not (x.is_cpu or x.is_cuda):
        raise TypeError(f"x is on the device '{x.device}', but Plait serves only 'cpu' and 'cuda'")
    if _may_hide_complex(x):
        raise TypeError(
            "in inference mode, the sum of a complex sparse tensor cannot be handed back, and x "
            "looks like PyTorch's real view of one. Pass torch.view_as_real(x).clone(), or if x is "
            "real, x.clone()"
        )
    if isinstance(op, ScaledSum):
        return op.scale(x.detach().cpu().coalesce())
    if op != "sum" and not (op == "avg" and x.is_floating_point()):
        raise TypeError(f"op {op!r} is not defined for sparse tensors of type {x.dtype}")
    return x.detach().cpu().coalesce()
