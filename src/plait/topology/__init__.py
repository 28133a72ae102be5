"""Where the ranks of a job are, and what they have to run on."""

from importlib import import_module
from typing import TYPE_CHECKING

from plait.topology.changes import with_failed_link, with_slow_link, with_transport
from plait.topology.clusters import cluster
from plait.topology.grammar import parse
from plait.topology.links import Link
from plait.topology.placement import Network, Topology
from plait.topology.shapes import (
    dgx1,
    full,
    hamiltonian_cycle,
    hypercube,
    line,
    mesh,
    ring,
    switch,
    torus,
)

__all__ = [
    "Link",
    "Network",
    "Topology",
    "cluster",
    "dgx1",
    "full",
    "hamiltonian_cycle",
    "hypercube",
    "line",
    "mesh",
    "parse",
    "ring",
    "switch",
    "torus",
    "with_failed_link",
    "with_slow_link",
    "with_transport",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "gpus":  # On first use, since most jobs have no GPUs.
            return import_module(f"{__name__}.gpus")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
