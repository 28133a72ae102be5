"""Sizes a rank's shared memory. native/transport/shm/segment.h says what is in it."""

import os
import resource

from plait import _native
from plait.compiler.plan import CHANNEL_LIMIT
from plait.errors import PlaitError
from plait.planner.buffers import buffer_bytes
from plait.topology import Topology

# No job does without the first channel and the one for messages.
_MIN_CHANNELS, _MAX_CHANNELS = 2, CHANNEL_LIMIT + 1


def size_segment(memory: int, rank: int, topology: Topology) -> None:
    """Give the file room for an inbox for each local rank and channel, or what `ulimit -f` allows.

    The file is sparse, and connections take its inboxes as they open. Asking for more than the
    limit would raise SIGXFSZ.
    """
    local_ranks = topology.hosts.count(topology.hosts[rank])
    least, most = (
        _native.segment_bytes(topology.ranks, buffer_bytes(topology), local_ranks * channels)
        for channels in (_MIN_CHANNELS, _MAX_CHANNELS)
    )
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit == resource.RLIM_INFINITY:
        limit = most
    if limit < least:
        raise PlaitError(
            f"rank {rank} needs at least {least >> 10} KiB of shared memory for staging buffers, "
            f"but its files, also those in memory, may have {limit >> 10} KiB: raise `ulimit -f`"
        )
    os.ftruncate(memory, min(most, limit))
