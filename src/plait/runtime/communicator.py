"""The communicator. Its collectives on arrays are native; here is what needs Python."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from plait import _native
from plait._native import Work
from plait.bootstrap.timeouts import as_seconds
from plait.bootstrap.transports import handshake
from plait.compiler.plan import Precision
from plait.compiler.verifier import analyze
from plait.errors import MismatchError, PeerLostError, PlaitError, StallError, name_ranks
from plait.language import AllReduce, Reduce, ReduceScatter, Schedule
from plait.language.collectives import COLLECTIVES
from plait.language.tabulated import Tabulated
from plait.planner.buffers import buffer_bytes, stream_from
from plait.runtime import arrays, finalizing, lifetime, objects, scalars, splitting
from plait.runtime.calls import checking
from plait.runtime.faults import diagnostics, stalls
from plait.runtime.faults.retained_parents import RetainedParents, is_kept
from plait.runtime.monitor import tracing
from plait.runtime.monitor.status_sockets import status_socket_name
from plait.runtime.planning import Planning
from plait.settings import Settings
from plait.topology import discovery

if TYPE_CHECKING:
    from plait.runtime.gpu.executor import Executor

__all__ = ["Communicator", "Work"]


class Communicator(_native.Communicator):
    """A group of ranks that make the same collective calls in the same order.

    It comes from `plait.init`, `split` or `shrink`. `rank` and `size` are its own; `local_rank` and
    `local_size` count those of its ranks that are on this host. For one that has a parent,
    `parent_ranks[r]` is what rank r is there.
    """

    _FIRST_CALL = 1
    _is_shrunk = False

    def __init__(
        self,
        rank: int,
        wiring: handshake.Connections,
        settings: Settings,
        name: str = "world",
        epoch: int = 0,
        parent_ranks: list[int] | None = None,
        job_ranks: list[int] | None = None,
    ) -> None:
        with tracing.opened(settings.trace) as trace:
            super().__init__(
                rank,
                wiring.routes,
                wiring.key,
                list(wiring.listeners),
                wiring.fabric,
                buffer_bytes(wiring.topology),
                stream_from(discovery.cache_bytes(level=3)),
                settings.timeout,
                wiring.topology.crowding > 1,
                epoch,
                self._FIRST_CALL,
                settings.heartbeat_timeout,
                name.encode(errors="replace").decode(),
                status_socket_name(wiring.key, rank, len(wiring.routes)),
                trace,
                job_ranks[rank] if job_ranks else rank,
            )
        self.local_rank = wiring.neighbours.index(rank)
        self.local_size = len(wiring.neighbours)
        self.parent_ranks = parent_ranks
        self._job_ranks = job_ranks or list(range(self.size))
        # Calls that Python is still finishing. Closing waits for them.
        self._unfinished: set[Any] = set()
        self._name = name
        self._epoch = epoch
        self._host, self._secret = wiring.host, wiring.secret
        self._object_macs = objects.ObjectMacs(
            wiring.key if len(set(wiring.topology.hosts)) > 1 else None
        )
        self._exchanges = wiring.exchanges
        self._addresses = [host for host, _ in wiring.routes[rank].ports]
        self._ports = {peer: to.ports[0] for peer, to in enumerate(wiring.routes) if to.ports}
        self._processes = wiring.processes
        self._retained_parents = RetainedParents()
        self._transports = [(route.transport, route.passed_over) for route in wiring.routes]
        self._planning = Planning(name, rank, wiring.topology, settings, wiring.timings)
        self._plans = self._planning.plans
        self._interprets = settings.gpu == "interpreter"
        tuned = f", tuned for {', '.join(wiring.timings)}" if wiring.timings else ""
        self._planning.log(f"{wiring.topology}{tuned}")
        lifetime.close_at_exit(self)

    @finalizing.with_imports
    def broadcast_object(
        self, obj: object = None, root: int = 0, *, async_op: bool = False, algorithm: object = None
    ) -> Any:
        """Return the root's `obj` on every rank."""
        root = self._check_root("broadcast_object", root)
        return objects.broadcast(self, obj, root, async_op, algorithm)

    @finalizing.with_imports
    def gather_object(
        self, obj: object, root: int = 0, *, async_op: bool = False, algorithm: object = None
    ) -> Any:
        """Return a list of every rank's `obj` on the root, and None elsewhere."""
        root = self._check_root("gather_object", root)
        return objects.gather(self, "gather_object", obj, root, async_op, algorithm)

    @finalizing.with_imports
    def all_gather_object(
        self, obj: object, *, async_op: bool = False, algorithm: object = None
    ) -> Any:
        """Return a list of every rank's `obj`."""
        return objects.gather(self, "all_gather_object", obj, None, async_op, algorithm)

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
            return self._run_custom(schedule, x, out=out, op=op, async_op=async_op)
        options: dict[str, object] = {"out": out, "algorithm": schedule, "async_op": async_op}
        if collective.has_root:
            options["root"] = collective.root
        if isinstance(collective, AllReduce | Reduce | ReduceScatter):
            options["op"] = op
        return getattr(self, collective.name)(x, **options)

    def split(self, color: int | str | None, key: int = 0) -> Communicator | None:
        """Make a communicator of the ranks that give the same `color`, in the order of `key`.

        Every rank calls this together. One that gives None gets None.
        """
        with checking(self, "split"):
            if not isinstance(color, str | None):
                color = _integer("color", int(color) if isinstance(color, np.bool_) else color)
            key = _integer("key", key)
        return splitting.split(self, color, key)

    def shrink(self, *, timeout: float | timedelta | None = None) -> Communicator:
        """End this communicator, and return one over the ranks that are left, in the same order.

        Every survivor calls this. A rank that is alive and has not called it within `timeout`, the
        communicator's by default, is dropped like a silent one: only if a majority remains.
        """
        from plait.runtime.faults.shrinking import shrink

        patience = self._planning.settings.timeout if timeout is None else as_seconds(timeout)
        if self._is_shrunk:
            raise PlaitError(f'communicator "{self._name}" has already ended in shrink()')
        self._is_shrunk = True
        try:
            successor = shrink(self, patience)
            lifetime.report_cause(set(), "")
            return successor
        except PeerLostError as error:
            diagnostics.name_job_ranks(error, self._job_ranks)
            raise
        finally:
            self._close()

    def empty(self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any) -> NDArray[Any]:
        """An array in shared memory, which peers on this host work on in place."""
        lengths: Any = shape if np.iterable(shape) else [shape]
        axes = [_integer("a length in shape", length) for length in lengths]
        if min(axes, default=0) < 0:
            raise ValueError(f"an array cannot have shape {tuple(axes)}")
        dtype = arrays.numpy_dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"elements of type {dtype} are pointers, which cannot be shared")
        nbytes = math.prod(axes) * dtype.itemsize
        try:
            memory = self._empty(min(nbytes, 1 << 62))
        except MemoryError:
            raise MemoryError(f"this machine has no room for an array of {nbytes} bytes") from None
        return np.ndarray(axes, dtype, memory)

    def synchronize(self) -> None:
        """Wait until the calls on a GPU's arrays have ended, and raise if any has failed."""
        if "_gpu" in vars(self):
            self._await_gpu()
            self._gpu.raise_routing_error()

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
            if (element := arrays.numpy_dtype(dtype)).kind in "OSUMm" or element.fields:
                raise TypeError(f"a GPU has no arrays of type {element}")
            call = element.name, op, Precision[precision or "exact"]
            check_arithmetic(*call)
        self._gpu.compile_kernels(*call)

    def abort(self) -> None:
        """End every pending and later call with an error, here and on the peers."""
        self._abort("it called abort()")

    def close(self) -> None:
        """Finish pending collectives and sends, give up pending receives, and leave."""
        lifetime.close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close() if lifetime.is_clean(error) else self._close()

    def __reduce__(self) -> Any:
        raise TypeError("a communicator belongs to its process, and cannot be pickled or copied")

    def __repr__(self) -> str:
        return f'<communicator "{self._name}": rank {self.rank} of {self._planning.topology}>'

    def __del__(self) -> None:
        if "_gpu" in vars(self) and not sys.is_finalizing():
            self._gpu.collect(self)

    def _close(self) -> None:
        if not is_kept(self):
            super()._close()
            if "_gpu" in vars(self):
                self._gpu.release()
            self._retained_parents.release()

    def _derive(self, name: str, members: list[int], wiring: handshake.Connections) -> Communicator:
        rank, epoch = members.index(self.rank), (self._epoch + 1) % (1 << 16)
        job_ranks = [self._job_ranks[member] for member in members]
        return Communicator(rank, wiring, self._planning.settings, name, epoch, members, job_ranks)

    def _check_root(self, name: str, root: int) -> int:
        with checking(self, name):
            if not 0 <= _integer("root", root) < self.size:
                raise ValueError(f"root {root} is not among ranks 0 to {self.size - 1}")
        return operator.index(root)

    # The native half calls the rest, and `_plans`.

    _allocate = staticmethod(arrays.allocate_like)
    _scalar_call = scalars.scalar_call

    @cached_property
    def _gpu(self) -> Executor:
        try:
            from plait.runtime.gpu.executor import Executor
        except ImportError as error:
            raise TypeError(
                f"arrays on a GPU need PyTorch: `pip install 'plait[gpu]'`. {error}"
            ) from None
        return Executor(self)

    def _await_gpu(self) -> None:
        if "_gpu" in vars(self):
            self._gpu.drain(self)
            self._raise_if_failed()

    def _exchange_counts(self, counts: list[int]) -> Any:
        return self.all_to_all(np.array(counts, np.int64), _label="an exchange of counts")

    def _error(self, *failure: Any) -> PlaitError:
        error = diagnostics.to_error(diagnostics.Failure(*failure), self._name, self.rank)
        diagnostics.name_job_ranks(error, self._job_ranks)
        if isinstance(error, PeerLostError | MismatchError | StallError):
            # The error may well end this process. Peers that then miss it should not blame it.
            lost = error.ranks if failure[0] in ("lost", "silent") else []
            quote = [
                str(error).partition("\n")[0],
                *diagnostics.in_whole_job(error.ranks, self._job_ranks),
            ]
            processes = {self._processes[rank] for rank in lost}
            lifetime.report_cause(processes, "\n".join(quote), failure[0] == "silent")
        return error

    def _warn(self) -> None:
        stalls.warn(self, self._name, self._job_ranks)

    def _timeout_error(self, call: str, timeout: float, ranks: list[int]) -> StallError:
        who = name_ranks(ranks)
        error = StallError(f"{call} is still waiting for {who} after {timeout:g} s", ranks)
        diagnostics.name_job_ranks(error, self._job_ranks)
        return error

    def _fork_error(self) -> PlaitError:
        return PlaitError(
            f'communicator "{self._name}" belongs to the parent of this forked process. '
            "Only the process that made a communicator can use it"
        )


def _integer(role: str, value: Any) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{role} must be an integer, not {value!r}")
    return operator.index(value)
