"""Pictures of a simulation: a page that steps through it, and a figure for print."""

from plait.visualize.front import show

__all__ = ["show"]
