"""How long the engine's staging buffers and slices are. All ranks must find the same."""

from plait.compiler.plan import LL_MESSAGE_BYTES, Protocol
from plait.planner.quantization import Quantization
from plait.topology import Topology

# The longest slice that TCP copies. With its header it is one packet until the interface cuts it
# up. Long arrays took a fifth longer in slices of twice this length, or of half.
_COPIED_BYTES = 60 << 10

# With one rank on each host nothing is staged, and system calls count for more than the cache. The
# lengths are by transport and by the most ranks, since a rank may hold one from each peer at once,
# and a fabric locks the memory of several. They fill 15 and 8 of TCP's packets, and the longer
# still fits a splicer's pipe.
_UNSTAGED_BYTES = {"tcp": {8: 956 << 10, 16: 508 << 10}, "fabric": {4: 956 << 10}}


def buffer_bytes(topology: Topology) -> int:
    """The length of a staging buffer. Those that a rank fills at once stay in its cache."""
    wanted = _best_bytes(topology, topology.network.kind)
    return min(wanted, topology.max_message or wanted)


def packet_bytes(topology: Topology) -> int:
    """The longest message of a fabric that would join these ranks."""
    return _best_bytes(topology, "fabric")


def _best_bytes(topology: Topology, transport: str) -> int:
    if topology.most_per_host == 1:
        for most_ranks, length in _UNSTAGED_BYTES[transport].items():
            if 1 < topology.ranks <= most_ranks:
                return length
    # A rank touches about twenty times this much, so a larger cache must not raise it further.
    at_once = min(topology.cache_bytes, 512 << 10)
    share = at_once // max(topology.most_per_host - 1, 1)
    return min(max(1 << (max(share, 1).bit_length() - 1), 16 << 10), 256 << 10)


def non_temporal_from(shared_cache_bytes: int | None) -> int:
    """The length at which an output has left the cache by the time that its caller reads it."""
    # Two ranks' outputs then fill it. The bounds keep this near what was measured,
    # with a cache of 32 MiB.
    least, most = 4 << 20, 16 << 20
    return min(max(shared_cache_bytes // 2, least), most) if shared_cache_bytes else most


def usual_slice_bytes(
    protocol: Protocol,
    topology: Topology,
    channels: int,
    zero_copy: bool = False,
    quantization: Quantization | None = None,
) -> int:
    if protocol is not Protocol.simple:
        return LL_MESSAGE_BYTES
    longest = buffer_bytes(topology)
    if len(topology.members) > 1 and topology.network.kind == "tcp" and not zero_copy:
        longest = min(longest, int(_COPIED_BYTES / (quantization.wire if quantization else 1)))
    return max(longest // channels // 4096, 1) * 4096
