"""What a communicator's native half is made from. native/bindings/config.cpp reads it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from plait import _native
from plait.bootstrap.transports.sharing import Member
from plait.planner.buffers import buffer_bytes, non_temporal_from
from plait.runtime.monitor.tracing import TraceFile
from plait.runtime.pools import Group
from plait.runtime.state import State
from plait.topology import discovery

FIRST_CALL = 1


class Config(NamedTuple):
    name: str
    rank: int
    job_rank: int
    epoch: int  # Tells its messages from those of its parent.
    first_sequence: int  # The number of its first call.

    reservation: _native.Reservation  # The communicator takes it over.
    members: Sequence[Member]

    buffer_bytes: int  # Of one staging buffer.
    non_temporal_from: int  # An output of so many bytes gets non-temporal stores.
    oversubscribed: bool
    timeout: float
    heartbeat_timeout: float

    reproducible: bool
    has_precision: bool
    interprets: bool  # PyTorch's tensors stand for a GPU's.

    trace: TraceFile | None


@cache
def _non_temporal_from() -> int:
    return non_temporal_from(discovery.cache_bytes(level=3))


def configure(state: State, group: Group, trace: TraceFile | None) -> Config:
    rank, settings = state.rank, state.settings
    return Config(
        name=state.name.encode(errors="replace").decode(),
        rank=rank,
        job_rank=state.job_ranks[rank],
        epoch=state.epoch,
        first_sequence=FIRST_CALL,
        reservation=group.reservation,
        members=group.members,
        buffer_bytes=buffer_bytes(state.topology),
        non_temporal_from=_non_temporal_from(),
        oversubscribed=state.topology.crowding > 1,
        timeout=settings.timeout,
        heartbeat_timeout=settings.heartbeat_timeout,
        reproducible=settings.reproducible,
        has_precision=settings.precision is not None,
        interprets=settings.gpu == "interpreter",
        trace=trace,
    )
