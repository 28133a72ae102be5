"""The files that Plait shares with other tools."""

from plait.formats.checking import Report, check
from plait.formats.msccl.reading import load, name_or_schedule
from plait.formats.msccl.writing import to_xml
from plait.formats.topologies import load_topology, to_toml

__all__ = ["Report", "check", "load", "load_topology", "name_or_schedule", "to_toml", "to_xml"]
