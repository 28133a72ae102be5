"""Where the ranks of a job are, and what they have to run on."""

from plait.topology.placement import Topology

__all__ = ["Topology"]
