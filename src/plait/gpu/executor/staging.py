"""One call on the host path: a GPU's arrays go through pinned buffers and the engine.

A long call goes in pieces, so that the copies each way overlap the engine's work on others.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from plait._native import Communicator, GpuCall, run_custom
from plait._util.dtypes import numpy_dtype
from plait.bootstrap.timeouts import wait_limit
from plait.compiler.plan import Precision
from plait.errors import PlaitError
from plait.gpu.device import Device
from plait.gpu.executor.operands import (
    Operands,
    as_bytes,
    as_tensor,
    contract_of,
    fill,
    is_plain,
    may_be_on_gpu,
)
from plait.gpu.executor.streams import using
from plait.planner.quantization import QUANTIZABLE
from plait.planner.spec import PlanKey

PIECE_BYTES = 4 << 20

Copies = list[tuple[Tensor, Tensor]]  # Each on the GPU, and on the host.


class Staged:
    """The handle of a call through the host. Whoever waits or polls copies its results back."""

    def __init__(self, device: Device, uploads: Any, finish: Callable[[Any], Any]) -> None:
        self._uploads, self._finish = uploads, finish
        self._issuer = device.current_stream()
        self._pieces: deque[tuple[Any, Copies]] = deque()
        self._lock = threading.Lock()
        self._last: Any = None  # What the engine returned for the latest piece.
        self._outcome: list[Any] = []

    def download(self, copies: Copies) -> Any:
        """Returns an event for `add`."""
        for there, here in copies:
            here.copy_(there, non_blocking=True)
        return None if self._issuer is None else self._issuer.record_event()

    def add(self, downloaded: Any, start: Callable[[], Any], results: Copies) -> None:
        if downloaded is not None:
            downloaded.synchronize()
        self._pieces.append((start(), results))
        while len(self._pieces) > 1 and self._pieces[0][0].done():
            self._upload(self._pieces[0])

    def done(self) -> bool:
        if not all(work.done() for work, _ in self._pieces.copy()):
            return False
        with suppress(PlaitError):  # `wait` will raise it again.
            self.wait()
        return True

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        end = time.monotonic() + wait_limit(timeout)
        while pieces := self._pieces.copy():
            pieces[0][0].wait(None if timeout is None else max(end - time.monotonic(), 0))
            self._upload(pieces[0])
        with self._lock:
            if not self._outcome:
                with using(self._uploads):
                    self._outcome.append(self._finish(self._last))
                if self._uploads is not None:
                    self._uploads.record_event().synchronize()
        return self._outcome[0]

    def _upload(self, piece: object) -> None:
        """The first, which has ended, unless another thread has got to it."""
        with self._lock, using(self._uploads):
            if self._pieces and self._pieces[0] is piece:
                work, results = self._pieces[0]
                self._last = work.wait()
                for there, here in results:
                    there.copy_(here, non_blocking=True)
                self._pieces.popleft()


def stage_collective(
    comm: Communicator, device: Device, uploads: Any, call: GpuCall, operands: Operands
) -> Staged:
    def finish(_: object) -> Any:
        operands.unpack()
        return call.result

    staged = Staged(device, uploads, finish)
    key = PlanKey(*call.plan_key)
    name = key.collective
    dtype = numpy_dtype(call.type if call.op or key.element_bytes else np.uint8)
    contract = contract_of(call, comm.size)
    blocks = contract.input_blocks(comm.rank), contract.output_blocks(comm.rank)
    table = call.lengths or [[call.longest] * comm.size] * 2
    lengths = [
        table[side]
        if key.is_alltoallv
        else [table[0][k] if call.lengths else call.longest for k in own]
        for side, own in enumerate(blocks)
    ]
    # In an alltoallv, ranks could not agree on how many pieces there are.
    share = PIECE_BYTES // (1 if name in ("all_reduce", "reduce", "broadcast") else comm.size)
    room = max(call.longest, 1) if key.is_alltoallv else max(share // 4096, 1) * 4096
    firsts = range(0, max(call.longest, 1), room)
    inputs = _cut(operands.input, lengths[0], firsts, room, device)
    outputs = _cut(operands.output, lengths[1], firsts, room, device)
    events = [
        staged.download(copies + results * (name == "custom"))
        for (_, copies), (_, results) in zip(inputs, outputs, strict=True)
    ]
    for first, event, (x, _), (out, results) in zip(firsts, events, inputs, outputs, strict=True):
        counts = [[min(max(n - first, 0), room) // dtype.itemsize for n in row] for row in table]
        arrays = [each.numpy().view(dtype) for each in (x, out)]
        present = [array if own else None for array, own in zip(arrays, blocks, strict=True)]
        staged.add(event, partial(_start, comm, call, present[0], present[1], counts), results)
    return staged


def _cut(
    data: Tensor, lengths: list[int], firsts: range, room: int, device: Device
) -> list[tuple[Tensor, Copies]]:
    """For each piece, its share of every block side by side on the host."""
    host, used, pieces = device.host_memory(sum(lengths)), 0, []
    for first in firsts:
        copies, start = [], used
        for end, length in zip(accumulate(lengths), lengths, strict=True):
            if (n := min(length - first, room)) > 0:
                copies.append((data[end - length + first :][:n], host[used : used + n]))
                used += n
        pieces.append((host[start:used], copies))
    return pieces


def _start(comm: Communicator, call: GpuCall, x: Any, out: Any, counts: list[list[int]]) -> Any:
    key = PlanKey(*call.plan_key)
    name, algorithm = key.collective, key.algorithm
    # The label has the whole call's shape, on which ranks must agree before any piece counts.
    options: dict[str, Any] = {"out": out, "async_op": True, "_label": f"{call.text} on a GPU"}
    if call.op:
        options["op"] = call.op
    if name == "custom":
        return run_custom(comm, algorithm, x, **options)
    if name in ("reduce", "broadcast", "gather", "scatter"):
        options["root"] = key.root
    if key.is_alltoallv:
        options |= {"send_counts": counts[0], "recv_counts": counts[1]}
    elif call.lengths:
        options["counts"] = counts[0]
    if name in QUANTIZABLE:
        options["precision"] = _precision(call)
    return getattr(comm, name)(x, algorithm=algorithm, **options)


def _precision(call: GpuCall) -> str | None:
    key = PlanKey(*call.plan_key)
    return None if key.element_bytes and not key.precision else Precision(key.precision).name


class Mirrors:
    """Whole arrays on the host, for the calls that cannot go in pieces."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.reads: Copies = []
        self.writes: Copies = []
        self._unpacks: Copies = []

    def of(self, array: Any, type_name: str, reads: bool, writes: bool) -> Any:
        tensor = as_tensor(array)
        there, here = as_bytes(tensor), self._device.host_memory(tensor.nbytes)
        self.reads += [(there, here)] * reads
        self.writes += [(there, here)] * writes
        self._unpacks += [(tensor, there)] * (writes and not is_plain(tensor))
        try:
            dtype = numpy_dtype(type_name)
        except TypeError:
            dtype = np.dtype((np.void, tensor.element_size()))
        return here.numpy().view(dtype).reshape(tensor.shape)

    def stage(self, uploads: Any, start: Callable[[], Any], result: Any) -> Staged:
        """Without a `result` it gives the engine's."""

        def finish(engines: Any) -> Any:
            for tensor, data in self._unpacks:
                fill(tensor, data)
            return engines if result is None else result

        staged = Staged(self._device, uploads, finish)
        staged.add(staged.download(self.reads), start, self.writes)
        return staged


def stage_dynamic(comm: Communicator, device: Device, uploads: Any, call: GpuCall) -> Staged:
    mirrors, dispatches = Mirrors(device), call.name == "all_to_all_dynamic"

    def integers(array: Any, writes: bool = False) -> Any:
        if not may_be_on_gpu(array):
            return array
        return mirrors.of(array, str(array.dtype).removeprefix("torch."), True, writes)

    sent, received, indices = call.routing
    start = partial(
        getattr(comm, call.name),
        mirrors.of(call.x, call.type, True, False),
        integers(sent),
        out=mirrors.of(call.out, call.type, True, True),
        recv_counts=integers(received, dispatches),
        indices=integers(indices),
        async_op=True,
        algorithm=call.algorithm,
        precision=_precision(call),
    )
    return mirrors.stage(uploads, start, call.result)


def stage_p2p(
    comm: Communicator,
    device: Device,
    uploads: Any,
    outgoing: Any,
    dst: Any,
    incoming: Any,
    src: Any,
    tag: int,
) -> Staged:
    """`outgoing` and `incoming` are each an array, its type's name and its GPU, or else None."""
    mirrors = Mirrors(device)
    x, out = (
        side
        and (
            mirrors.of(side[0], side[1], side is outgoing, side is incoming)
            if side[2] >= 0
            else side[0]
        )
        for side in (outgoing, incoming)
    )
    if outgoing and incoming:
        start = partial(comm.sendrecv, x, dst, out, src, tag, async_op=True)
        return mirrors.stage(uploads, start, incoming[0])
    start = partial(comm.send, x, dst) if outgoing else partial(comm.recv, out, src)
    return mirrors.stage(uploads, partial(start, tag, async_op=True), None)
