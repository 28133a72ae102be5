"""Finds the collectives of a graph, and reads their arguments."""

import operator
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import Node

from plait.graph.fx import _compat
from plait.graph.fx.nodes import named_arguments, overload

FUNCTIONAL = ("_c10d_functional", "_c10d_functional_autograd")
_OTHER_NAMESPACES = ("c10d", "c10d_functional", "symm_mem")
_HELPERS = ("wait_tensor", "_wrap_tensor_autograd", "check_for_nan")
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "with_effects")

Kind = Literal["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
KINDS: dict[str, Kind] = {
    "all_reduce": "all_reduce",
    "all_reduce_": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    "all_reduce_coalesced_": "all_reduce",
    "broadcast": "broadcast",
    "broadcast_": "broadcast",
    "all_gather_into_tensor": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "all_gather_into_tensor_out": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "reduce_scatter_tensor_out": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}


@dataclass(frozen=True)
class Call:
    """A node that communicates. `wrapped` says that a higher-order operator makes the call."""

    node: Node
    namespace: str
    name: str
    arguments: dict[str, Any]
    wrapped: bool

    @property
    def in_place(self) -> bool:
        return self.name.endswith("_")

    @property
    def operands(self) -> Any:
        return self.arguments["inputs"] if "inputs" in self.arguments else [self.arguments["input"]]

    def results(self) -> list[tuple[Node, Node]]:
        """Each node that holds a result, with the operand that the result is made from."""
        if "inputs" not in self.arguments:
            return [(self.node, self.operands[0])]
        return [(user, self.operands[user.args[1]]) for user in self.node.users]


def find(node: Node) -> Call | None:
    if node.op != "call_function":
        return None
    wrapped = isinstance(node.target, _compat.HigherOrderOperator)
    if wrapped and node.target.__name__ not in _WRAPPERS:  # type: ignore[union-attr]
        return None
    operation = next(filter(None, map(overload, node.args if wrapped else [node.target])), None)
    if operation is None:
        return None
    namespace, name = _compat.schema(operation).name.split("::")
    communicates = namespace in FUNCTIONAL + _OTHER_NAMESPACES and name not in _HELPERS
    if not communicates and (namespace, name) != ("_dtensor", "shard_dim_alltoall"):
        return None
    arguments = dict(node.kwargs) if wrapped else named_arguments(node, operation)
    return Call(node, namespace, name, arguments, wrapped)


def is_wait(node: Node) -> bool:
    operation = overload(node.target)
    name = _compat.schema(operation).name if operation is not None else ""
    return name.endswith("c10d_functional::wait_tensor")


def is_in_flight(node: Node) -> bool:
    """Whether `node` is the result of a collective, as it is before any wait."""
    source = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, Node) and find(source) is not None
