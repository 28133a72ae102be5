"""PyTorch's private names, as far as the FX pass needs them.

Inductor's are imported on first use, since that takes a second and `plait.optimize` needs none.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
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
