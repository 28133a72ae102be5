"""Chooses the algorithm, protocol and channels of a call, from what all ranks share."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["CpuExplanation", "Explanation", "explain"]

if TYPE_CHECKING:
    from plait.planner.explanation import CpuExplanation, Explanation, explain
else:

    def __getattr__(name: str) -> object:
        if name in __all__:  # On first use, since a job starts without them.
            return getattr(import_module(f"{__name__}.explanation"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
