"""A communicator's calls through the host: starting them, and those that nobody has waited for."""

import sys
from contextlib import suppress
from functools import cached_property
from typing import Any

from plait._native import Communicator, GpuCall, abort
from plait.errors import PlaitError
from plait.gpu.device import Device
from plait.gpu.executor import staging
from plait.gpu.executor.operands import Operands, arrays_of, extent, listed, overlap
from plait.gpu.executor.staging import Staged
from plait.gpu.executor.streams import Streams


class HostPath:
    def __init__(self, device: Device, streams: Streams) -> None:
        self._device, self._streams = device, streams
        # Collectives, each with the memory that it has yet to write.
        self.pending: list[tuple[Staged, list[tuple[int, int]]]] = []
        self._p2p: list[Staged] = []

    def collective(self, comm: Communicator, call: GpuCall, waits: bool) -> Staged:
        self._refuse_if_impossible()
        self._streams.follow()
        if call.routing:
            staged = staging.stage_dynamic(comm, self._device, self._uploads, call)
        else:
            operands = Operands(call, comm.rank, comm.size, self._device.torch_device)
            if call.out is not None:  # In place, a piece is read before it is written.
                operands.separate()
            staged = staging.stage_collective(comm, self._device, self._uploads, call, operands)
        call.issue(0)
        if waits:
            _wait_or_abort(comm, staged)
        else:
            written = arrays_of(call) if call.out is None or call.routing else listed(call.out)
            self.pending.append((staged, list(map(extent, written))))
        return staged

    def p2p(self, comm: Communicator, async_op: bool, arrays: list[Any], *call: Any) -> Any:
        """It does not follow the kernels, whose peers may be waiting for this message."""
        self.finish_writes_to(arrays)
        self._refuse_if_impossible()
        staged = staging.stage_p2p(comm, self._device, self._uploads, *call)
        if not async_op:
            return _wait_or_abort(comm, staged)
        self._p2p = [*(each for each in self._p2p if not each.done()), staged]
        return staged

    def finish_writes_to(self, arrays: list[Any]) -> None:
        """A call sees the results of earlier collectives, as on a stream."""
        wanted = list(map(extent, arrays))
        for staged, written in self.pending:
            if any(overlap(*one, *other) for one in written for other in wanted):
                staged.wait()
        self.pending = [entry for entry in self.pending if not entry[0].done()]

    def drain(self) -> None:
        """A receive may never be matched, so only those that have been are copied."""
        while self.pending:
            with suppress(PlaitError):
                self.pending[0][0].wait()
            del self.pending[0]
        self._p2p = [each for each in self._p2p if not each.done()]

    @cached_property
    def _uploads(self) -> Any:
        return self._device.new_stream()

    def _refuse_if_impossible(self) -> None:
        if sys.is_finalizing():  # PyTorch then aborts on a view of a tensor, and hangs in `numpy`.
            raise PlaitError(
                "a GPU's arrays cannot be used once the interpreter is ending. "
                "Make this call from atexit or weakref.finalize, and not from __del__"
            )
        if self._device.is_capturing():
            raise PlaitError("this call goes through the host, so it cannot be captured in a graph")


def _wait_or_abort(comm: Communicator, staged: Staged) -> Any:
    try:
        return staged.wait()
    except Exception:
        raise
    except BaseException as error:  # As in any blocking call, the peers are left in mid-call.
        abort(comm, f"it was interrupted by {type(error).__name__}")
        raise
