"""What each kind of link costs. Times are in nanoseconds, and only their ratios decide anything."""

from typing import NamedTuple

from plait.compiler.plan import Protocol
from plait.topology import Network


class Link(NamedTuple):
    latency: float  # From the end of a send until its receive can start.
    post: float  # A core's time for a message, at the sender.
    take: float  # The same at the receiver.
    write: float  # A core's time for a byte, at the sender.
    read: float  # The same at the receiver.
    hand: float = 0.0  # The same as `write`, for a payload that is handed over and not copied.
    wire: float = 0.0  # One interface's time for a byte, each way.
    batches: bool = False  # Short messages that follow each other pay `post` and `take` once.


# Set from all-reduces with each algorithm and protocol forced, on two cores of an AMD EPYC.
SHARED_MEMORY = {
    Protocol.ll: Link(latency=170, post=20, take=20, write=0.12, read=0.12),
    Protocol.ll128: Link(latency=180, post=20, take=20, write=0.11, read=0.11),
    Protocol.simple: Link(latency=200, post=20, take=20, write=0.1, read=0.035),
}
_TCP = Link(latency=1000, post=7000, take=1200, write=0.3, read=0.15, hand=0.1, batches=True)

# These are typical of a data centre, and have not been measured.
_FABRIC = Link(latency=0, post=400, take=400, write=0.05, read=0.05)
_FLIGHT = {"tcp": 20_000, "fabric": 2000}
_USUAL_SPEED = {"tcp": 10e9, "fabric": 100e9}


def network_link(network: Network) -> Link:
    # Without a wire there is no RDMA device either, and libfabric has only sockets to use.
    link = _TCP if network.kind == "tcp" or network.virtual else _FABRIC
    return link._replace(
        latency=link.latency + (0 if network.virtual else _FLIGHT[network.kind]),
        wire=8e9 / (network.speed or _USUAL_SPEED[network.kind]),
        batches=network.kind == "tcp",
    )
