"""Takes the calls that the native half has checked and found to be on a GPU, and starts them."""

import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from plait._native import GpuCall
from plait.errors import PlaitError
from plait.gpu.choice import Unsuitable, ranked_ways
from plait.gpu.device import Device
from plait.gpu.source import Lengths, find_arithmetic
from plait.runtime import lifetime
from plait.runtime.gpus import staging
from plait.runtime.gpus.kernels import Kernels, Launch, stamp_of
from plait.runtime.gpus.operands import Operands, arrays_of, as_tensor, listed, overlap
from plait.runtime.gpus.startup import start_kernels
from plait.runtime.gpus.streams import Streams, await_events

if TYPE_CHECKING:
    from plait.runtime.communicator import Communicator

_MOST_REMEMBERED = 4096  # Kinds and lengths of calls.


class Enqueued:
    """The handle of a call whose kernels are on `stream`."""

    def __init__(self, comm: "Communicator", call: GpuCall, stream: Any, result: Any) -> None:
        self._comm, self._name, self._result = comm, call.name, result
        self.stream = stream
        self._events = [] if stream is None else [stream.record_event()]

    def done(self) -> bool:
        return all(event.query() for event in self._events)

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        """Make the current stream wait. Only with a `timeout` does the host wait too."""
        if timeout is None:
            for event in self._events:
                torch.cuda.current_stream(self.stream.device).wait_event(event)
            self._comm._raise_if_failed()
            return self._result
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout

        def give_up(waited: float) -> None:
            if waited >= seconds:
                raise self._comm._impatience(self._name, seconds, [])

        await_events(self._events, give_up)
        self._comm._gpu.raise_failures()
        return self._result


class Executor:
    def __init__(self, comm: "Communicator") -> None:
        self._comm: Communicator = weakref.proxy(comm)
        self._strongly: Callable[[], Any] = weakref.ref(comm)
        self._pid = os.getpid()
        self._number = -1  # Of the GPU, from the first call on.
        self._device: Device
        self._streams: Streams
        self._kernels: Kernels | None = None
        self._obstacle: str | None = None  # Why there are none, once that is known.
        self._launches: dict[object, Launch | None] = {}
        self._staged: list[tuple[staging.Staged, set[int]]] = []  # With the storages in use.
        self._is_released = False
        self._warned: set[str] = set()

    def submit(self, call: GpuCall) -> Any:
        if call.device != self._number:
            self._adopt(call.device)
        if self._staged:
            self._finish_staged(arrays_of(call))
        longest, lengths = call.longest, call.lengths
        key = call.digest, longest, not lengths, call.need
        try:
            launch = self._launches.get(key, False)
        except TypeError:  # What cannot be a key is no algorithm either, as the planner will say.
            launch = False
        if isinstance(launch, bool):
            launch = self._prepare(call, key)
        if call.async_op or not (launch and (spans := call.spans)) or call.routing:
            return self._submit_slowly(call, launch)
        if overlap(*spans) and not self._overlays(launch, spans, longest, lengths):
            return self._submit_slowly(call, launch)
        self._streams.follow()
        self._launch(launch, call, spans[0], spans[2], longest, lengths)
        return call.result

    def mail(self, letter: Any, dst: Any, box: Any, src: Any, tag: int, async_op: bool) -> Any:
        sides = [side for side in (letter, box) if side and side[2] >= 0]
        for _, _, number in sides:
            if number != self._number:
                self._adopt(number)
        self._warn("send and recv have no kernels", 3)
        self._finish_staged([array for array, _, _ in sides])
        self._enter_host_path()
        arguments = self._uploads, letter, dst, box, src, tag
        staged = staging.stage_mail(self._strongly(), self._device, *arguments)
        return staged if async_op else self._wait_or_abort(staged)

    def drain(self, comm: "Communicator") -> None:
        """Wait until every call has ended, well or badly. A finaliser has no weak reference."""
        if self._number < 0 or self._is_released or os.getpid() != self._pid:
            return
        while self._staged:
            with suppress(PlaitError):
                self._staged[0][0].wait()
            del self._staged[0]

        def warn(_: float) -> None:
            if comm._claim_warning():
                comm._warn()

        await_events(self._streams.ends(), warn)

    def raise_failures(self) -> None:
        self._comm._raise_if_failed()
        self.raise_flaws()

    def raise_flaws(self) -> None:
        if self._kernels:
            from plait.runtime.gpus.routed import raise_flaws

            raise_flaws(self._kernels)

    def release(self) -> None:
        """The engine has been closed."""
        kernels, self._kernels, self._obstacle = self._kernels, None, ""
        self._is_released = True
        self._launches.clear()
        self._staged.clear()
        if kernels and os.getpid() == self._pid:
            kernels.stop()
            kernels.memory.close()

    def _adopt(self, number: int) -> None:
        if self._number >= 0:
            raise ValueError(
                f"the array is on GPU {number}, but this communicator serves GPU {self._number}. "
                "Each rank has one GPU"
            )
        if self._comm._interprets:
            from plait.gpu.interpreter import Interpreter

            self._device = Interpreter()
        else:
            from plait.gpu import hardware

            self._device = hardware.Gpu(number)
            if hardware.forget_buffers not in lifetime.after_closing_all:
                lifetime.after_closing_all.append(hardware.forget_buffers)
        self._streams, self._number = Streams(self._device), number

    def _prepare(self, call: GpuCall, key: object) -> Launch | None:
        """None for a call that needs no kernel, or can have none."""
        self._comm._raise_if_failed()
        constraints, launch = self._comm._planning.constraints(*call.need), None
        if not self._only_copies(call):
            try:
                launch = self._choose(call, constraints)
            except Unsuitable as obstacle:
                self._warn(str(obstacle), 4)
        if len(self._launches) >= _MOST_REMEMBERED:
            self._launches.clear()
        self._launches[key] = launch
        return launch

    def _only_copies(self, call: GpuCall) -> bool:
        return self._comm.size == 1 and call.algorithm is None and not call.routing

    def _choose(self, call: GpuCall, constraints: Any) -> Launch:
        kernels, (name, root, *_) = self._started(), call.need
        computes = call.op or call.name == "all_to_all_combine"
        arithmetic = find_arithmetic(call.type, call.op or "sum")
        if computes and not arithmetic:
            raise Unsuitable(f"no kernel has the {call.op or 'sum'} of {call.type}")
        (way, _), *_ = ranked_ways(name, kernels.topology, root, constraints, call.longest)
        form = Lengths.ROUTED if call.routing else Lengths.COUNTED if call.lengths else Lengths.EVEN
        launch = kernels.prepare(way, call.longest, arithmetic, form)
        grid = f"{launch.channels} channel(s) of {launch.lanes} lane(s)"
        self._comm._planning.log(f"{call.text} on a GPU: {launch.plan.name} on {grid}")
        return launch

    def _started(self) -> Kernels:
        if self._comm._planning.settings.gpu == "host":
            self._obstacle = ""
        if not self._kernels and self._obstacle is None:
            if self._device.is_capturing():
                raise PlaitError(
                    "a communicator's first call on a GPU maps its peers' memory, which cannot be "
                    "captured in a graph. Make one call before the capture"
                )
            try:
                self._kernels = start_kernels(self._strongly(), self._device)
            except Unsuitable as obstacle:
                self._obstacle = str(obstacle)
        if not self._kernels:
            raise Unsuitable(self._obstacle)
        return self._kernels

    def _warn(self, obstacle: str, depth: int) -> None:
        """Once for each, and only once at all where there are no kernels."""
        obstacle = obstacle if self._obstacle is None else self._obstacle
        if (
            obstacle
            and obstacle not in self._warned
            and self._comm._planning.settings.gpu != "host"
        ):
            self._warned.add(obstacle)
            warnings.warn(
                f'communicator "{self._comm._name}" copies GPU arrays through the host, which is '
                f"slower and makes the host wait, because {obstacle}",
                stacklevel=depth,
            )

    @staticmethod
    def _overlays(launch: Launch, spans: Any, longest: int, lengths: list[list[int]]) -> bool:
        """Whether the arrays overlap in the one way that the verifier has proved right."""
        if not (overlay := launch.plan.overlay):
            return False
        if not lengths:
            return bool(spans[0] + overlay[0] * longest == spans[2] + overlay[1] * longest)
        starts = [sum(row[:block]) for row, block in zip(lengths, overlay, strict=True)]
        return not launch.plan.private_lengths and spans[0] + starts[0] == spans[2] + starts[1]

    def _launch(
        self, launch: Launch, call: GpuCall, x: int, out: int, longest: int, lengths: Any
    ) -> None:
        assert self._kernels
        if lengths:
            lengths = lengths[0] + lengths[1] if launch.plan.private_lengths else lengths[0]
        stamp = stamp_of(call.issue(launch.digest), call.digest + launch.digest)
        self._kernels.run(launch, stamp, x, out, longest, *(lengths or (longest,)))

    def _submit_slowly(self, call: GpuCall, launch: Launch | None) -> Any:
        arrays, comm = arrays_of(call), self._strongly()
        # Another library would reuse its memory without regard to PyTorch's streams.
        is_foreign = not all(
            isinstance(each, torch.Tensor) for each in listed(call.x) + listed(call.out)
        )
        if not launch and not self._only_copies(call):
            staged = self._stage(call)
            if call.async_op and not is_foreign:
                storages = {as_tensor(each).untyped_storage().data_ptr() for each in arrays}
                self._staged.append((staged, storages))
                return staged
            self._wait_or_abort(staged)
        elif call.async_op and not is_foreign:
            with self._streams.aside(arrays) as stream:
                self._enqueue(call, launch)
            return Enqueued(comm, call, stream, call.result)
        else:
            self._enqueue(call, launch)
            if is_foreign:
                comm.synchronize()
        result = call.convert(call.result) if call.convert else call.result
        return Enqueued(comm, call, None, result) if call.async_op else result

    def _enqueue(self, call: GpuCall, launch: Launch | None) -> None:
        self._streams.follow()
        operands = self._operands(call)
        spans, longest, lengths = operands.spans(), call.longest, call.lengths
        if not launch:
            call.issue(0)
            if spans[0] != spans[2]:
                operands.separate()
                operands.output.copy_(operands.input)
        elif call.routing:
            from plait.runtime.gpus.routed import run_routed

            assert self._kernels
            operands.separate()
            run_routed(self._kernels, launch, call, operands)
        else:
            if not self._overlays(launch, spans, longest, lengths):
                operands.separate()
            self._launch(launch, call, operands.input.data_ptr(), spans[2], longest, lengths)
        operands.unpack()

    def _operands(self, call: GpuCall) -> Operands:
        return Operands(call, self._comm.rank, self._comm.size, self._device.torch_device)

    @cached_property
    def _uploads(self) -> Any:
        return self._device.new_stream()

    def _enter_host_path(self) -> None:
        if self._device.is_capturing():
            raise PlaitError(
                "this call goes through the host, and so cannot be captured in a graph"
            )
        self._streams.follow()

    def _stage(self, call: GpuCall) -> staging.Staged:
        self._enter_host_path()
        comm = self._strongly()
        if call.routing:
            staged = staging.stage_routed(comm, self._device, self._uploads, call)
        else:
            operands = self._operands(call)
            if call.out is not None:  # In place, a piece is read before it is written.
                operands.separate()
            staged = staging.stage_collective(comm, self._device, self._uploads, call, operands)
        call.issue(0)
        return staged

    def _wait_or_abort(self, staged: staging.Staged) -> Any:
        try:
            return staged.wait()
        except Exception:
            raise
        except BaseException as error:  # As in any blocking call, the peers are left in mid-call.
            self._comm._abort(f"it was interrupted by {type(error).__name__}")
            raise

    def _finish_staged(self, arrays: list[Any]) -> None:
        """A call sees the results of earlier ones, as on a stream."""
        wanted = {as_tensor(each).untyped_storage().data_ptr() for each in arrays}
        for staged, storages in self._staged:
            if storages & wanted:
                staged.wait()
        self._staged = [entry for entry in self._staged if not entry[0].done()]
