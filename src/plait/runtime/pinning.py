"""What a rank may be pinned to. `plait --help` lists these, also where the launcher cannot load."""

from enum import StrEnum


class Binding(StrEnum):
    CORE = "core"
    NUMA = "numa"
    NONE = "none"
