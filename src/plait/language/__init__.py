"""The language that algorithms are written in, and the schedules they compile to."""

from plait.language.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    Reduce,
    ReduceScatter,
    Scatter,
)
from plait.language.places import INPUT, OUTPUT, SCRATCH
from plait.language.program import Algorithm, Chunk, Program, algorithm
from plait.language.schedule import Schedule

__all__ = [
    "INPUT",
    "OUTPUT",
    "SCRATCH",
    "Algorithm",
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Broadcast",
    "Chunk",
    "Collective",
    "Gather",
    "Program",
    "Reduce",
    "ReduceScatter",
    "Scatter",
    "Schedule",
    "algorithm",
]
