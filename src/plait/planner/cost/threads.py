"""What several threads on one call cost and gain. Times are in nanoseconds."""

from plait.topology import Topology

# What a call lost against half of one thread's time, on two cores of an AMD EPYC.
_WAKING = 50_000.0

# These are estimates, and have not been measured.
_WAKING_ANOTHER = 5000.0
_CORES_THAT_FILL_MEMORY = 32  # More of a host's cores copy no faster than so many.


def waking_time(threads: int) -> float:
    return _WAKING + _WAKING_ANOTHER * (threads - 2)


def least_share(topology: Topology) -> float:
    """The part of one thread's time that memory needs, however many threads each rank has."""
    return min(topology.most_per_host / _CORES_THAT_FILL_MEMORY, 1.0)
