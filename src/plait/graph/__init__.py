"""Passes over the graphs of frameworks. They need no engine, and load a framework only on use."""

import re
import sys
from importlib.util import find_spec
from typing import Any

from plait.graph.findings import Finding, Graph, Optimized

__all__ = ["Finding", "Optimized", "optimize", "require_jax"]


def optimize(graph: Graph, *, devices: int | None = None) -> Optimized[Graph]:
    """Remove the collectives of `graph` that do not communicate, and say what became of each.

    `graph` is StableHLO as text, as a file's bytes or as a `jax.export.Exported`; or it is
    PyTorch's `ExportedProgram` or `GraphModule`. It stays as it is, and the result's `graph` is of
    the same kind. `devices` is for StableHLO that does not say how many devices it is for.
    """
    result: Optimized[Any]
    if _is_one_of(graph, "torch.export.ExportedProgram", "torch.fx.GraphModule"):
        if devices is not None:
            raise TypeError("devices= is for StableHLO: PyTorch's graphs name their process groups")
        if (version := sys.modules["torch"].__version__) < "2.13.dev0":  # It compares as a version.
            raise ImportError(
                f"plait.optimize needs PyTorch 2.13 or later for its graphs, and this is {version}",
                name="torch",
            )
        from plait.graph import fx

        result = fx.optimize(graph)
    elif isinstance(graph, str | bytes | bytearray) or _is_one_of(graph, "jax.export.Exported"):
        if isinstance(graph, str) and re.fullmatch(r"[^\s{(]+\.\w+", graph):
            raise ValueError(
                f"{graph!r} looks like a file's name, but a string is taken as StableHLO itself. "
                "Pass the file's bytes"
            )
        require_jax()
        from plait.graph.stablehlo import files

        result = files.optimize(graph, devices)
    else:
        raise TypeError(
            "expected StableHLO as text or bytes, a jax.export.Exported, or PyTorch's "
            f"ExportedProgram or GraphModule, not {type(graph).__name__}"
        )
    return result


def require_jax() -> None:
    if not find_spec("jax"):
        raise ModuleNotFoundError("this needs JAX: pip install 'plait[jax]'", name="jax")


def _is_one_of(value: object, *kinds: str) -> bool:
    """Without an import: nobody has a value of a class whose module is not loaded."""
    homes = (kind.rpartition(".") for kind in kinds)
    return any(
        isinstance(value, getattr(sys.modules.get(home), name, ())) for home, _, name in homes
    )
