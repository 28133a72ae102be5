"""Where the ranks of a job are, and what they have to run on."""

from plait.topology.placement import Network, Topology

__all__ = ["Network", "Topology"]
