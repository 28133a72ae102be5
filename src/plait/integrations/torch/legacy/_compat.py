"""Plait as a subclass of `ProcessGroup`, for PyTorch 2.8 to 2.13.

Such a group has no inner backend, and its calls bypass PyTorch's dispatcher. So it must answer for
both, and the few parts of PyTorch that never ask it are wrapped when the first one is made. The
wrappers leave the calls on other groups as they were.
"""

# Each method stands for all of PyTorch's overloads of it.
# mypy: disable-error-code="override, assignment, misc"

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as native
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from plait import PlaitError
from plait.integrations.torch import _compat
from plait.integrations.torch.base import Request, read_request
from plait.integrations.torch.collectives import Collectives, Options
from plait.integrations.torch.gpus import uses_gpu
from plait.integrations.torch.names import DEVICE_TYPES, NAME
from plait.integrations.torch.observers import tensors_in
from plait.integrations.torch.operations import Several
from plait.integrations.torch.untraced import untraced
from plait.integrations.torch.work import Work
from plait.runtime import adapters

_groups: weakref.WeakSet["PlaitGroup"] = weakref.WeakSet()


def create(given: Any, options: object) -> "PlaitGroup":
    refuse_mixed(_backend_being_made())  # This request may have begun before any was reviewed.
    return PlaitGroup(read_request(given, options))


def standalone_group(request: Request) -> "PlaitGroup":
    return PlaitGroup(request)


# Backend strings.


def refuse_mixed(asked: str) -> None:
    """PyTorch would let a group that is written in Python take the others' devices too."""
    by_device = _by_device(asked) if ":" in asked else {}
    if NAME not in by_device.values():
        return
    if set(by_device.values()) != {NAME}:
        raise ValueError(
            f'Before PyTorch 2.14, the "{NAME}" backend cannot share a group with another, as '
            f'"{asked}" asks. Upgrade PyTorch, use "{NAME}" alone, or give each its own group: '
            f'start with "nccl", and pass new_group(backend="{NAME}") to the calls on CPU tensors.'
        )
    if not by_device.keys() <= set(DEVICE_TYPES):
        raise ValueError(f'The "{NAME}" backend serves "cpu" and "cuda", and not "{asked}"')


def in_place_of_gloo(asked: str) -> str:
    by_device = _by_device(asked)
    return NAME if "cpu" in by_device and set(by_device.values()) == {"gloo"} else asked


def _by_device(asked: Any) -> dict[str, Any]:
    return c10d.BackendConfig(asked).get_device_backend_map()


def _backend_being_made() -> str:
    """The backend string of the group that this thread is making. A backend is not told it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is vars(c10d) and frame.f_code.co_name == "_new_process_group_helper":
            return str(frame.f_locals["backend"])
        frame = frame.f_back
    return NAME


# The group.

_OPTIONS = {kind for name, kind in vars(native).items() if name.endswith("Options")}
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def _overloaded(
    method: Callable[..., Work], operator: str, depths: Sequence[int], *fields: str
) -> Any:
    """A method that takes all of `ProcessGroup`'s forms of a `Backend`'s.

    `operator` is the dispatcher's. Each leading argument is wrapped in lists until its tensors are
    as deep as `depths` says. An options object follows, or else `fields` and a timeout.
    """
    leading, fields = len(depths), (*fields, "timeout")
    probed = depths.index(min(depths)) if depths else None  # It has tensors on every rank.

    def call(group: "PlaitGroup", *arguments: Any, opts: Any = None, **named: Any) -> Work:
        if opts is not None:
            arguments = (*arguments, opts)
        if named or len(arguments) != leading + 1 or type(arguments[-1]) not in _OPTIONS:
            arguments = _read_overload(arguments, named, depths, fields)
        x = None if probed is None else arguments[probed]
        if type(x) is list and x:
            x = x[0]
        is_unusual = _len_torch_dispatch_stack() or _is_tracing() or getattr(x, "is_meta", False)
        if is_unusual and not _admit(method.__name__, operator, x):
            return group.nothing_done(arguments)
        return method(group, *arguments)

    return call


def _read_overload(
    arguments: tuple[Any, ...], named: dict[str, Any], depths: Sequence[int], fields: Sequence[str]
) -> tuple[Any, ...]:
    # The overloads' names for their tensors differ, but outputs precede inputs, and sizes follow.
    tensors = [name for name in named if name.startswith(("tensor", "input", "output"))]
    tensors.sort(key=lambda name: ("sizes" in name, not name.startswith("output")))
    positional = max(len(depths) - len(tensors), 0)
    leading, rest = (*arguments[:positional], *map(named.pop, tensors)), arguments[positional:]
    if len(leading) != len(depths) or len(rest) > len(fields) or named.keys() - fields[len(rest) :]:
        raise TypeError(f"expected the tensors, and then options or else {', '.join(fields)}")
    if rest and type(rest[0]) in _OPTIONS:
        opts = rest[0]
    else:
        given = dict(zip(fields, rest, strict=False)) | named
        opts = Options(**{_FIELDS[name]: value for name, value in given.items()})
    return (*map(_nested, leading, depths), opts)


def _nested(value: Any, depth: int) -> Any:
    if depth == 2 and value and isinstance(value[0], Tensor):
        return [list(value)]
    return [value] if depth == 1 and isinstance(value, Tensor) else value


def _message(method: Callable[..., Work]) -> Any:
    def call(group: "PlaitGroup", tensors: Sequence[Tensor], *rest: int, **named: int) -> Work:
        if tensors and not _admit(method.__name__, None, tensors[0]):
            return group.nothing_done([tensors])
        return method(group, tensors, *rest, **named)

    return call


def _admit(name: str, operator: str | None, x: object) -> bool:
    """Does as the dispatcher's modes would, and says whether the call's tensors are real."""
    if _len_torch_dispatch_stack() or _is_tracing():
        keys = torch._C._TorchDispatchModeKey
        # `torch.export` traces ahead of the dispatcher's modes.
        proxies = (torch._C._get_dispatch_mode, torch._ops._get_dispatch_mode_pre_dispatch)
        if _is_tracing() or any(find(keys.PROXY) for find in proxies):
            raise NotImplementedError(
                f'Before PyTorch 2.14, a trace would leave out {name} on the "{NAME}" backend. '
                "Use torch.compile, or the functional collectives"
            )
        debug = sys.modules.get("torch.distributed.tensor.debug")
        for mode in _get_current_dispatch_mode_stack():
            if debug and operator and isinstance(mode, debug.CommDebugMode):
                mode.comm_counts[getattr(torch.ops.c10d, operator)] += 1
        if torch._C._get_dispatch_mode(keys.FAKE):
            return False
    return not getattr(x, "is_meta", False)


@untraced
class PlaitGroup(Collectives, _compat.PrivateBackendMethods, dist.ProcessGroup):
    def __init__(self, request: Request) -> None:
        _wrap_pytorch()
        super().__init__(request)
        self._description = ""
        _groups.add(self)

    allreduce = _overloaded(Collectives.allreduce, "allreduce_", [1], "op")
    reduce = _overloaded(Collectives.reduce, "reduce_", [1], "root", "op")
    broadcast = _overloaded(Collectives.broadcast, "broadcast_", [1], "root")
    allgather = _overloaded(Collectives.allgather, "allgather_", [2, 1])
    gather = _overloaded(Collectives.gather, "gather_", [2, 1], "root")
    scatter = _overloaded(Collectives.scatter, "scatter_", [1, 2], "root")
    reduce_scatter = _overloaded(Collectives.reduce_scatter, "reduce_scatter_", [1, 2], "op")
    alltoall = _overloaded(Collectives.alltoall, "alltoall_", [1, 1])
    barrier = _overloaded(Collectives.barrier, "", [])
    allreduce_coalesced = _overloaded(Collectives.allreduce_coalesced, "allreduce_coalesced_", [1])
    allgather_coalesced = _overloaded(
        Collectives.allgather_coalesced, "allgather_coalesced_", [2, 1]
    )

    # PyTorch 2.13 gave each of these the second name.
    _allgather_base = all_gather_single = _overloaded(
        Collectives.all_gather_single, "_allgather_base_", [0, 0]
    )
    _reduce_scatter_base = reduce_scatter_single = _overloaded(
        Collectives.reduce_scatter_single, "_reduce_scatter_base_", [0, 0]
    )
    alltoall_base = all_to_all_single = _overloaded(
        Collectives.all_to_all_single, "alltoall_base_", [0, 0, 0, 0]
    )
    allgather_into_tensor_coalesced = all_gather_single_coalesced = _overloaded(
        Collectives.all_gather_single_coalesced, "allgather_into_tensor_coalesced_", [1, 1]
    )
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = _overloaded(
        Collectives.reduce_scatter_single_coalesced, "reduce_scatter_tensor_coalesced_", [1, 1]
    )

    send, recv = _message(Collectives.send), _message(Collectives.recv)
    recv_anysource = _message(Collectives.recv_anysource)

    def nothing_done(self, arguments: Sequence[Any]) -> Work:
        return self._work(Several([]), list(tensors_in(arguments[:1])), None)

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier's error names all the ranks that are missing."""
        self.barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout).wait()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "PlaitGroup | None":
        name = group_name or f"{self._request.name}:split:{list(ranks)}"
        store = native.PrefixStore(f"{name}/", self._request.store)
        timeout = timeout or _compat.timeout_of(opts) or self.timeout
        if not (request := self._request_part(store, ranks, timeout, name)):
            return None
        group = PlaitGroup(request)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    splitGroup = split_group

    # PyTorch keeps the rest in the inner backend.

    # `bound_device_id` stays None, so a device mesh does not insist on `dist.split_group`.
    supports_coalescing = supports_splitting = supports_time_estimate = False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _get_backend(self, device: torch.device) -> Self:
        if device.type not in DEVICE_TYPES:
            raise RuntimeError(f'The "{NAME}" backend serves "cpu" and "cuda", and not {device}')
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """PyTorch warns about a group with two, which a program without a GPU should be spared."""
        return [torch.device(kind) for kind in (DEVICE_TYPES if uses_gpu() else ["cpu"])]

    def _get_backend_name(self) -> str:
        """ShardedTensor knows a CPU group by this name. For any other, it asks for a GPU."""
        return NAME if uses_gpu() else "gloo"

    @property
    def options(self) -> Any:
        return SimpleNamespace(
            backend=NAME,
            _timeout=self.timeout,
            group_name=self._request.name,
            global_ranks_in_group=list(self._request.members),
        )

    _set_default_timeout = Collectives.set_timeout

    def _start_coalescing(self, device: object) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: object) -> Work:
        return self.end_coalescing()

    def get_group_store(self) -> Any:
        return self._request.store

    def getGroupName(self) -> str:
        return self._request.name

    def setGroupName(self, name: str) -> None:
        self._request = self._request._replace(name=name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


# The parts of PyTorch that never ask such a group.


@functools.cache
def _wrap_pytorch() -> object:
    """Returns the library, whose kernels last only as long as it does."""
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for kernel in (all_gather_into_tensor_out, batch_p2p_ops):
        if hasattr(_compat.functional_operators, kernel.__name__):
            for key in map(str.upper, DEVICE_TYPES):
                library.impl(kernel.__name__, _for_plait_groups(kernel), key)  # type: ignore[no-untyped-call]
    dist.monitored_barrier = c10d.monitored_barrier = _instead(
        c10d.monitored_barrier, PlaitGroup.monitored_barrier
    )
    c10d._set_pg_timeout = _instead(c10d._set_pg_timeout, PlaitGroup.set_timeout)
    reducer = "torch.distributed:Reducer"
    _compat.wrap("torch.distributed:_register_comm_hook", _with_own_errors_of_hooks)
    _compat.wrap(f"{reducer}._delay_all_reduce", _with_own_errors)
    _compat.wrap(f"{reducer}._set_forward_pass_work_handle", _pass_work_from_cpp)
    ddp = "torch.nn.parallel:DistributedDataParallel"
    _compat.wrap(f"{ddp}._register_builtin_comm_hook", _compress_in_python)
    return library


def all_gather_into_tensor_out(group: PlaitGroup, x: Tensor, _size: int, *, out: Tensor) -> Tensor:
    _compat.register_work(out, group.all_gather_single(out, x))
    return out


def batch_p2p_ops(
    group: PlaitGroup, kinds: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    """What is waited for is a receive's tensor, or an empty one that stands for a send."""
    results = []
    for kind, peer, tag, tensor in zip(kinds, peers, tags, tensors, strict=True):
        work = {"isend": group.send, "irecv": group.recv}[kind]([tensor], peer, tag)
        results.append(tensor if kind == "irecv" else tensor.new_empty(0))
        _compat.register_work(results[-1], work)
    return results


def _for_plait_groups(kernel: Callable[..., Any]) -> Callable[..., Any]:
    operator = getattr(_compat.functional_operators, kernel.__name__).default
    built_in = functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)

    @untraced
    def dispatch(*arguments: Any, **named: Any) -> Any:
        *others, group = arguments
        if not isinstance(group, dist.ProcessGroup):
            group = native._resolve_process_group(group)
        if isinstance(group, PlaitGroup):
            return kernel(group, *others, **named)
        return built_in(*arguments, **named)

    return dispatch


def _instead(function: Callable[..., None], method: Callable[[Any, Any], None]) -> Any:
    """For a function of a group and a timeout, which serves only PyTorch's own backends."""

    @functools.wraps(function)
    def either(*arguments: Any, **named: Any) -> None:
        given = inspect.signature(function).bind(*arguments, **named).arguments
        if isinstance(group := given.get("group") or dist.group.WORLD, PlaitGroup):
            return method(group, given.get("timeout"))
        return function(*arguments, **named)

    return either


def _with_own_errors(wait: Callable[..., Any]) -> Callable[..., Any]:
    """For what waits on futures, which pass on only the text of an error."""

    def waiting(*arguments: Any) -> Any:
        try:
            return wait(*arguments)
        except RuntimeError as quote:
            for group in list(_groups):
                try:
                    with adapters.unseen():
                        adapters.raise_if_failed(group._comm)
                except PlaitError as error:
                    if f"{type(error).__name__}: {error}" in str(quote):
                        raise error from None
            raise

    return waiting


def _with_own_errors_of_hooks(register: Callable[..., None]) -> Callable[..., None]:
    def registering(reducer: object, state: object, hook: Callable[..., Any]) -> None:
        def watched(*arguments: object) -> Any:
            before = _count_calls()
            future = hook(*arguments)
            if _count_calls() != before and isinstance(future, _compat.NativeFuture):
                _compat.after_backward(_with_own_errors(future.wait))
            return future

        register(reducer, state, watched)

    return registering


def _count_calls() -> int:
    return sum(group.count_collectives() for group in list(_groups))


def _pass_work_from_cpp(keep: Callable[..., None]) -> Callable[..., None]:
    """With uneven inputs, DDP keeps only the C++ half of a work, whose own `wait` never returns."""

    @untraced
    def passing(reducer: object, work: dist.Work, *rest: Any) -> None:
        if isinstance(work, Work):
            work = native._create_work_from_future(work.get_future())  # type: ignore[attr-defined]
        keep(reducer, work, *rest)

    return passing


def _compress_in_python(register: Callable[..., None]) -> Callable[..., None]:
    """The hook in C++ cannot read a future that was completed from Python."""

    @functools.wraps(register)
    def registering(model: Any, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        if isinstance(model.process_group, PlaitGroup) and comm_hook_type.name == "FP16_COMPRESS":
            model.register_comm_hook(model.process_group, fp16_compress_hook)
        else:
            register(model, comm_hook_type)

    return registering
