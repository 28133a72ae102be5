"""The communicator. Its collectives and messages are native; here is what needs Python."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from plait import _native
from plait._native import Work
from plait._util.dtypes import numpy_dtype
from plait.bootstrap.timeouts import as_seconds
from plait.compiler.plan import Precision
from plait.compiler.verifier import analyze
from plait.errors import PeerLostError, PlaitError
from plait.language import AllReduce, Reduce, ReduceScatter, Schedule
from plait.language.collectives import COLLECTIVES
from plait.language.tabulated import Tabulated
from plait.runtime import lifetime, splitting
from plait.runtime.callbacks import Callbacks, start_gpu
from plait.runtime.calls import checking
from plait.runtime.config import configure
from plait.runtime.envelopes import Envelope, envelope
from plait.runtime.faults import causes, diagnostics
from plait.runtime.monitor import tracing
from plait.runtime.pools import Group
from plait.runtime.state import BaseCommunicator, State, close_at_once
from plait.settings import Settings

__all__ = ["Communicator", "Work"]


class Communicator(BaseCommunicator):
    """A group of ranks that make the same collective calls in the same order.

    It comes from `plait.init`, `split` or `shrink`. `rank` and `size` are its own; `local_rank` and
    `local_size` count those of its ranks that are on this host. For one that has a parent,
    `parent_ranks[r]` is what rank r is there.
    """

    def __init__(
        self,
        rank: int,
        group: Group,
        settings: Settings,
        name: str = "world",
        epoch: int = 0,
        parent_ranks: list[int] | None = None,
        job_ranks: list[int] | None = None,
    ) -> None:
        job_ranks = job_ranks or list(range(len(group.members)))
        state = State(name, rank, job_ranks, epoch, group, settings)
        with tracing.opened(settings.trace) as trace:
            super().__init__(configure(state, group, trace), Callbacks(state))
        self.internal = state
        self.local_rank = state.local_ranks.index(rank)
        self.local_size = len(state.local_ranks)
        self.parent_ranks = parent_ranks
        if settings.debug:
            tuned = ", ".join(state.planning.tuning)
            state.planning.log(
                f"{state.topology}, tuned for {tuned}" if tuned else str(state.topology)
            )
        lifetime.close_at_exit(self)

    def probe(
        self, src: int | None = None, tag: int | None = None, *, block: bool = True
    ) -> Envelope | None:
        """Describe the message that `recv(x, src, tag)` would get next, and leave it waiting.

        None matches any rank, or any tag. With `block=False`, return None if no such message has
        arrived.
        """
        found = (_native.probe if block else _native.probe_now)(self, src, tag)
        return found and envelope(*found)

    def run(
        self,
        schedule: Schedule,
        x: Any = None,
        *,
        out: Any = None,
        op: str = "sum",
        async_op: bool = False,
    ) -> Any:
        """Run a schedule. One of a built-in collective behaves as that collective's method."""
        with checking(self, "run"):
            if not isinstance(schedule, Schedule):
                raise TypeError(f"expected a schedule from plait.compile or load, not {schedule!r}")
            if isinstance(schedule.collective, Tabulated):
                values = analyze(schedule).values
                if op == "avg" and values.reduces:
                    raise ValueError(f"{schedule.name} does not say what an average divides by")
                if out is None and self.rank in values.gaps:
                    raise TypeError(f"{schedule.name} writes only part of the output, so give out=")
        collective = schedule.collective
        if type(collective) not in COLLECTIVES.values():
            return _native.run_custom(self, schedule, x, out=out, op=op, async_op=async_op)
        options: dict[str, object] = {"out": out, "algorithm": schedule, "async_op": async_op}
        if collective.has_root:
            options["root"] = collective.root
        if isinstance(collective, AllReduce | Reduce | ReduceScatter):
            options["op"] = op
        return getattr(self, collective.name)(x, **options)

    def split(
        self, color: int | str | None, key: int = 0, *, _name: str = ""
    ) -> Communicator | None:
        """Make a communicator of the ranks that give the same `color`, in the order of `key`.

        Every rank calls this together. One that gives None gets None.
        """
        with checking(self, "split"):
            if not isinstance(color, str | None):
                color = _integer("color", int(color) if isinstance(color, np.bool_) else color)
            key = _integer("key", key)
        name = _name or f"{self.internal.name}/{color}"
        return splitting.split(self, color, key, name, self._derive)

    def shrink(self, *, timeout: float | timedelta | None = None) -> Communicator:
        """End this communicator, and return one over the ranks that are left, in the same order.

        Every survivor calls this. A rank that is alive and has not called it within `timeout`, the
        communicator's by default, is dropped like a silent one: only if a majority remains.
        """
        from plait.runtime.faults.shrinking import shrink

        seconds = self.internal.settings.timeout if timeout is None else as_seconds(timeout)
        if self.internal.is_shrunk:
            raise PlaitError(f'communicator "{self.internal.name}" has already ended in shrink()')
        self.internal.is_shrunk = True
        try:
            successor = shrink(self, seconds, self._derive)
            causes.withdraw()
            return successor
        except PeerLostError as error:
            diagnostics.name_job_ranks(error, self.internal.job_ranks)
            raise
        finally:
            close_at_once(self)

    def empty(self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any) -> NDArray[Any]:
        """An array in shared memory, which peers on this host work on in place."""
        lengths: Any = [shape] if type(shape) is int or not np.iterable(shape) else shape
        axes = [_integer("a length in shape", length) for length in lengths]
        if min(axes, default=0) < 0:
            raise ValueError(f"an array cannot have shape {tuple(axes)}")
        dtype = numpy_dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"elements of type {dtype} are pointers, which cannot be shared")
        nbytes = math.prod(axes) * dtype.itemsize
        try:
            memory = _native.allocate_shared(self, min(nbytes, 1 << 62))
        except MemoryError:
            raise MemoryError(f"this machine has no room for an array of {nbytes} bytes") from None
        return np.ndarray(axes, dtype, memory)

    def synchronize(self) -> None:
        """Wait until the calls on a GPU's arrays have ended, and raise if any has failed."""
        if self.internal.gpu:
            self.internal.gpu.synchronize(self)

    def compile_kernels(
        self, dtype: Any = "float32", op: str = "sum", *, precision: str | None = None
    ) -> None:
        """Compile and load the GPU kernels of all calls with this type, operator and precision.

        Every rank calls this together, on its current GPU. It does a first call's set-up too, which
        loads those for sums and averages of float32, bfloat16 and float16, and for copies.
        """
        from plait.gpu.variants import check_arithmetic

        with checking(self, "compile_kernels"):
            if precision not in (None, *Precision.__members__):
                names = ", ".join(Precision.__members__)
                raise ValueError(f"unknown precision {precision!r}: choose from {names}")
            if (element := numpy_dtype(dtype)).kind in "OSUMm" or element.fields:
                raise TypeError(f"a GPU has no arrays of type {element}")
            call = element.name, op, Precision[precision or "exact"]
            check_arithmetic(*call)
        (self.internal.gpu or start_gpu(self.internal)).compile_kernels(self, *call)

    def close(self) -> None:
        """Finish pending collectives and sends, give up pending receives, and leave."""
        lifetime.close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close() if lifetime.is_clean(error) else close_at_once(self)

    def __reduce__(self) -> Any:
        raise TypeError("a communicator belongs to its process, and cannot be pickled or copied")

    def __repr__(self) -> str:
        return (
            f'<communicator "{self.internal.name}": rank {self.rank} of {self.internal.topology}>'
        )

    def __del__(self) -> None:
        if hasattr(self, "internal") and self.internal.gpu and not sys.is_finalizing():
            lifetime.collect(self)

    def _derive(self, name: str, members: list[int], group: Group) -> Communicator:
        rank, epoch = members.index(self.rank), (self.internal.epoch + 1) % (1 << 16)
        job_ranks = [self.internal.job_ranks[member] for member in members]
        return Communicator(rank, group, self.internal.settings, name, epoch, members, job_ranks)


def _integer(role: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{role} must be an integer, not {value!r}")
    return operator.index(value)
