"""PyTorch's private names, as far as the FX pass needs them.

Dynamo's and Inductor's are imported on first use, since that takes a second and `plait.optimize`
needs none.
"""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch._library.effects import EffectType
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.distributed import distributed_c10d as c10d
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.nn import Module

__all__ = ["CustomGraphPass", "HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

if TYPE_CHECKING:
    from torch._inductor.custom_graph_pass import CustomGraphPass
else:

    def __getattr__(name: str) -> object:
        if name == "CustomGraphPass":
            from torch._inductor.custom_graph_pass import CustomGraphPass

            return CustomGraphPass
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Operators.


def schema(operation: OpOverload) -> torch.FunctionSchema:
    return operation._schema


def is_dispatched(operation: OpOverload) -> bool:
    """Whether the dispatcher has a kernel for it. It has none for TorchScript's own overloads."""
    return torch._C._dispatch_has_kernel(operation.name())  # type: ignore[no-untyped-call]


def is_composite(operation: OpOverload) -> bool:
    """Whether it is written as calls of other operators."""
    return operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_native_function(target: object, name: str) -> bool:
    """Whether `target` is the C++ function `name` of `torch` or of `torch.nn.functional`."""
    homes = torch._C._VariableFunctions, torch._C._nn
    return any(getattr(home, name, None) is target for home in homes)


def give_ordered_effect(library: Any, name: str) -> None:
    """Compilers then neither drop the operator's calls nor reorder them."""
    library._register_effectful_op(name, EffectType.ORDERED)


def noop_operand(node: Node) -> object:
    """The argument that Inductor puts in the place of `node` if it finds a no-op, or None."""
    from torch._inductor.fx_passes.post_grad import noop_registry

    if node.target not in noop_registry:
        return None
    place = noop_registry[node.target][1]
    return node.args[place] if isinstance(place, int) else place(node.args)


# Process groups. An unknown name raises RuntimeError.

FUNCTIONAL_MODULE = "torch.distributed._functional_collectives"


def find_group(name: str) -> object:
    return torch._C._distributed_c10d._resolve_process_group(c10d.GroupName(name))


def group_size(name: str) -> int:
    return c10d._get_group_size_by_name(c10d.GroupName(name))


def group_names() -> Mapping[Any, str]:
    """The name of each live group."""
    return c10d._world.pg_names


# Modules and programs.


def submodules(module: Module) -> dict[str, Module | None]:
    """The module's own table. `named_children` gives a child that has two names only once."""
    return module._modules


def on_replacement(
    module: GraphModule, hook: Callable[[Node, str, Node], None]
) -> AbstractContextManager[None]:
    """Within it, `hook` gets each node that is replaced, its replacement's name, and its user."""
    return module._set_replace_hook(hook)


def copy_guards(source: ExportedProgram, target: ExportedProgram) -> None:
    """The constructor takes none, and a loaded program has them from its file alone."""
    target._guards_code = list(source._guards_code)


# Compiling.

InductorBackend: Any = torch._TorchCompileInductorWrapper


def keeps_guards() -> bool:
    """`aot_compile` calls a backend under a new context, whose guards nobody reads."""
    from torch._guards import TracingContext

    context = TracingContext.try_get()
    guards = context.guards_context if context else None
    return bool(guards and not guards.skip_install and guards.dynamo_guards)


def guard(holds: Callable[..., object], text: str) -> None:
    """Have Dynamo compile the current graph again once `holds` is false."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import Guard

    install_guard(Guard(GlobalStateSource(), functools.partial(_add_guard, holds=holds, text=text)))


def _add_guard(builder: Any, guard: Any, holds: Callable[..., object], text: str) -> None:
    builder.guard_manager.root.add_lambda_guard(holds, [text], guard.user_stack)


def inductor_setting(options: dict[str, Any], name: str) -> Any:
    from torch._inductor import config

    return options.get(name, getattr(config, name))


def graph_passes(options: dict[str, Any], hook: str) -> Any:
    """Those that the program has given to one of Inductor's hooks."""
    from torch._inductor.custom_graph_pass import get_custom_graph_passes

    return get_custom_graph_passes(inductor_setting(options, hook))


def free_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


# Graph breaks.

GRAPH_BREAK_LOGGER = "torch._dynamo.symbolic_convert.__graph_breaks"
COMPILER_MODULE = "torch._dynamo.convert_frame"


@dataclass(frozen=True)
class Place:
    module: str
    file: str
    line: int


@dataclass(frozen=True)
class TracedCall:
    """The arguments are for `real_value`. `callers` starts with the innermost."""

    function: object
    arguments: Sequence[object]
    keywords: Mapping[str, object]
    callers: Sequence[Place]


@dataclass(frozen=True)
class GraphBreak:
    """`calls` are those that Dynamo was in, from the outermost.

    If Dynamo cannot resume, `function` runs eagerly from the line `eager_from` to its end. `names`
    has its globals, and the locals that it started with.
    """

    calls: Sequence[TracedCall]
    function: str
    place: Place
    eager_from: int | None
    names: Mapping[str, object]


def graph_break_being_logged(backend: str) -> GraphBreak | None:
    """For a filter of `GRAPH_BREAK_LOGGER`, whose records hold only text."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    logging = next(frame for frame in frames if frame.f_code.co_name == "log_graph_break")
    tracer, handler = logging.f_locals["self"], next(frames).f_code.co_name
    compiler = tracer.output.compiler_fn
    # DistributedDataParallel puts a method of its graph splitter in the backend's place.
    compiler = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)
    if getattr(compiler, "__name__", None) != backend:
        return None
    function, first, eager_from = tracer.f_code.co_name, 0, None
    if resumed := re.fullmatch(r"torch_dynamo_resume_in_(.*)_at_(\d+)", function):
        function, first = resumed[1], int(resumed[2]) + 1
    if handler == "step":
        eager_from = tracer.current_speculation.lineno
    elif handler == "run":
        eager_from = first
    calls = list(_traced_calls(logging.f_locals["exc"]))
    names = tracer.f_globals | tracer.f_locals
    return GraphBreak(calls, function, _place(tracer), eager_from, names)


def _traced_calls(error: BaseException | None) -> Iterator[TracedCall]:
    # An exception that the program was handling when it called the function is not Dynamo's.
    while error is not None and type(error).__module__ == "torch._dynamo.exc":
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if call := _traced_call(frame):
                yield call
        error = error.__context__


def _traced_call(frame: FrameType) -> TracedCall | None:
    names = frame.f_locals if frame.f_code.co_name == "call_function" else {}
    if not {"self", "tx", "args", "kwargs"} <= names.keys():
        return None
    callee, tracer, callers = vars(names["self"]), names["tx"], []
    while tracer is not None:
        callers.append(_place(tracer))
        tracer = tracer.parent
    function = callee.get("fn", callee.get("value"))
    return TracedCall(function, names["args"], names["kwargs"], callers)


def _place(tracer: Any) -> Place:
    return Place(tracer.f_globals.get("__name__", ""), tracer.f_code.co_filename, tracer.lineno)


def is_made_functional(function: Callable[..., object]) -> bool:
    """Whether Dynamo has a functional collective to put in the place of this classic one."""
    from torch.distributed._functional_collectives import traceable_collective_remaps

    return function in traceable_collective_remaps


def real_value(variable: Any) -> object:
    """What one of Dynamo's variables stands for, or a marker if it has no value yet."""
    value = variable.realize().get_real_python_backed_value()
    return getattr(value, "real_obj", value)
