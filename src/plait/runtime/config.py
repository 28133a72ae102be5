"""What a communicator's native half is made from. native/bindings/config.cpp reads it."""

from collections.abc import Sequence
from typing import NamedTuple

from plait import _native
from plait.bootstrap.transports.endpoints import PeerEndpoint
from plait.bootstrap.transports.handshake import Connections
from plait.planner.buffers import buffer_bytes, non_temporal_from
from plait.runtime.monitor.status_sockets import status_socket_name
from plait.runtime.monitor.tracing import TraceFile
from plait.runtime.state import State
from plait.topology import discovery

FIRST_CALL = 1


class Config(NamedTuple):
    name: str
    rank: int
    job_rank: int
    epoch: int  # Tells its messages from those of its parent.
    first_sequence: int  # The number of its first call.

    endpoints: Sequence[PeerEndpoint]
    key: bytes  # For the MACs of its data sockets.
    listeners: Sequence[int]
    fabric: _native.Fabric | None

    buffer_bytes: int  # Of one staging buffer.
    non_temporal_from: int  # An output of so many bytes gets non-temporal stores.
    oversubscribed: bool
    timeout: float
    heartbeat_timeout: float

    reproducible: bool
    has_precision: bool
    interprets: bool  # PyTorch's tensors stand for a GPU's.

    status_socket: str
    trace: TraceFile | None


def configure(state: State, connections: Connections, trace: TraceFile | None) -> Config:
    rank, settings = state.rank, state.settings
    return Config(
        name=state.name.encode(errors="replace").decode(),
        rank=rank,
        job_rank=state.job_ranks[rank],
        epoch=state.epoch,
        first_sequence=FIRST_CALL,
        endpoints=connections.endpoints,
        key=connections.key,
        listeners=connections.listeners,
        fabric=connections.fabric,
        buffer_bytes=buffer_bytes(state.topology),
        non_temporal_from=non_temporal_from(discovery.cache_bytes(level=3)),
        oversubscribed=state.topology.crowding > 1,
        timeout=settings.timeout,
        heartbeat_timeout=settings.heartbeat_timeout,
        reproducible=settings.reproducible,
        has_precision=settings.precision is not None,
        interprets=settings.gpu == "interpreter",
        status_socket=status_socket_name(connections.key, rank, state.topology.ranks),
        trace=trace,
    )
