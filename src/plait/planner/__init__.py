"""Chooses the algorithm, protocol and channels of a call, from what all ranks share."""

from plait.planner.explanation import Explanation, explain

__all__ = ["Explanation", "explain"]
