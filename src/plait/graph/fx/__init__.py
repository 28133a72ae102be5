"""Removes, from PyTorch's graphs, the collectives whose process group has one rank.

Importing this package defines the operator that optimised programs check their groups with.
"""

from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from plait.graph.findings import Optimized
from plait.graph.fx.modules import optimize_module
from plait.graph.fx.programs import optimize_program


def optimize(graph: ExportedProgram | GraphModule) -> Optimized[Any]:
    """A copy that shares the weights of `graph`, for the process groups that exist now."""
    if isinstance(graph, ExportedProgram):
        return optimize_program(graph)
    return optimize_module(graph)
