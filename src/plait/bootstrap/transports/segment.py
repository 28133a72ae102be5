"""Sizes a rank's shared memory. native/transport/shm/segment.h says what is in it."""

import os
import resource

from plait import _native
from plait.errors import PlaitError
from plait.planner.buffers import buffer_bytes
from plait.topology import Topology

# No job does without the first channel and the one for messages. Few use more than eight others.
_MIN_CHANNELS, _USUAL_CHANNELS = 2, 9

# It is only a number: pages exist once they are used.
_UNLIMITED_BYTES = 1 << 40


def size_segment(memory: int, rank: int, topology: Topology) -> None:
    """Give the file room for the staging buffers of all communicators that may share it.

    Calls need those, and can do without the heap that follows them. So under `ulimit -f` they get
    at least half. Asking for more than the limit would raise SIGXFSZ.
    """
    local_ranks = topology.hosts.count(topology.hosts[rank])
    least, usual = (
        _native.segment_bytes(local_ranks, buffer_bytes(topology), local_ranks * channels)
        for channels in (_MIN_CHANNELS, _USUAL_CHANNELS)
    )
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit == resource.RLIM_INFINITY:
        limit = 2 * _UNLIMITED_BYTES
    if limit < least:
        raise PlaitError(
            f"rank {rank} needs at least {least >> 10} KiB of shared memory for staging buffers, "
            f"but its files, also those in memory, may have {limit >> 10} KiB: raise `ulimit -f`"
        )
    os.ftruncate(memory, min(max(limit // 2, usual), limit, _UNLIMITED_BYTES))
