"""Files that describe a machine link by link."""

from plait.formats.topologies.loading import load_topology
from plait.formats.topologies.writing import to_toml

__all__ = ["load_topology", "to_toml"]
