"""The methods that Torchcomms asks of a backend. It is not imported here, so tests need none."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from plait import Communicator
from plait.integrations.torch import _compat, observers, operations
from plait.integrations.torch.names import DEVICE_TYPES, NAME
from plait.integrations.torch.operations import Handle, Tensors
from plait.integrations.torch.untraced import untraced
from plait.runtime import adapters

# Torchcomms takes None for a call that has finished.
Result = Handle | None


@untraced
class Adapter:
    _comm: Communicator
    _name: str
    _blocks: bool

    def init(self, device: torch.device, name: str, options: Any) -> None:
        if device.type not in DEVICE_TYPES:
            raise ValueError(f'The "{NAME}" backend serves "cpu" and "cuda", and not {device}')
        rank, size = adapters.launchers_place(("TORCHCOMM_RANK", "TORCHCOMM_SIZE"))
        if size is None and options.store is not None:
            raise ValueError(
                "Torchcomms passes a backend neither rank nor size: set RANK and WORLD_SIZE, "
                "as torchrun and `plait run` do"
            )
        # `torch.distributed` sets this hint.
        blocks = options.hints.get("persistent_store") == "true"
        self.adopt(adapters.join(rank, size, options.store, options.timeout, name), name, blocks)

    def adopt(self, comm: Communicator, name: str, blocks: bool) -> None:
        adapters.ignore_shapes(comm)
        self._comm, self._name, self._blocks = comm, name, blocks

    def finalize(self) -> None:
        self._comm.close()

    def get_rank(self) -> int:
        return self._comm.rank

    def get_size(self) -> int:
        return self._comm.size

    def get_backend_name(self) -> str:
        return NAME

    def get_comm_name(self) -> str:
        return self._name

    def set_timeout(self, timeout: Any) -> None:
        adapters.set_timeout(self._comm, timeout.total_seconds())

    def split(self, ranks: Sequence[int], name: str, options: Any) -> Self | None:
        """Every rank calls this, with the ranks of its own new communicator or with none."""
        members, rank = list(ranks), self._comm.rank
        with adapters.checking(self._comm, "split"):
            if members and rank not in members:
                raise ValueError(f"rank {rank} must give ranks that include it, or none: {members}")
        color, key = (str(members), members.index(rank)) if members else (None, 0)
        comm = self._comm.split(color, key, _name=name)
        if comm is None:
            return None
        if comm.parent_ranks != members:
            comm.close()
            raise ValueError(f"of the ranks {members}, only {comm.parent_ranks} gave that list")
        child = type(self)()
        child.adopt(comm, name, self._blocks)
        child.set_timeout(options.timeout)
        return child

    def send(self, tensor: Tensor, dst: int, async_op: bool) -> Result:
        return _call("send", self._comm.send, (tensor, dst), async_op)

    def recv(self, tensor: Tensor, src: int, async_op: bool) -> Result:
        return _call("recv", self._comm.recv, (tensor, src), async_op)

    def broadcast(self, tensor: Tensor, root: int, async_op: bool) -> Result:
        return self._issue(operations.broadcast, async_op, tensor, root)

    def all_reduce(self, tensor: Tensor, op: Any, async_op: bool) -> Result:
        return self._issue(operations.all_reduce, async_op, tensor, self._operator(op))

    def reduce(self, tensor: Tensor, root: int, op: Any, async_op: bool) -> Result:
        return self._issue(operations.reduce, async_op, tensor, root, self._operator(op))

    def all_gather(self, out: Tensor | Tensors, x: Tensor, async_op: bool) -> Result:
        return self._issue(operations.all_gather, async_op, out, x)

    all_gather_v = all_gather_single = all_gather

    def reduce_scatter(self, out: Tensor, x: Tensor | Tensors, op: Any, async_op: bool) -> Result:
        return self._issue(operations.reduce_scatter, async_op, out, x, self._operator(op))

    reduce_scatter_v = reduce_scatter_single = reduce_scatter

    def all_to_all_single(self, out: Tensor, x: Tensor, async_op: bool) -> Result:
        return self.all_to_all_v_single(out, x, (), (), async_op)

    def all_to_all_v_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], x_rows: Sequence[int], async_op: bool
    ) -> Result:
        return self._issue(operations.all_to_all_single, async_op, out, x, out_rows, x_rows)

    def all_to_all(self, out: Tensors, x: Tensors, async_op: bool) -> Result:
        return self._issue(operations.all_to_all, async_op, out, x)

    def scatter(self, out: Tensor, x: Tensors, root: int, async_op: bool) -> Result:
        return self._issue(operations.scatter, async_op, out, x, root)

    def gather(self, out: Tensors, x: Tensor, root: int, async_op: bool) -> Result:
        return self._issue(operations.gather, async_op, out, x, root)

    def barrier(self, async_op: bool) -> Result:
        return self._issue(operations.barrier, async_op)

    # Torchcomms has no such calls. Programs reach these through `comm.get_backend_impl()`.

    def all_to_all_dynamic(
        self,
        x: Tensor,
        send_counts: Tensor,
        *,
        out: Tensor,
        recv_counts: Tensor,
        indices: Tensor | None = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
    ) -> Result:
        method = partial(self._comm.all_to_all_dynamic, algorithm=algorithm, precision=precision)
        return self._route(
            "all_to_all_dynamic", method, async_op, x, send_counts, out, recv_counts, indices
        )

    def all_to_all_combine(
        self,
        x: Tensor,
        send_counts: Tensor,
        *,
        out: Tensor,
        recv_counts: Tensor,
        indices: Tensor | None = None,
        async_op: bool = False,
        algorithm: object = None,
        precision: str | None = None,
    ) -> Result:
        method = partial(self._comm.all_to_all_combine, algorithm=algorithm, precision=precision)
        return self._route(
            "all_to_all_combine", method, async_op, x, send_counts, out, recv_counts, indices
        )

    def _route(
        self, name: str, method: Callable[..., Any], async_op: bool, *tensors: Tensor | None
    ) -> Result:
        def call(x: Any, sent: Any, out: Any, received: Any, indices: Any, async_op: bool) -> Any:
            return method(
                x, sent, out=out, recv_counts=received, indices=indices, async_op=async_op
            )

        return _call(name, call, tensors, async_op and not self._serves_a_group())

    def _issue(self, operation: Callable[..., Any], async_op: bool, *arguments: Any) -> Result:
        async_op = async_op and not self._serves_a_group()
        return _call(operation.__name__, operation, (self._comm, *arguments), async_op)

    def _serves_a_group(self) -> bool:
        """Under a process group, Torchcomms completes a collective's future only when its work is
        waited for, which DDP never does, and frees the work without the GIL. So they block."""
        for wrapper in () if self._blocks else _compat.live_backends():
            if hasattr(wrapper, "get_comm") and wrapper.get_comm().get_backend_impl() is self:
                self._blocks = True
        return self._blocks

    def _operator(self, op: Any) -> str:
        if (name := op.type.name) == "PREMUL_SUM":
            adapters.refuse(self._comm, "a reduction")
            raise NotImplementedError(
                "Torchcomms does not show the factor of PREMUL_SUM to a backend in Python. "
                "Multiply the tensor first, and use SUM"
            )
        return operations.operator_name(name)


def _call(
    name: str, function: Callable[..., Any], arguments: tuple[Any, ...], async_op: bool
) -> Result:
    if observers.profiling():
        function = observers.event(name, arguments)(function)
    handle = function(*arguments, async_op=async_op)
    return handle if async_op else None
