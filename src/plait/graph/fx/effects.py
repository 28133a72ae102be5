"""What one node may do to the memory of its arguments. An unknown one may do anything."""

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Node, map_arg

from plait.graph.fx import _compat, calls
from plait.graph.fx._compat import OpOverload, OpOverloadPacket, schema
from plait.graph.fx.nodes import named_arguments, traced

# A composite operator may return its argument whatever its schema says, as `dropout` and `type_as`
# do. These common ones never do.
_FRESH_COMPOSITES = {
    *("linear", "matmul", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
    *("layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax", "square"),
}
# These alias or write without saying so, or look at the memory around their argument.
_UNDECLARED = ("unsafe", "batch_norm", "instance_norm", "as_strided", "storage", "set_", "resize")
_ARITHMETIC = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.neg: "neg",
    operator.matmul: "matmul",
}


@dataclass(frozen=True)
class Effects:
    """The arguments whose memory the result may share, and those that may be written."""

    shares: tuple[Node, ...] = ()
    writes: tuple[Node, ...] = ()
    known: bool = True


def effects_of(node: Node) -> Effects:
    inputs = tuple(each for each in node.all_input_nodes if not _is_number(each))
    if not inputs and node.op != "call_module":
        return Effects()
    if node.target is operator.getitem or calls.is_wait(node):
        return Effects(shares=inputs)
    if (call := calls.find(node)) and call.namespace in calls.FUNCTIONAL and not call.wrapped:
        if call.name in calls.KINDS and not call.in_place and "out" not in call.arguments:
            return Effects()
        return Effects(inputs, inputs)
    candidates = _candidates(node)
    if not candidates or any(part in _name(each) for each in candidates for part in _UNDECLARED):
        return Effects(inputs, inputs, known=False)
    if any(schema(each).is_mutable for each in candidates):
        written = _written(node, candidates[0]) if len(candidates) == 1 else inputs
        return Effects(written, written)
    return Effects() if all(map(_is_fresh, candidates)) else Effects(shares=inputs)


def _is_number(node: Node) -> bool:
    return isinstance(traced(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def _name(operation: OpOverload) -> str:
    """As in "add", for `aten.add.Tensor`."""
    return str(operation.overloadpacket.__name__)


def _candidates(node: Node) -> list[OpOverload]:
    """The overloads that a node may come to. Dynamo records calls as the program spelt them."""
    target: object = node.target
    if isinstance(target, OpOverload):
        return [target] if target.namespace in ("aten", "prims") else []
    if node.op == "call_module" or "out" in node.kwargs:
        return []
    if not isinstance(target, OpOverloadPacket):
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        if target in _ARITHMETIC:
            name = _ARITHMETIC[target]
        elif node.op != "call_method" and not _compat.is_native_function(target, name):
            return []
        target = getattr(torch.ops.aten, name, None)
    if isinstance(target, OpOverloadPacket) and str(target).startswith("aten."):
        return _tensor_overloads(target)
    return []


@cache
def _tensor_overloads(packet: Any) -> list[OpOverload]:
    """Without those that take `out=`, or that are TorchScript's for lists and numbers."""
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [
        each
        for each in overloads
        if _compat.is_dispatched(each)
        and not any(argument.is_out for argument in schema(each).arguments)
    ]


def _written(node: Node, operation: OpOverload) -> tuple[Node, ...]:
    given, found = named_arguments(node, operation), list[Node]()
    for argument in schema(operation).arguments:
        if argument.alias_info and argument.alias_info.is_write:
            if argument.name not in given:
                return tuple(node.all_input_nodes)
            map_arg(given[argument.name], found.append)
    return tuple(found)


@cache
def _is_fresh(operation: OpOverload) -> bool:
    if any(result.alias_info for result in schema(operation).returns):
        return False
    return _name(operation) in _FRESH_COMPOSITES or not _compat.is_composite(operation)
