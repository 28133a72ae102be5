"""Synthesis: search for a schedule that suits a topology."""

from plait.planner.synthesis.errors import Infeasible, OutOfTime
from plait.planner.synthesis.front import frontier, synthesize

__all__ = ["Infeasible", "OutOfTime", "frontier", "synthesize"]
