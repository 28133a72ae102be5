"""The operations of a PyTorch process group. Their names and arguments are PyTorch's."""

# Each method stands for all of PyTorch's overloads of it.
# mypy: disable-error-code="override, assignment"

from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import count, zip_longest
from typing import Any

from torch import Tensor, strided
from torch.autograd.graph import increment_version
from torch.distributed import ReduceOp
from torch.nn import Parameter

from plait.integrations.torch import observers, operations, sparse
from plait.integrations.torch._compat import (
    AllreduceOptions,
    base_of,
    count_dispatch_modes,
    jit_tracing,
    profiling,
)
from plait.integrations.torch.base import BaseGroup
from plait.integrations.torch.ddp import await_hook_callbacks, hook_callbacks
from plait.integrations.torch.futures import Watcher
from plait.integrations.torch.gpus import capturing, on_gpus
from plait.integrations.torch.operations import Handle, Operator, Several, Tensors, coalesced
from plait.integrations.torch.options import OPERATORS, read_operator, read_options, seconds
from plait.integrations.torch.untraced import untraced
from plait.integrations.torch.work import FINISHED, Work
from plait.runtime import adapters

_OP, _ROOT = ("op",), ("root",)

# Gloo finishes these calls with a copy, which raises the versions of their results, so `backward`
# raises if autograd had saved one. It hides the others from autograd, and programs rely on that.
_SEEN_BY_AUTOGRAD = frozenset(
    {
        *("all_gather", "all_gather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
        *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
        *("all_reduce_coalesced", "all_to_all", "gather"),
    }
)


@untraced
class PlaitGroup(BaseGroup):
    def __init__(self, request: Any) -> None:
        super().__init__(request)
        self._all_reduce = self._comm.all_reduce
        self._watcher, self._sparse_watcher = Watcher(), Watcher()
        self._numbers, self._sparse_numbers = count(), count()
        self._batch: deque[Work] | None = None  # The calls since `_start_coalescing`.

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        # The way of a blocking `dist.all_reduce`, where every Python call would show.
        if (
            type(opts) is AllreduceOptions
            and not opts.asyncOp
            and (name := OPERATORS.get(hash(opts.reduceOp)))
            and len(tensors) == 1
            and not (tensors[0].is_sparse or hook_callbacks or jit_tracing())
            and not (profiling() or count_dispatch_modes())
        ):
            self._all_reduce(tensors[0], name)
            if name == "avg":
                increment_version(tensors[0])
            return FINISHED
        opts = read_options((opts or op or ReduceOp.SUM, timeout), {}, _OP)
        x, operator = self._one(tensors), read_operator(opts)
        if x.is_sparse:
            summed = (x, operator, self._sparse_numbers, self._sparse_watcher)
            return self._issue("sparse_all_reduce", sparse.all_reduce, summed, opts, [x])
        arguments, scales = (x, operator), _scales(operator)
        return self._issue("all_reduce", operations.all_reduce, arguments, opts, [x], scales)

    def reduce(self, tensors: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        opts, x = read_options(rest, named, _ROOT + _OP), self._one(tensors)
        arguments = (x, opts.rootRank, operator := read_operator(opts))
        return self._issue("reduce", operations.reduce, arguments, opts, [x], _scales(operator))

    def broadcast(self, tensors: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        opts, x = read_options(rest, named, _ROOT), self._one(tensors)
        return self._issue("broadcast", operations.broadcast, (x, opts.rootRank), opts, [x])

    def allgather(self, outputs: Any, inputs: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        opts, out = read_options(rest, named), self._one_list(outputs)
        return self._issue("all_gather", operations.all_gather, (out, self._one(inputs)), opts, out)

    def all_gather_single(self, out: Tensor, x: Tensor, *rest: Any, **named: Any) -> Work:
        opts = read_options(rest, named)
        return self._issue("all_gather_single", operations.all_gather, (out, x), opts, [out])

    def gather(self, outputs: Any, inputs: Tensor | Tensors, *rest: Any, **named: Any) -> Work:
        opts, out = read_options(rest, named, _ROOT), self._one_list(outputs)
        arguments = (out, self._one(inputs), opts.rootRank)
        return self._issue("gather", operations.gather, arguments, opts, out)

    def gather_single(self, out: Tensor, x: Tensor, *rest: Any, **named: Any) -> Work:
        opts = read_options(rest, named, _ROOT)
        arguments, is_root = (out, x, opts.rootRank), opts.rootRank == self._comm.rank
        return self._issue("gather_single", operations.gather, arguments, opts, [out], is_root)

    def scatter(self, outputs: Tensor | Tensors, inputs: Any, *rest: Any, **named: Any) -> Work:
        opts, out = read_options(rest, named, _ROOT), self._one(outputs)
        arguments = (out, self._one_list(inputs), opts.rootRank)
        return self._issue("scatter", operations.scatter, arguments, opts, [out])

    def reduce_scatter(
        self, outputs: Tensor | Tensors, inputs: Any, *rest: Any, **named: Any
    ) -> Work:
        opts, out = read_options(rest, named, _OP), self._one(outputs)
        arguments = (out, self._one_list(inputs), read_operator(opts))
        return self._issue("reduce_scatter", operations.reduce_scatter, arguments, opts, [out])

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *rest: Any, **named: Any) -> Work:
        name, opts = "reduce_scatter_single", read_options(rest, named)
        arguments = (out, x, read_operator(opts))
        return self._issue(name, operations.reduce_scatter, arguments, opts, [out])

    def alltoall(self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any) -> Work:
        opts, out = read_options(rest, named), list(outputs)
        return self._issue("all_to_all", operations.all_to_all, (out, inputs), opts, out)

    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *rest: Any,
        **named: Any,
    ) -> Work:
        opts, arguments = read_options(rest, named), (out, x, output_split_sizes, input_split_sizes)
        return self._issue(
            "all_to_all_single", operations.all_to_all_single, arguments, opts, [out]
        )

    def barrier(self, *rest: Any, **named: Any) -> Work:
        return self._issue("barrier", operations.barrier, (), read_options(rest, named), [])

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier's error names all the ranks that are missing."""
        self.barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout).wait()

    def allreduce_coalesced(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        opts = read_options(rest, named)
        arguments = (operations.all_reduce, [_distinct(tensors)], [read_operator(opts)])
        return self._issue("all_reduce_coalesced", coalesced, arguments, opts, list(tensors))

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, *rest: Any, **named: Any
    ) -> Work:
        """`outputs` has a list for each rank."""
        opts = read_options(rest, named)
        by_input = list(zip_longest(*outputs))
        arguments = (operations.all_gather, [by_input, inputs], ())
        return self._issue("all_gather_coalesced", coalesced, arguments, opts, list(outputs))

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> Work:
        name, opts = "all_gather_single_coalesced", read_options(rest, named)
        arguments = (operations.all_gather, [outputs, inputs], ())
        return self._issue(name, coalesced, arguments, opts, list(outputs))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> Work:
        name, opts = "reduce_scatter_single_coalesced", read_options(rest, named)
        arguments = (operations.reduce_scatter, [outputs, inputs], [read_operator(opts)])
        return self._issue(name, coalesced, arguments, opts, list(outputs))

    # The names from before PyTorch 2.13, which programs that call a group directly still use.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._post("send", self._comm.send, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._post("recv", self._comm.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._post("recv_any_source", self._comm.recv, tensors, None, tag)

    def _start_coalescing(self, device: object) -> None:
        self._batch = deque()

    def _end_coalescing(self, device: object) -> Work:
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
        if not observers.admit(name):
            return self._work(Several([]), results, None)
        if profiling():
            operation = observers.event(name, arguments)(operation)
        # Of its blocking calls, `torch.distributed` gives only a barrier a timeout.
        if not opts.asyncOp and (name != "barrier" or seconds(opts.timeout) is None):
            operation(self._comm, *arguments, False)
            handle = None
        else:
            handle = self._start(operation, arguments, seconds(opts.timeout))
        # Not before, since a call that is refused writes nothing. Nor in `wait`, which may never
        # be called, or only after the result has been saved.
        if seen_by_autograd or name in _SEEN_BY_AUTOGRAD:
            _mark_written(results)
        if handle is None:
            return FINISHED
        if not opts.asyncOp:
            handle.wait()
        return self._work(self._watch_bases(handle, name, results), results, next(self._numbers))

    def _watch_bases(self, handle: Handle, name: str, results: list[Any]) -> Handle:
        """PyTorch passes a complex tensor as a real view, which stays when the tensor moves."""
        if not results or not isinstance(first := results[0], Tensor) or base_of(first) is None:
            return handle
        views = (x for x in results if x.layout == strided and not x.is_complex())
        bases = [base for base in map(base_of, views) if base is not None and base.is_complex()]
        return adapters.Watched(handle, bases, name, self._comm.rank) if bases else handle

    def _start(
        self, operation: Callable[..., Handle], arguments: tuple[Any, ...], limit: float | None
    ) -> Handle:
        if limit is None:
            return operation(self._comm, *arguments, True)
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
        if not observers.admit(name):
            return self._work(Several([]), list(tensors), None)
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

    def _one(self, tensors: Any) -> Any:
        if type(tensors) is not list and isinstance(tensors, Tensor):
            return tensors
        if len(tensors) != 1:
            adapters.refuse(self._comm, "a collective")
            raise ValueError(f"a collective takes one tensor from each rank, not {len(tensors)}")
        return tensors[0]

    def _one_list(self, lists: Any) -> list[Tensor]:
        """A tensor for each rank, by itself or in a list of one. Empty off a root."""
        return list(lists if not lists or isinstance(lists[0], Tensor) else self._one(lists))


def _scales(operator: Operator) -> bool:
    """Gloo divides an average in place, which autograd sees as well."""
    return operator == "avg" or not isinstance(operator, str)


def _mark_written(results: list[Any]) -> None:
    is_flat = bool(results) and isinstance(results[0], Tensor)
    increment_version(results if is_flat else list(observers.tensors_in(results)))


def _distinct(tensors: Tensors) -> list[Tensor]:
    """Gloo reduces a tensor that is listed twice, as a tied weight may be, only once."""

    def place(position: int, x: Tensor) -> object:
        has_memory = type(x) in (Tensor, Parameter) and x.layout == strided and x.data_ptr()
        return (x.data_ptr(), x.shape, x.stride()) if has_memory else position

    return list({place(*listed): listed[1] for listed in enumerate(tensors)}.values())
