"""Takes the calls that the native half has checked and found to be on a GPU, and starts them."""

import os
import warnings
from typing import Any

import torch

from plait._native import Communicator, ControlPlane, GpuCall, raise_if_failed
from plait.compiler.plan import Precision
from plait.errors import MismatchError, PlaitError, name_ranks
from plait.gpu.device import Device
from plait.gpu.executor.handles import Enqueued, Reached
from plait.gpu.executor.host_path import HostPath
from plait.gpu.executor.kernels import Kernels, Launch, stamp_of
from plait.gpu.executor.operands import Operands, arrays_of, listed, overlap, results_of
from plait.gpu.executor.services import Services
from plait.gpu.executor.startup import known_fallback_reason, load_together, start_kernels
from plait.gpu.executor.streams import Streams
from plait.gpu.limits import LIMITS
from plait.gpu.variants import Lengths, find_arithmetic
from plait.planner.choice import ranked_candidates
from plait.planner.spec import PlanKey
from plait.planner.targets.gpu import Gpu, Unsuitable

_MAX_REMEMBERED = 4096  # Kinds and lengths of calls.


class Executor:
    """Its methods are given the communicator, as keeping it would make a cycle."""

    def __init__(self, services: Services, ranks: int) -> None:
        self._services, self._interprets = services, services.settings.gpu == "interpreter"
        self._pid = os.getpid()
        self._number = -1  # Of the GPU, from the first call on.
        self._device: Device
        self._streams: Streams
        self._host: HostPath
        self._kernels: Kernels | None = None
        # Why there are no kernels. Empty if that needs no warning.
        self._fallback_reason = known_fallback_reason(services, ranks)
        self._launches: dict[object, Launch | None] = {}
        self._is_released = False
        self._warned: set[str] = set()

    def submit(self, comm: Communicator, call: GpuCall) -> Any:
        if call.device != self._number:
            self._adopt(call.device)
        if self._host.pending:
            self._host.finish_writes_to(arrays_of(call))
        longest, lengths = call.longest, call.lengths
        key = call.digest, longest, not lengths, call.plan_key
        try:
            launch = self._launches.get(key, False)
        except TypeError:  # What cannot be a key is no algorithm either, as the planner will say.
            launch = False
        if isinstance(launch, bool):
            launch = self._prepare(comm, call, key)
        if not (launch and (spans := call.spans)) or call.routing:
            return self._submit_slowly(comm, call, launch)
        if overlap(*spans) and not self._overlays(launch, spans, longest, lengths):
            return self._submit_slowly(comm, call, launch)
        if not call.async_op:
            self._streams.follow()
            self._launch(launch, call, spans[0], spans[2], longest, lengths)
            return call.result
        with self._streams.aside(arrays_of(call)):
            self._streams.follow()
            self._launch(launch, call, spans[0], spans[2], longest, lengths)
        return self._watched(comm, call, self._enqueued(comm, call))

    def submit_p2p(
        self,
        comm: Communicator,
        outgoing: Any,
        dst: Any,
        incoming: Any,
        src: Any,
        tag: int,
        async_op: bool,
    ) -> Any:
        sides = [side for side in (outgoing, incoming) if side and side[2] >= 0]
        for _, _, number in sides:
            if number != self._number:
                self._adopt(number)
        self._warn("send and recv have no kernels", 4)
        arrays = [array for array, _, _ in sides]
        sent = self._host.p2p(comm, async_op, arrays, outgoing, dst, incoming, src, tag)
        if async_op and incoming and isinstance(incoming[0], torch.Tensor):
            return self._services.watch(
                sent, [incoming[0]], "sendrecv" if outgoing else "recv", comm.rank
            )
        return sent

    def follow_writers(self, array: Any) -> None:
        """For one who reads an array on the current stream: earlier collectives write it first."""
        if self._is_live():
            self._host.finish_writes_to([array])
            self._streams.follow()

    def compile_kernels(
        self, comm: Communicator, type_name: str, op: str, precision: Precision
    ) -> None:
        in_precision = f", {precision.name}" if precision else ""
        label = f"compile_kernels({type_name}, {op}{in_precision})"
        self._services.exchange(comm, label, None)  # Ranks that disagree find out here.
        if self._fallback_reason == "":
            return
        if self._number < 0:
            if not (self._interprets or torch.cuda.is_available()):
                raise PlaitError(f"{label} needs a GPU, and PyTorch {torch.__version__} finds none")
            self._adopt(0 if self._interprets else torch.cuda.current_device())
        try:
            kernels, arithmetic = self._started(comm), find_arithmetic(type_name, op)
            if not arithmetic:
                raise Unsuitable(f"no kernel has the {op} of {type_name}")
            load_together(comm, self._services, kernels, [(arithmetic, precision)], label)
        except Unsuitable as reason:
            self._warn(str(reason), 4)

    def unfinished(self, comm: Communicator) -> list[Any]:
        """Handles for all calls so far."""
        if not self._is_live():
            return []
        staged = [each for each, _ in self._host.pending]
        return [*staged, Reached(comm, "a call on the GPU", self._streams.ends())]

    def drain(self, comm: Communicator) -> None:
        """Wait until every call has ended, well or badly."""
        if self._is_live():
            self._host.drain()
            self.unfinished(comm)[-1].wait()

    def await_calls(self, comm: Communicator) -> None:
        self.drain(comm)
        raise_if_failed(comm)

    def synchronize(self, comm: Communicator) -> None:
        self.await_calls(comm)
        self._raise_routing_error()

    def audit(self, comm: Communicator) -> None:
        """A rank that only had to send has checked nothing, and has no later call that would."""
        if not (self._is_live() and self._kernels):
            return
        senders, statuses = self._kernels.unread(), ControlPlane(comm).statuses()
        own = statuses[comm.rank]
        ranks = [peer for peer in senders if statuses[peer].issued <= own.issued]
        if ranks and not own.failure:  # A failure leaves messages unread, and has its own report.
            raise MismatchError(
                f'ranks disagree on a call of communicator "{self._services.name}": '
                f"{name_ranks(ranks)} sent rank {comm.rank}'s GPU what none of its calls took\n"
                "Every rank must make the same call.",
                [comm.rank, *ranks],
            )
        self._raise_routing_error()

    def is_capturing(self) -> bool:
        return self._is_live() and self._device.is_capturing()

    def release(self) -> None:
        """The engine has been closed. A forked child may not even let go of the mappings."""
        if self._is_live():
            kernels, self._kernels, self._fallback_reason = self._kernels, None, ""
            self._is_released = True
            self._launches.clear()
            self._host.pending.clear()
            if kernels:
                kernels.stop()
                kernels.memory.close()

    def _is_live(self) -> bool:
        return self._number >= 0 and not self._is_released and os.getpid() == self._pid

    def _raise_routing_error(self) -> None:
        if self._kernels and (error := self._kernels.take_routing_error()):
            raise error

    def _adopt(self, number: int) -> None:
        if self._number >= 0:
            raise ValueError(
                f"the array is on GPU {number}, but this communicator serves GPU {self._number}. "
                "Each rank has one GPU"
            )
        if self._interprets:
            from plait.gpu.interpreter import Interpreter

            self._device = Interpreter()
        else:
            from plait.gpu import hardware

            self._device = hardware.Gpu(number)
            self._services.at_exit(hardware.forget_buffers)
        self._streams, self._number = Streams(self._device), number
        self._host = HostPath(self._device, self._streams)

    def _prepare(self, comm: Communicator, call: GpuCall, key: object) -> Launch | None:
        """None for a call that needs no kernel, or can have none."""
        raise_if_failed(comm)
        constraints, launch = self._services.constraints(PlanKey(*call.plan_key)), None
        if not self._only_copies(comm, call):
            try:
                launch = self._choose(comm, call, constraints)
            except Unsuitable as reason:
                self._warn(str(reason), 5)
        if len(self._launches) >= _MAX_REMEMBERED:
            self._launches.clear()
        self._launches[key] = launch
        return launch

    def _only_copies(self, comm: Communicator, call: GpuCall) -> bool:
        return comm.size == 1 and call.algorithm is None and not call.routing

    def _choose(self, comm: Communicator, call: GpuCall, constraints: Any) -> Launch:
        kernels, name, root = self._started(comm), call.collective, call.root
        computes = call.op or call.name == "all_to_all_combine"
        arithmetic = find_arithmetic(call.type, call.op or "sum")
        if computes and not arithmetic:
            raise Unsuitable(f"no kernel has the {call.op or 'sum'} of {call.type}")
        wanted = root, constraints, call.longest, Gpu(LIMITS, kernels.blocks)
        candidate = ranked_candidates(name, kernels.topology, *wanted)[0].candidate
        form = (
            Lengths.DYNAMIC if call.routing else Lengths.COUNTED if call.lengths else Lengths.EVEN
        )
        launch = kernels.prepare(candidate, call.longest, arithmetic, form)
        grid = f"{launch.channels} channel(s) of {launch.lanes} lane(s)"
        self._services.log(f"{call.text} on a GPU: {launch.plan.name} on {grid}")
        return launch

    def _started(self, comm: Communicator) -> Kernels:
        if not self._kernels and self._fallback_reason is None:
            if self._device.is_capturing():
                raise PlaitError(
                    "a communicator's first call on a GPU maps its peers' memory, which cannot be "
                    "captured in a graph. Make one call before the capture"
                )
            try:
                self._kernels = start_kernels(comm, self._services, self._device)
            except Unsuitable as reason:
                self._fallback_reason = str(reason)
        if not self._kernels:
            raise Unsuitable(self._fallback_reason)
        return self._kernels

    def _warn(self, reason: str, depth: int) -> None:
        """Once for each, and only once at all where there are no kernels."""
        reason = reason if self._fallback_reason is None else self._fallback_reason
        if reason and reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(
                f'communicator "{self._services.name}" copies GPU arrays through the host, '
                f"which is slower and makes the host wait, because {reason}",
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
        return not launch.plan.is_alltoallv and spans[0] + starts[0] == spans[2] + starts[1]

    def _launch(
        self, launch: Launch, call: GpuCall, x: int, out: int, longest: int, lengths: Any
    ) -> None:
        assert self._kernels
        if lengths:
            lengths = lengths[0] + lengths[1] if launch.plan.is_alltoallv else lengths[0]
        stamp = stamp_of(call.issue(launch.digest), call.digest + launch.digest)
        self._kernels.run(launch, stamp, x, out, longest, *(lengths or (longest,)))

    def _submit_slowly(self, comm: Communicator, call: GpuCall, launch: Launch | None) -> Any:
        arrays = arrays_of(call)
        # Another library would reuse its memory without regard to PyTorch's streams.
        is_foreign = not all(
            isinstance(each, torch.Tensor) for each in listed(call.x) + listed(call.out)
        )
        runs_aside = call.async_op and not is_foreign
        # Ranks see an error at different times, so the call that raises it must still be made.
        routing_error = (
            self._kernels.take_routing_error() if call.routing and self._kernels else None
        )
        if not launch and not self._only_copies(comm, call):
            handle: Any = self._host.collective(comm, call, waits=not runs_aside)
        elif runs_aside:
            with self._streams.aside(arrays):
                self._enqueue(comm, call, launch)
            handle = self._enqueued(comm, call)
        else:
            self._enqueue(comm, call, launch)
            if is_foreign:
                self.synchronize(comm)
        if routing_error:
            self._streams.follow()
            raise routing_error
        if runs_aside:
            return self._watched(comm, call, handle)
        result = call.convert(call.result) if call.convert else call.result
        return Enqueued(comm, call.name, None, result) if call.async_op else result

    def _enqueued(self, comm: Communicator, call: GpuCall) -> Enqueued:
        return Enqueued(comm, call.name, self._streams.side, call.result)

    def _watched(self, comm: Communicator, call: GpuCall, handle: Any) -> Any:
        return self._services.watch(handle, results_of(call, comm.rank), call.name, comm.rank)

    def _enqueue(self, comm: Communicator, call: GpuCall, launch: Launch | None) -> None:
        self._streams.follow()
        operands = Operands(call, comm.rank, comm.size, self._device.torch_device)
        spans, longest, lengths = operands.spans(), call.longest, call.lengths
        if not launch:
            call.issue(0)
            if spans[0] != spans[2]:
                operands.separate()
                operands.output.copy_(operands.input)
        elif call.routing:
            from plait.gpu.executor.dynamic_counts import run_dynamic

            assert self._kernels
            operands.separate()
            run_dynamic(self._kernels, launch, call, operands)
        else:
            if not self._overlays(launch, spans, longest, lengths):
                operands.separate()
            self._launch(launch, call, operands.input.data_ptr(), spans[2], longest, lengths)
        operands.unpack()
