"""The pass over one graph: replaces each collective that yields its operand, with its waits."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from plait.graph.findings import Finding
from plait.graph.fx import calls
from plait.graph.fx.aliases import Aliases
from plait.graph.fx.calls import Call
from plait.graph.fx.effects import Effects, effects_of
from plait.graph.fx.nodes import has_fresh_strides, overload, tensor
from plait.graph.fx.reasons import reason_to_keep

aten = torch.ops.aten


class Removal:
    """For a graph that runs as it stands. `groups` collects the names that it comes to rely on."""

    def __init__(
        self, graph: Graph, sizes: Mapping[str, int], volatile: Collection[Node], trains: bool
    ) -> None:
        self.graph, self.sizes = graph, sizes
        self.groups: set[str] = set()
        self.aliases = Aliases(graph, volatile, trains, self.effects)

    def run(self, prefix: str = "") -> list[Finding]:
        findings = []
        for node in list(self.graph.nodes):
            if call := calls.find(node):
                where, reason = prefix + node.name, reason_to_keep(call, self.sizes)
                if reason:
                    findings.append(Finding(call.name, where, "kept", reason))
                    continue
                group = call.arguments["group_name"]
                self.groups.add(group)
                copied = "; a copy stands in for it" if self._remove(call) else ""
                reason = f"group {group!r} has one rank{copied}"
                findings.append(Finding(call.name, where, "removed", reason))
        return findings

    def effects(self, node: Node) -> Effects:
        return effects_of(node)

    def may_be_held(self, operand: Node) -> bool:
        """By autograd, which for some operators holds the result, as it does for `relu`."""
        return True

    def share(self, call: Call, operand: Node, result: Node) -> Node | None:
        """A stand-in that costs no copy, unless the operand is laid out unlike the result."""
        value = tensor(operand)
        if value is None or not has_fresh_strides(value) or value.is_conj() or value.is_neg():
            return None
        # Nothing holds the graph's callers to the strides that it was traced with.
        return self.emit(result, aten.contiguous.default, operand)

    def copy(self, call: Call, operand: Node, result: Node) -> Node:
        return self.emit(result, aten.clone.default, operand, memory_format=torch.contiguous_format)

    def writes_back(self, user: Node, operand: Node, result: Node) -> Node | None:
        """The node that stores the result into the operand, as `dist.all_reduce` is traced."""
        is_copy = overload(user.target) is aten.copy_.default or user.target == "copy_"
        return user if is_copy and user.args[:2] == (operand, result) else None

    def emit(self, like: Node, operation: Any, *arguments: Any, **keywords: Any) -> Node:
        node = self.graph.call_function(operation, arguments, keywords)
        node.meta = dict(like.meta)
        return node

    def _remove(self, call: Call) -> bool:
        copied = False
        for result, operand in call.results():
            self._drop_waits(result)
            with self.graph.inserting_before(call.node):
                copied |= self._replace(call, operand, result)
            if result is not call.node:
                self.graph.erase_node(result)
        self.graph.erase_node(call.node)
        return copied

    def _drop_waits(self, result: Node) -> None:
        while wait := next(filter(calls.is_wait, result.users), None):
            wait.replace_all_uses_with(result)
            self.graph.erase_node(wait)

    def _replace(self, call: Call, operand: Node, result: Node) -> bool:
        """Leave `result` without users, and say whether that took a copy."""
        if call.in_place:
            result.replace_all_uses_with(operand)
            return False
        if out := call.arguments.get("out"):
            source = self.emit(operand, aten.detach.default, operand)  # This form has no gradient.
            source.meta = result.meta | {k: v for k, v in operand.meta.items() if k == "val"}
            self._stand_in(self.emit(result, aten.copy_.default, out, source), result, out)
            return True
        self._drop_writes_back(call, operand, result)
        if not result.users:
            return False
        shareable = self.aliases.can_share(operand, result, call.node, self.may_be_held(operand))
        if shareable and (shared := self.share(call, operand, result)):
            self._stand_in(shared, result, operand)
            return False
        self._stand_in(self.copy(call, operand, result), result, None)
        return True

    def _drop_writes_back(self, call: Call, operand: Node, result: Node) -> None:
        for user in list(result.users):
            write = self.writes_back(user, operand, result)
            if write and self.aliases.changes_nothing(write, operand, result, call.node):
                self.aliases.forget(write)
                write.replace_all_uses_with(operand)
                self.graph.erase_node(write)

    def _stand_in(self, new: Node, result: Node, shared: Node | None) -> None:
        self.aliases.add(new, result, shared)
        result.replace_all_uses_with(new)
