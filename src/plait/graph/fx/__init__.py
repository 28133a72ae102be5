"""Removes, from PyTorch's graphs, the collectives whose process group has one rank.

Importing this package defines the operator that optimised programs check their groups with.
"""

from typing import Any

from torch.export import ExportedProgram

from plait.graph.findings import Optimized
from plait.graph.fx.modules import optimize_module
from plait.graph.fx.programs import optimize_program


def optimize(graph: Any) -> Optimized[Any]:
    """A copy of a program or `GraphModule`, sharing its weights, for the groups that exist."""
    if isinstance(graph, ExportedProgram):
        return optimize_program(graph)
    return optimize_module(graph)
