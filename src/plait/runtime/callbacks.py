"""All that a communicator's native half asks of Python. See native/bindings/callbacks.h."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from plait import _native
from plait._native import GpuCall
from plait.compiler.plan import Plan
from plait.errors import MismatchError, PlaitError, StallError, name_ranks
from plait.planner.spec import PlanKey
from plait.runtime import arrays, finalizing, lifetime, objects, tensor_pickling
from plait.runtime.faults import causes, diagnostics, stalls
from plait.runtime.object_macs import ObjectMacs, Parts, Subject
from plait.runtime.state import BaseCommunicator, State
from plait.runtime.watching import Watched

if TYPE_CHECKING:
    from plait.gpu.executor.calls import Executor


class Callbacks:
    """A method that needs the communicator is given it, as keeping it would make a cycle."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.signs_objects = state.object_macs is not None
        self.cell_history = bytearray(8)  # Two bytes for each object collective, which writes them.

    # For calls.

    def plans(self, *key: Any) -> list[tuple[int, Plan]]:
        return self._state.planning.plans(PlanKey(*key))

    allocate = staticmethod(finalizing.with_imports(arrays.allocate_like))
    common_type = staticmethod(np.result_type)

    def exchange_counts(self, comm: BaseCommunicator, counts: list[int]) -> Any:
        return comm.all_to_all(np.array(counts, np.int64), _label="an exchange of counts")

    # For objects. Those that concern MACs are only called if `signs_objects`.

    reduce_tensor = staticmethod(tensor_pickling.reduce)
    allocate_storage = staticmethod(finalizing.with_imports(tensor_pickling.allocate_storage))

    @staticmethod
    @finalizing.with_imports
    def call_with_imports(function: Callable[..., Any], argument: object, **options: Any) -> Any:
        return function(argument, **options)

    def sign_object(self, subject: Subject, parts: Parts) -> bytes:
        return self._macs.sign(subject, parts)

    def check_object(self, comm: BaseCommunicator, *signed: Any) -> None:
        _insist(comm, self._macs.check, *signed)

    def next_serial(self, receiver: int) -> int:
        return self._macs.next_serial(receiver)

    def accept_serial(self, comm: BaseCommunicator, sender: int, serial: int) -> None:
        _insist(comm, self._macs.accept_serial, sender, serial)

    @property
    def _macs(self) -> ObjectMacs:
        assert self._state.object_macs
        return self._state.object_macs

    # For arrays on a GPU.

    def gpu_collective(self, comm: BaseCommunicator, call: GpuCall) -> Any:
        return (self._state.gpu or start_gpu(self._state)).submit(comm, call)

    def gpu_p2p(self, comm: BaseCommunicator, *call: Any) -> Any:
        return (self._state.gpu or start_gpu(self._state)).submit_p2p(comm, *call)

    def await_gpu(self, comm: BaseCommunicator) -> None:
        if self._state.gpu:
            self._state.gpu.await_calls(comm)

    # For failures. An error is returned, for the native half to raise.

    def error(self, *fields: Any) -> PlaitError:
        state, failure = self._state, diagnostics.Failure(*fields)
        error = diagnostics.to_error(failure, state.name, state.rank)
        diagnostics.name_job_ranks(error, state.job_ranks)
        causes.report(state, failure, error)
        return error

    def timeout_error(self, call: str, timeout: float, ranks: list[int]) -> StallError:
        who = name_ranks(ranks)
        error = StallError(f"{call} is still waiting for {who} after {timeout:g} s", ranks)
        diagnostics.name_job_ranks(error, self._state.job_ranks)
        return error

    def fork_error(self) -> PlaitError:
        return PlaitError(
            f'communicator "{self._state.name}" belongs to the parent of this forked process. '
            "Only the process that made a communicator can use it"
        )

    warn_of_stall = staticmethod(stalls.warn)


def _insist(comm: BaseCommunicator, check: Callable[..., None], *arguments: object) -> None:
    try:
        check(*arguments)
    except MismatchError as error:
        _native.abort(comm, str(error))  # Its connections can no longer be trusted.
        raise


def start_gpu(state: State) -> Executor:
    try:
        from plait.gpu.executor.calls import Executor
    except ImportError as error:
        raise TypeError(
            f"arrays on a GPU need PyTorch: `pip install 'plait[gpu]'`. {error}"
        ) from None
    from plait.gpu.executor.services import Services

    lifetime.close_collected()
    services = Services(
        name=state.name,
        settings=state.settings,
        is_on_one_host=len(state.local_ranks) == state.topology.ranks,
        constraints=state.planning.constraints,
        log=state.planning.log,
        exchange=objects.exchange,
        watch=Watched,
        at_exit=lifetime.after_closing_all,
    )
    with state.gpu_lock:
        state.gpu = state.gpu or Executor(services, state.topology.ranks)
    return state.gpu
