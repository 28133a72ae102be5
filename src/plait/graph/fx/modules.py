"""The pass over a `GraphModule` and the graphs nested in it."""

import copy
from collections.abc import Mapping

from torch.fx import GraphModule, Node
from torch.nn import Module, Parameter

from plait.graph.findings import Finding, Optimized
from plait.graph.fx._compat import submodules
from plait.graph.fx.groups import insert_checks, live_sizes
from plait.graph.fx.nodes import tensor
from plait.graph.fx.removal import Removal


def optimize_module(module: GraphModule) -> Optimized[GraphModule]:
    result = duplicate(module)
    weights = dict(module.named_parameters(remove_duplicate=False))
    reads = result.graph.find_nodes(op="get_attr")
    findings = remove_in_place(result, {n: weights[n.target] for n in reads if n.target in weights})
    return Optimized(result, findings)


def duplicate(module: GraphModule) -> GraphModule:
    """With graphs of its own. A deep copy would double the weights, and lose hooks."""
    copies: dict[Module, Module] = {}

    def visit(old: Module) -> Module:
        if old not in copies and any(isinstance(each, GraphModule) for each in old.modules()):
            new = copies[old] = type(old).__new__(type(old))
            for name, value in vars(old).items():
                vars(new)[name] = (
                    copy.copy(value) if isinstance(value, dict | list | set) else value
                )
            submodules(new).update(
                {name: visit(m) for name, m in submodules(old).items() if m is not None}
            )
            if isinstance(old, GraphModule) and isinstance(new, GraphModule):
                type(new).__name__ = type(old).__name__  # Each has a class of its own.
                graph = copy.deepcopy(old.graph)
                # Copying renames a node called `input`, and signatures refer to nodes by name.
                for twin, node in zip(graph.nodes, old.graph.nodes, strict=True):
                    twin.name = node.name
                new.graph = graph
        return copies.get(old, old)

    result = visit(module)
    assert isinstance(result, GraphModule)
    return result


def remove_in_place(root: GraphModule, weights: Mapping[Node, Parameter]) -> tuple[Finding, ...]:
    sizes, findings, groups = live_sizes(), list[Finding](), set[str]()
    values = [*weights.values(), *map(tensor, root.graph.find_nodes(op="placeholder"))]
    # A graph that was traced without gradients can still be trained.
    trains = any(v is not None and (v.is_floating_point() or v.is_complex()) for v in values)
    for path, module in root.named_modules():
        if isinstance(module, GraphModule):
            removal = Removal(module.graph, sizes, _volatile(module, weights), trains)
            findings += removal.run(path and f"{path}.")
            groups |= removal.groups
            module.recompile()
    insert_checks(root.graph, groups)
    root.recompile()
    return tuple(findings)


def _volatile(module: GraphModule, weights: Mapping[Node, Parameter]) -> set[Node]:
    """All that comes from outside, but for frozen weights."""
    sources = (node for node in module.graph.nodes if node.op in ("placeholder", "get_attr"))
    return {node for node in sources if node not in weights or weights[node].requires_grad}
