"""The pass as Inductor runs it: on the joint graph, before it is cut into forward and backward.

By then tensor subclasses and autograd have added their collectives, and strides are guarded.
"""

import hashlib
import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from torch.fx import Graph, Node

from plait.graph.fx import _compat, calls
from plait.graph.fx.calls import Call
from plait.graph.fx.effects import Effects, effects_of
from plait.graph.fx.nodes import has_fresh_strides, surely_equal, tensor
from plait.graph.fx.removal import Removal

aten = torch.ops.aten
log = logging.getLogger("plait.graph")

# Inductor may later find that any other node is a no-op, as `x + zeros` is, and put its argument
# in its place. A copy fuses with most of those, but would not with these.
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.convolution.default)


class JointPass(_compat.CustomGraphPass):
    """Sees only the sizes that it is given, so that `uuid` covers all that its result rests on."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = dict(sizes)
        self.lone = tuple(sorted(name for name, size in sizes.items() if size == 1))

    def __call__(self, graph: Graph) -> None:
        if any(map(calls.find, graph.nodes)):
            sources = graph.find_nodes(op="placeholder")
            inputs = {node for node in sources if not node.name.startswith("tangents")}
            trains = len(inputs) < len(sources)
            for finding in _JointRemoval(graph, self.sizes, inputs, trains).run():
                log.info("%s", finding)

    def uuid(self) -> tuple[str, tuple[str, ...]]:
        """Part of the keys of both Inductor's and AOTAutograd's caches on disk."""
        return _source_digest(), self.lone


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


class _JointRemoval(Removal):
    def effects(self, node: Node) -> Effects:
        """Inductor drops what it takes for no-ops, even clones that keep two outputs apart."""
        if isinstance(source := _compat.noop_operand(node), Node):
            old, new = tensor(source), tensor(node)
            alike = old is not None and new is not None and old.dtype == new.dtype
            if alike and surely_equal(old.shape, new.shape):  # type: ignore[union-attr]
                return Effects(shares=(source,))
        return effects_of(node)

    def may_be_held(self, operand: Node) -> bool:
        """The backward half is in the graph, so what it holds has a user there."""
        return len(operand.users) > 1

    def share(self, call: Call, operand: Node, result: Node) -> Node | None:
        old, new = tensor(operand), tensor(result)
        if old is None or new is None or old.is_conj() or old.is_neg():
            return None
        if self.aliases.is_returned(result) and operand.target not in _PRODUCTS:
            return None
        return operand if surely_equal(old.stride(), new.stride()) else None

    def copy(self, call: Call, operand: Node, result: Node) -> Node:
        """With the strides that the later nodes were traced with, even where eager's differ."""
        # Reversing no axis is a copy that fuses like a clone, but that Inductor does not drop.
        copy = self.emit(result, torch.ops.prims.rev.default, operand, [])
        old, new = tensor(operand), tensor(result)
        if old is None or new is None or not has_fresh_strides(new):
            return copy
        if surely_equal(old.stride(), new.stride()):
            return copy
        with old.fake_mode:  # type: ignore[attr-defined]
            copy.meta["val"] = torch.ops.prims.rev.default(old, [])
        return super().copy(call, copy, result)

    def writes_back(self, user: Node, operand: Node, result: Node) -> Node | None:
        """Functionalisation made it a `copy`, and for an input, a `copy_` of that at the end."""
        if user.target is aten.copy.default and user.args[:2] == (operand, result):
            for write in user.users:
                if super().writes_back(write, operand, user):
                    return write
        return None
