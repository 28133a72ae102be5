"""Synthesis: search for a schedule that suits a topology."""

from plait.synthesis.errors import Infeasible, OutOfTime
from plait.synthesis.front import frontier, synthesize

__all__ = ["Infeasible", "OutOfTime", "frontier", "synthesize"]
