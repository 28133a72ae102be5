"""The sizes of process groups, which graphs know only by name, and the check of one at run time."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph

from plait.errors import PlaitError
from plait.graph.fx import _compat


def size_of(name: str) -> int | None:
    """As a collective would find it now. `None` if no group has that name."""
    try:
        return _compat.group_size(name)
    except RuntimeError:
        return None


def live_sizes() -> dict[str, int]:
    names = _compat.group_names().values() if dist.is_available() else ()
    return {name: size for name in names if (size := size_of(name))}


def stays_group_of_one(name: str) -> Callable[[object], bool]:
    """A guard for every call of a compiled graph, where `size_of` would cost a few microseconds.

    A group never changes size, and keeps its name for as long as PyTorch lists it.
    """
    group = weakref.ref(_compat.find_group(name))
    return lambda _: group() in _compat.group_names() or size_of(name) == 1


def _require_group_of_one(name: str) -> None:
    if (size := size_of(name)) != 1:
        found = f"here it has {size} ranks" if size else "here no group has that name"
        raise PlaitError(
            f"this graph was optimised for a process group {name!r} of one rank, and {found}. "
            "Its collectives in that group are gone: use the original graph, or make the group "
            "of one rank first."
        )


_library: Any = torch.library.Library("plait", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("require_group_of_one(str name) -> ()")
_library.impl("require_group_of_one", _require_group_of_one, "CompositeExplicitAutograd")
torch.library.register_fake("plait::require_group_of_one", lambda name: None, lib=_library)
# It has no result, so without an effect every later compiler would drop it as dead code.
_compat.give_ordered_effect(_library, "plait::require_group_of_one")


def insert_checks(graph: Graph, names: Iterable[str]) -> None:
    """Before all else, so that a refused call has changed no input and no buffer."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    stacks = (node.meta.get("nn_module_stack") for node in graph.nodes)
    stack: dict[str, Any] = next(filter(None, stacks), {})
    with graph.inserting_before(first):
        for name in sorted(names):
            check = graph.call_function(torch.ops.plait.require_group_of_one.default, (name,))
            check.meta["val"] = None
            if stack:  # `torch.export.unflatten` needs every node to belong to a module.
                check.meta["nn_module_stack"] = dict([next(iter(stack.items()))])
