"""Where the ranks of a job are, and what they have to run on."""

from plait.topology.links import Link
from plait.topology.placement import Network, Topology
from plait.topology.shapes import (
    dgx1,
    full,
    hamiltonian_cycle,
    hypercube,
    line,
    mesh,
    parse,
    ring,
    torus,
)

__all__ = [
    "Link",
    "Network",
    "Topology",
    "dgx1",
    "full",
    "hamiltonian_cycle",
    "hypercube",
    "line",
    "mesh",
    "parse",
    "ring",
    "torus",
]
