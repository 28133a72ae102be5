"""PyTorch's private names, and what differs between its versions.

Every `import torch` loads this module, on any version. So it imports nothing of PyTorch's at the
top, and looks a private name up only when a module of the backend imports it from here.
"""

import functools
import re
import sys
from collections.abc import Callable
from importlib import import_module
from types import FrameType, FunctionType
from typing import Any

Version = tuple[int, int]

MIN_FOR_BACKEND = (2, 10)
MIN_FOR_COMPILE = (2, 13)
_MAX_TESTED = (2, 14)

_C10D = "torch.distributed.distributed_c10d"
_NATIVE_C10D = "torch._C._distributed_c10d"

# What the backend's modules import from here, as "module:attribute".
_NAMES = {
    "AllreduceOptions": f"{_NATIVE_C10D}:AllreduceOptions",
    "allows_inflight_inputs": f"{_NATIVE_C10D}:_allow_inflight_collective_as_graph_input",
    "make_premul_sum": f"{_NATIVE_C10D}:_make_nccl_premul_sum",
    "register_work": f"{_NATIVE_C10D}:_register_work",
    "resolve_group": f"{_NATIVE_C10D}:_resolve_process_group",
    "work_from_future": f"{_NATIVE_C10D}:_create_work_from_future",
    "functional_operators": "torch:ops._c10d_functional",
    "InductorBackend": "torch:_TorchCompileInductorWrapper",
    "NativeFuture": "torch._C:Future",
    "enter_profiler_event": "torch._C._autograd:_record_function_with_args_enter",
    "exit_profiler_event": "torch._C._autograd:_record_function_with_args_exit",
    "profiling": "torch._C._autograd:_profiler_enabled",
    "jit_tracing": "torch._C:_is_tracing",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
}

# What Plait wraps, once a program has asked for it.
_WRAPPED = {
    "make_group": f"{_C10D}:_new_process_group_helper",
    "ddp_register_hook": "torch.distributed:_register_comm_hook",
    "ddp_register_builtin_hook": (
        "torch.nn.parallel:DistributedDataParallel._register_builtin_comm_hook"
    ),
    "ddp_keep_work": f"{_NATIVE_C10D}:Reducer._set_forward_pass_work_handle",
    "ddp_first_static_reduction": f"{_NATIVE_C10D}:Reducer._delay_all_reduce",
}


@functools.cache
def version() -> Version:
    major, minor = re.findall(r"\d+", import_module("torch").__version__)[:2]
    return int(major), int(minor)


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
    return globals().setdefault(name, _find(_NAMES[name]))


def _find(path: str) -> Any:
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


def wrap(name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace the function that `_WRAPPED` lists as `name` with `wrapper(function)`."""
    function = _find(_WRAPPED[name])
    module, _, attributes = _WRAPPED[name].partition(":")
    owner, _, attribute = attributes.rpartition(".")
    setattr(_find(f"{module}:{owner}"), attribute, wrapper(function))


# Registration and the making of groups.


def _plugins_hide_gloo() -> bool:
    """Whether a group such as "cpu:gloo" gets no default backend once any plug-in is registered.

    Such a group is named "undefined", and has no sequence numbers.
    """
    return version() < (2, 14)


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

    `on_first_use` must see to `restore_default_backend`. Where the table does no harm, this does
    nothing.
    """
    if _plugins_hide_gloo():
        backends, key = _find(f"{_C10D}:Backend"), name.upper()
        setattr(backends, key, _DeferredName(name, backends._plugins.pop(key), on_first_use))


def restore_default_backend(group: Any, asked: str, plugin: str) -> None:
    """Give a new group the default backend that it would have had without `plugin`."""
    c10d = import_module(_C10D)
    if (
        _plugins_hide_gloo()
        and list(c10d.Backend._plugins) == [plugin.upper()]
        and type(group) is c10d.ProcessGroup
        and ":" in asked
        and plugin not in asked
        and group.name() == "undefined"
    ):
        group._set_default_backend(c10d.ProcessGroup.BackendType.GLOO)


def uses_torchcomms() -> bool:
    return version() >= (2, 11) and _find(f"{_C10D}:_use_torchcomms_enabled")()


def backends_by_device(asked: str) -> dict[str, str]:
    return dict(_find(f"{_C10D}:BackendConfig")(asked).get_device_backend_map())


def backend_being_made() -> str:
    """The backend string of the group that this thread is making. A backend is not told it."""
    maker = _WRAPPED["make_group"].partition(":")[2]
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == _C10D and frame.f_code.co_name == maker:
            return str(frame.f_locals["backend"])
        frame = frame.f_back
    raise RuntimeError("Make Plait's groups with init_process_group or new_group")


def live_backends() -> list[Any]:
    groups = list(_find(f"{_C10D}:_world").pg_map)
    return [group._get_backend(device) for group in groups for device in group._device_types]


# Calls.


def option_types() -> set[type]:
    native = vars(import_module(_NATIVE_C10D))
    return {kind for name, kind in native.items() if name.endswith("Options")}


def functional_library() -> Any:
    """For replacing the kernels of the functional collectives."""
    return import_module("torch.library").Library("_c10d_functional", "IMPL")


def built_in_kernel(operator: Any) -> Callable[..., Any]:
    key = _find("torch._C:DispatchKey.CompositeExplicitAutograd")
    return functools.partial(operator._op_dk, key)


def in_dispatch_mode(key: str) -> bool:
    """`key` is "PROXY" for the tracer of `make_fx`, or "FAKE" for fake tensors."""
    native = import_module("torch._C")
    return bool(native._get_dispatch_mode(getattr(native._TorchDispatchModeKey, key)))


def hide_from_dynamo(function: FunctionType) -> None:
    """Dynamo then skips the function's frames and those of its callees."""
    frames = _find("torch._C._dynamo:eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # So that no caller inlines it.


def calling_frame(levels: int) -> FrameType | None:
    """So many above the caller's. None if C++ made that call, on a thread of its own."""
    return sys._getframe(levels).f_back


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def after_backward(callback: Callable[[], None]) -> None:
    """Call it at the end of this thread's backward pass, if there is one."""
    torch = sys.modules["torch"]
    if torch._C._current_graph_task_id() >= 0:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def base_of(view: Any) -> Any:
    return view._base


def shares_values(sparse: Any) -> bool:
    """Whether another tensor has the memory of this sparse tensor's values."""
    storage = sparse._values().untyped_storage()
    users: int = _find("torch._C:_storage_Use_Count")(storage._cdata)
    return users > 2  # `sparse` and `storage` make two.


def keeps_guards() -> bool:
    """`aot_compile` calls a backend under a new context, whose guards nobody reads."""
    context = _find("torch._guards:TracingContext").try_get()
    guards = context and context.guards_context
    return bool(guards and not guards.skip_install and guards.dynamo_guards)


def guard(holds: Callable[..., object], text: str) -> None:
    """Have Dynamo compile the current graph again once `holds` is false."""
    add = functools.partial(_add_guard, holds=holds, text=text)
    source = _find("torch._dynamo.source:GlobalStateSource")()
    _find("torch._dynamo.guards:install_guard")(_find("torch._guards:Guard")(source, add))


def _add_guard(builder: Any, guard: Any, holds: Callable[..., object], text: str) -> None:
    builder.guard_manager.root.add_lambda_guard(holds, [text], guard.user_stack)


def inductor_setting(options: dict[str, Any], name: str) -> Any:
    return options.get(name, _find(f"torch._inductor.config:{name}"))


def graph_passes(options: dict[str, Any], hook: str) -> Any:
    """Those that the program has given to one of Inductor's hooks."""
    as_list = _find("torch._inductor.custom_graph_pass:get_custom_graph_passes")
    return as_list(inductor_setting(options, hook))


def free_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
