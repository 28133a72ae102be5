"""Files that describe a machine link by link."""

from plait.formats.topologies.loading import load_topology

__all__ = ["load_topology"]
