"""What a command's `--topology` stands for."""

import os

from plait.topology import Topology, parse


def load_topology(source: str | os.PathLike[str]) -> Topology:
    """A shape's text, with any options after commas."""
    return parse(os.fspath(source))
