"""PyTorch's private names, and what differs between its versions.

Every `import torch` loads this module, on any version. So it imports nothing of PyTorch's at the
top, and looks a private name up only when a module of the backend imports it from here. What a
Plait group needs only before PyTorch 2.14 is in `legacy/_compat.py`.
"""

import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from types import FrameType
from typing import Any

Version = tuple[int, int]

MIN_FOR_BACKEND = (2, 8)
MIN_FOR_COMPILE = (2, 13)
_MAX_TESTED = (2, 14)

_C10D = "torch.distributed.distributed_c10d"
_NATIVE_C10D = "torch._C._distributed_c10d"

# What the backend's modules import from here, as "module:attribute".
_NAMES = {
    "Backend": f"{_NATIVE_C10D}:Backend",
    "allows_inflight_inputs": f"{_NATIVE_C10D}:_allow_inflight_collective_as_graph_input",
    "register_work": f"{_NATIVE_C10D}:_register_work",
    "functional_operators": "torch:ops._c10d_functional",
    "increment_versions": "torch._C:_increment_version",
    "NativeFuture": "torch._C:Future",
    "enter_profiler_event": "torch._C._autograd:_record_function_with_args_enter",
    "exit_profiler_event": "torch._C._autograd:_record_function_with_args_exit",
    "profiling": "torch._C._autograd:_profiler_enabled",
}

_NOT_FORWARDED = (
    "is_completed",
    "is_success",
    "exception",
    "result",
    "source_rank",
    "_source_rank",
)


@functools.cache
def version() -> Version:
    major, minor = re.findall(r"\d+", import_module("torch").__version__)[:2]
    return int(major), int(minor)


def has_backend_class() -> bool:
    """Whether Python can subclass `Backend`. A PyTorch newer than any known is assumed to."""
    return version() >= (2, 14)


def has_known_fsdp_hooks() -> bool:
    """Whether FSDP2 takes custom collectives, and it is known which buffers it gives to users."""
    return (2, 9) <= version() <= _MAX_TESTED


def require(minimum: Version, what: str) -> None:
    if version() < minimum:
        wanted = ".".join(map(str, minimum))
        raise ImportError(
            f"{what} needs PyTorch {wanted} or later, and this is "
            f"{import_module('torch').__version__}. Upgrade with `pip install 'torch>={wanted}'`",
            name="torch",
        )


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, find(_NAMES[name]))


def find(path: str) -> Any:
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, filter(None, attributes.split(".")), import_module(module))
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"Plait needs {path.replace(':', '.')}, which PyTorch "
            f"{import_module('torch').__version__} lacks. It has been tested on PyTorch "
            "{}.{} to {}.{}".format(*MIN_FOR_BACKEND, *_MAX_TESTED),
            name="torch",
        ) from error


def wrap(path: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace the function at "module:attribute" with `wrapper(function)`."""
    module, _, attributes = path.partition(":")
    owner, _, attribute = attributes.rpartition(".")
    setattr(find(f"{module}:{owner}"), attribute, wrapper(find(path)))


# Registration. What older versions need of it is here too, since it must not load the backend.


def register_backend(name: str, create: Callable[[Any, object], Any]) -> None:
    """A name that PyTorch has already keeps its devices.

    A group has room for one backend of each type, and silently drops a second. All third-party
    backends and some of NCCL's have the type CUSTOM, so Plait takes that of UCC, which PyTorch's
    wheels lack. It must not be GLOO: DDP would then take the backend for Gloo's, and crash.
    """
    c10d = import_module(_C10D)
    devices = c10d.Backend.backend_capability.get(name, ["cpu"])
    kind = {"_backend_type": c10d.ProcessGroup.BackendType.UCC} if has_backend_class() else {}
    c10d.Backend.register_backend(name, create, extended_api=True, devices=devices, **kind)


class _DeferredName:
    """`Backend.PLAIT`, which PyTorch reads whenever a backend string names Plait."""

    def __init__(self, name: str, plugin: object, on_first_use: Callable[[], None]) -> None:
        self._name, self._plugin, self._on_first_use = name, plugin, on_first_use

    def __get__(self, _: object, backends: Any) -> str:
        backends._plugins[self._name.upper()] = self._plugin
        setattr(backends, self._name.upper(), self._name)
        self._on_first_use()
        return self._name


def defer_plugin(name: str, on_first_use: Callable[[], None]) -> None:
    """Keep a backend that was just registered out of the table of plug-ins until it is named.

    Once that table has any entry, a group such as "cpu:gloo" gets no default backend: it is named
    "undefined", and has no sequence numbers. `on_first_use` must call `choose_backends`.
    """
    backends, key = find(f"{_C10D}:Backend"), name.upper()
    setattr(backends, key, _DeferredName(name, backends._plugins.pop(key), on_first_use))


def choose_backends(choose: Callable[[str, int | None], str], plugin: str) -> None:
    """Pass each new group's backend string through `choose`, with this rank's number in it.

    The group also gets the default backend that it would have had without `plugin`.
    """
    c10d = import_module(_C10D)

    def choosing(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def choose_and_make(*arguments: Any, **named: Any) -> Any:
            call = inspect.signature(make).bind(*arguments, **named)
            asked = call.arguments["backend"]
            # The backends of Torchcomms do share a group, by device.
            if not (version() >= (2, 11) and c10d._use_torchcomms_enabled()):
                asked = call.arguments["backend"] = choose(asked, call.arguments["group_rank"])
            group, store = make(*call.args, **call.kwargs)
            if (
                list(c10d.Backend._plugins) == [plugin.upper()]
                and type(group) is c10d.ProcessGroup
                and ":" in asked
                and plugin not in asked
                and group.name() == "undefined"
            ):
                group._set_default_backend(c10d.ProcessGroup.BackendType.GLOO)
            return group, store

        return choose_and_make

    wrap(f"{_C10D}:_new_process_group_helper", choosing)


# Groups from PyTorch 2.14.


def add_backend(group: Any, backend: Any, devices: Iterable[Any]) -> None:
    """As the group's only one."""
    kind = group.BackendType.CUSTOM
    for device in devices:
        group._register_backend(import_module("torch").device(device), kind, backend)
    group._set_default_backend(kind)


def backends_of(group: Any) -> dict[Any, Any]:
    """By device, and without the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backends = {}
    for device in group._device_types:
        with suppress(RuntimeError):  # A group may list a device, and have no backend for it.
            backends[device] = group._get_backend(device)
    return {device: getattr(each, "wrapped_pg", each) for device, each in backends.items()}


def attach_flight_recorder(group: Any) -> Any:
    """The group's calls are recorded until the result's `remove` is called."""
    return find(f"{_NATIVE_C10D}:FlightRecorderHook").attach(group)


def timeout_of(options: object) -> timedelta | None:
    """That of a backend's options."""
    return getattr(options, "_timeout", None)


class PrivateBackendMethods:
    """The methods with private names that PyTorch calls on a backend."""

    count_collectives: Callable[[], int]
    named: Callable[[str], None]
    set_timeout: Callable[[timedelta], None]

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self.count_collectives()

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from zero."""

    def _set_group_uid(self, name: str) -> None:
        super()._set_group_uid(name)  # type: ignore[misc]
        self.named(name)


class PrivateWorkMethods:
    source_rank: Callable[[], int]

    def _source_rank(self) -> int:
        return self.source_rank()


def pass_for_gloo(ours: type, uses_gpu: Callable[[], bool]) -> None:
    """Tell ShardedTensor that a CPU job's group is Gloo's. For any other, it asks for a GPU."""

    def naming(method: Callable[[Any], str]) -> Callable[[Any], str]:
        def named(group: Any) -> str:
            is_ours = {type(each) for each in backends_of(group).values()} == {ours}
            return "gloo" if is_ours and not uses_gpu() else method(group)

        hide_from_dynamo(named)
        return named

    wrap(f"{_NATIVE_C10D}:ProcessGroup._get_backend_name", naming)


class _Unwrapping(threading.local):
    works: list[Any] | None = None  # A list while this thread looks inside a holder.


def forward_to_held_works(work_class: Any) -> None:
    """Make all methods of `Work` reach an instance of `work_class` that a backend has returned.

    PyTorch hands the program a holder in its place, which passes on only `wait` and `get_future`.
    Polling would never end, and `dist.recv` from any rank would raise. Nothing shows what a holder
    holds, so this calls its `get_future`, and has the work inside name itself.
    """
    base, unknown = find(f"{_NATIVE_C10D}:Work"), find(f"{_NATIVE_C10D}:OpType.UNKNOWN")
    unwrapping, get_future, no_future = _Unwrapping(), work_class.get_future, find("torch:Future")

    def get_future_or_tell(work: Any) -> Any:
        # Another library's work may be between, which must get a real future.
        if unwrapping.works is None or sys._getframe(1).f_code is not held_by.__code__:
            return get_future(work)
        unwrapping.works.append(work)
        return no_future([])

    def held_by(holder: Any) -> Any:
        # The works of PyTorch's own backends know their operation.
        if type(holder) is not base or int(holder._get_op_type()) != int(unknown):
            return None
        works = unwrapping.works = []
        try:
            with suppress(Exception):  # Another library's work may have no future.
                holder.get_future()
        finally:
            unwrapping.works = None
        return works[0] if works else None

    def forwarding(name: str, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(method)
        def forward(holder: Any) -> Any:
            work = held_by(holder)
            return method(holder) if work is None else getattr(work, name)()

        hide_from_dynamo(forward)
        return forward

    hide_from_dynamo(get_future_or_tell)
    work_class.get_future = get_future_or_tell
    for name in _NOT_FORWARDED:
        wrap(f"{_NATIVE_C10D}:Work.{name}", functools.partial(forwarding, name))


# Calls.


def live_backends() -> list[Any]:
    groups = list(find(f"{_C10D}:_world").pg_map)
    return [backend for group in groups for backend in backends_of(group).values()]


def hide_from_dynamo(function: Any) -> None:
    """Dynamo then skips the function's frames and those of its callees."""
    frames = find("torch._C._dynamo:eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # So that no caller inlines it.


def wrap_hook_registration(of_python: Callable[..., Any], of_built_in: Callable[..., Any]) -> None:
    wrap("torch.distributed:_register_comm_hook", of_python)
    wrap("torch.nn.parallel:DistributedDataParallel._register_builtin_comm_hook", of_built_in)


def is_called_by_backward() -> bool:
    """Whether C++ called Plait from a backward pass, with none of the program's Python between.

    On the thread that autograd keeps for a GPU, the backward pass has no frame.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("plait."):
        frame = frame.f_back
    return frame.f_code.co_name == "_engine_run_backward" if frame else in_backward()


def in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() >= 0)


def is_accumulating_gradient() -> bool:
    """C++ then calls a group only for DDP, which waits for the future when the pass has ended.

    That wait is queued after the last bucket's call, in all versions that have been tested.
    """
    node = sys.modules["torch"]._C._current_autograd_node()
    return type(node).__name__ == "AccumulateGrad" and version() <= _MAX_TESTED


def is_finishing_backward() -> bool:
    """Whether this thread has computed the gradients, and is running what was to come after."""
    return in_backward() and sys.modules["torch"]._C._current_autograd_node() is None


def after_backward(callback: Callable[[], None]) -> None:
    """Call it at the end of this thread's backward pass, if there is one."""
    if in_backward():
        sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(callback)


def base_of(view: Any) -> Any:
    return view._base


def shares_values(sparse: Any) -> bool:
    """Whether another tensor has the memory of this sparse tensor's values."""
    storage = sparse._values().untyped_storage()
    users: int = find("torch._C:_storage_Use_Count")(storage._cdata)
    return users > 2  # `sparse` and `storage` make two.
