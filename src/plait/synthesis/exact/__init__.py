"""Exact synthesis for small topologies, in SCCL's model of steps, rounds and chunks.

In a *step*, ranks send only what they held when it began. It lasts a whole number of *rounds*, and
in r rounds a link carries r times its bandwidth in chunks, rounded down. Bandwidths count in
multiples of the slowest link on any route between neighbours. Steps measure latency, and
rounds / chunks the time that each byte takes.
"""

from plait.synthesis.exact.pareto import Frontier, frontier
from plait.synthesis.exact.search import Point, Solution, solve

__all__ = ["Frontier", "Point", "Solution", "frontier", "solve"]
