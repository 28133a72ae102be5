"""Topology files, and the reading of text and XML that `plait.msccl` shares."""

from plait.formats.topologies import load_topology, to_toml

__all__ = ["load_topology", "to_toml"]
