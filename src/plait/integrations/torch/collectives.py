"""The operations of a backend. Their names and arguments are those of PyTorch's `Backend`."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count, zip_longest
from typing import Any, NamedTuple

from torch import Tensor, strided
from torch.distributed import ReduceOp
from torch.nn import Parameter

from plait.integrations.torch import observers, operations, sparse
from plait.integrations.torch._compat import (
    allows_inflight_inputs,
    base_of,
    increment_versions,
    profiling,
)
from plait.integrations.torch.base import Base, Request
from plait.integrations.torch.ddp import await_hook_callbacks, hook_callbacks, watch_hooks
from plait.integrations.torch.futures import Watcher
from plait.integrations.torch.gpus import capturing, on_gpus
from plait.integrations.torch.operations import (
    Handle,
    Operator,
    ScaledSum,
    Several,
    Tensors,
    coalesced,
)
from plait.integrations.torch.untraced import untraced
from plait.integrations.torch.work import FINISHED, Work, seconds
from plait.runtime import adapters


class Options(NamedTuple):
    """Stands for any of PyTorch's options of a call."""

    rootRank: int = 0
    reduceOp: Any = ReduceOp.SUM
    timeout: Any = None
    asyncOp: bool = True


_DEFAULTS: Any = Options()

# By number, which is the hash of a ReduceOp. Going through its `op` takes three times as long.
_OPERATORS = {
    op.value: operations.operator_name(name)
    for name, op in ReduceOp.RedOpType.__members__.items()
    if name != "PREMUL_SUM"
}

# Gloo finishes these calls with a copy, which raises the versions of their results, so `backward`
# raises if autograd had saved one. It hides the others from autograd, and programs rely on that.
_SEEN_BY_AUTOGRAD = frozenset(
    {
        *("all_gather", "all_gather_single", "all_gather_single_coalesced"),
        *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
        *("all_reduce_coalesced", "all_to_all", "gather"),
    }
)


@untraced
class Collectives(Base):
    def __init__(self, request: Request) -> None:
        watch_hooks()
        super().__init__(request)
        self._all_reduce = self._comm.all_reduce
        self._receive = partial(self._comm.recv, _at_most=True)  # type: ignore[call-arg]
        self._watcher, self._sparse_watcher = Watcher(), Watcher()
        self._numbers, self._sparse_numbers = count(), count()
        self._batch: deque[Work] | None = None  # The calls since `start_coalescing`.

    def allreduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        x, operator = self._one(tensors), _operator(opts)
        if x.is_sparse:
            summed = (x, operator, self._sparse_numbers, self._sparse_watcher)
            return self._issue("sparse_all_reduce", sparse.all_reduce, summed, opts, [x])
        # The way of a plain sum, where every Python call would show.
        if operator == "sum" and not (hook_callbacks or profiling() or allows_inflight_inputs()):
            if not opts.asyncOp:
                self._all_reduce(x)
                return FINISHED
            if base_of(x) is None and not seconds(opts.timeout):
                return self._work(self._all_reduce(x, async_op=True), [x], next(self._numbers))
        arguments, scales = (x, operator), _scales(operator)
        return self._issue("all_reduce", operations.all_reduce, arguments, opts, [x], scales)

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        arguments = (x := self._one(tensors), opts.rootRank, operator := _operator(opts))
        return self._issue("reduce", operations.reduce, arguments, opts, [x], _scales(operator))

    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        x = self._one(tensors)
        return self._issue("broadcast", operations.broadcast, (x, opts.rootRank), opts, [x])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        out = self._one(outputs)
        return self._issue("all_gather", operations.all_gather, (out, self._one(inputs)), opts, out)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._issue("all_gather_single", operations.all_gather, (out, x), opts, [out])

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        out = self._one(outputs) if outputs else []
        arguments = (out, self._one(inputs), opts.rootRank)
        return self._issue("gather", operations.gather, arguments, opts, out)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = _DEFAULTS) -> Work:
        arguments = (out := self._one(outputs), self._one(inputs) if inputs else [], opts.rootRank)
        return self._issue("scatter", operations.scatter, arguments, opts, [out])

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = _DEFAULTS
    ) -> Work:
        arguments = (out := self._one(outputs), self._one(inputs), _operator(opts))
        return self._issue("reduce_scatter", operations.reduce_scatter, arguments, opts, [out])

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> Work:
        name, arguments = "reduce_scatter_single", (out, x, _operator(opts))
        return self._issue(name, operations.reduce_scatter, arguments, opts, [out])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        out = list(outputs)
        return self._issue("all_to_all", operations.all_to_all, (out, inputs), opts, out)

    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = _DEFAULTS,
    ) -> Work:
        name, arguments = "all_to_all_single", (out, x, output_split_sizes, input_split_sizes)
        return self._issue(name, operations.all_to_all_single, arguments, opts, [out])

    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        return self._issue("barrier", operations.barrier, (), opts, [])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """`timeout` may come in options. Any barrier's error names all the missing ranks."""
        limit = getattr(timeout, "timeout", timeout)
        opts = Options(timeout=timedelta(seconds=limit) if isinstance(limit, float) else limit)
        self._issue("barrier", operations.barrier, (), opts, []).wait()

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        arguments = (operations.all_reduce, [_distinct(tensors)], [_operator(opts)])
        return self._issue("all_reduce_coalesced", coalesced, arguments, opts, list(tensors))

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        """`outputs` has a list for each rank."""
        arguments = (operations.all_gather, [list(zip_longest(*outputs)), inputs], ())
        work = self._issue("all_gather_coalesced", coalesced, arguments, opts, list(outputs))
        increment_versions(list(observers.tensors_in(outputs)))
        return work

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        arguments = (operations.all_gather, [outputs, inputs], ())
        return self._issue("all_gather_single_coalesced", coalesced, arguments, opts, list(outputs))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        name = "reduce_scatter_single_coalesced"
        arguments = (operations.reduce_scatter, [outputs, inputs], [_operator(opts)])
        return self._issue(name, coalesced, arguments, opts, list(outputs))

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._post("send", self._comm.send, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._post("recv", self._receive, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._post("recv_any_source", self._receive, tensors, None, tag)

    def start_coalescing(self) -> None:
        self._batch = deque()

    def end_coalescing(self) -> Work:
        batch, self._batch = self._batch or (), None
        # A future makes streams wait only on the devices of the tensors that it holds.
        results = on_gpus([work.tensors for work in batch])
        return Work(Several([work.handle for work in batch]), results, self._watcher)

    def _issue(
        self,
        name: str,
        operation: Callable[..., Any],
        arguments: tuple[Any, ...],
        opts: Any,
        results: list[Any],
        seen_by_autograd: bool = False,
    ) -> Work:
        if hook_callbacks:
            await_hook_callbacks()
        if profiling():
            operation = observers.event(name, arguments)(operation)
        # Of its blocking calls, `torch.distributed` gives only a barrier a timeout.
        is_async = opts.asyncOp
        limit = seconds(opts.timeout) if is_async or name == "barrier" else None
        if limit:
            handle = self._start_with_timeout(operation, arguments, limit)
        else:
            handle = operation(self._comm, *arguments, is_async)
        # Not before, since a call that is refused writes nothing. Nor in `wait`, which may never
        # be called, or only after the result has been saved.
        if seen_by_autograd or name in _SEEN_BY_AUTOGRAD:
            increment_versions(results)
        if is_async:
            handle = self._watch_bases(handle, name, results)
            return self._work(handle, results, next(self._numbers))
        if limit:
            handle.wait()
        # PyTorch may keep a work until its `wait` says which tensors are done with.
        return Work(Several([]), results, self._watcher) if allows_inflight_inputs() else FINISHED

    def _watch_bases(self, handle: Handle, name: str, results: list[Any]) -> Handle:
        """PyTorch passes a complex tensor as a real view, which stays when the tensor moves."""
        if not results or not isinstance(first := results[0], Tensor) or base_of(first) is None:
            return handle
        views = (x for x in results if x.layout == strided and not x.is_complex())
        bases = [base for base in map(base_of, views) if base is not None and base.is_complex()]
        return adapters.Watched(handle, bases, name, self._comm.rank) if bases else handle

    def _start_with_timeout(
        self, operation: Callable[..., Any], arguments: tuple[Any, ...], limit: float
    ) -> Any:
        adapters.set_timeout(self._comm, limit)
        try:
            return operation(self._comm, *arguments, True)
        finally:
            adapters.set_timeout(self._comm, self._timeout)

    def _post(
        self, name: str, method: Callable[..., Any], tensors: Tensors, peer: int | None, tag: int
    ) -> Work:
        if len(tensors) != 1:
            raise ValueError(f"{name} takes a list of one tensor, not of {len(tensors)}")
        if not 0 <= tag < sparse.FIRST_OWN_TAG:
            raise ValueError(f"tag must be from 0 to 2**31 - 1, not {tag}")
        if profiling():
            method = observers.event(name, tensors)(method)
        handle, results = method(tensors[0], peer, tag, async_op=True), list(tensors)
        if name != "send":
            handle = self._watch_bases(handle, name, results)
        return self._work(handle, results, None)

    def _work(self, handle: Handle, results: list[Any], number: int | None) -> Work:
        work = Work(handle, results, self._watcher, number)
        if (batch := self._batch) is not None:
            # After an exception, PyTorch never ends the batch, which must not hoard tensors.
            # Polling a GPU would break the capture of a graph.
            while batch and not capturing() and batch[0].is_completed() and batch[0].is_success():
                batch.popleft()
            batch.append(work)
        return work

    def _one(self, items: Sequence[Any]) -> Any:
        if len(items) != 1:
            adapters.refuse(self._comm, "a collective")
            raise ValueError(f"a collective takes one tensor from each rank, not {len(items)}")
        return items[0]


def _operator(opts: Any) -> Operator:
    op = opts.reduceOp
    # Its state ends with the factor, which older versions of PyTorch show in no other way.
    return _OPERATORS.get(hash(op)) or ScaledSum(op.__getstate__()[1])


def _scales(operator: Operator) -> bool:
    """Gloo divides an average in place, which autograd sees as well."""
    return operator == "avg" or not isinstance(operator, str)


def _distinct(tensors: Tensors) -> list[Tensor]:
    """Gloo reduces a tensor that is listed twice, as a tied weight may be, only once."""
    with suppress(RuntimeError):  # A sparse tensor has no address.
        if len({x.data_ptr() for x in tensors if type(x) in (Tensor, Parameter)}) == len(tensors):
            return list(tensors)

    def place(position: int, x: Tensor) -> object:
        has_memory = type(x) in (Tensor, Parameter) and x.layout == strided and x.data_ptr()
        return (x.data_ptr(), x.shape, x.stride()) if has_memory else position

    return list({place(*listed): listed[1] for listed in enumerate(tensors)}.values())
