"""What the parts of a handshake work on, and what it hands to the engine."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from plait import _native
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exchange import Rendezvous
from plait.bootstrap.macs import mac
from plait.settings import Settings


@dataclass
class PeerEndpoint:
    """How the engine reaches one rank. The numbers are descriptors, which it duplicates."""

    control_socket: int | None = None
    control_tls: _native.Tls | None = None  # The control socket's. The engine takes it over.
    memory: int | None = None
    doorbell: int | None = None
    pid: int = 0
    uses_cma: bool = False  # That rank reads long loans from this one's private memory.
    ports: list[tuple[str, int]] = field(default_factory=list)
    token: bytes = b""  # What a caller must send first at those ports.
    # "pull", or a name in `topology.transports`. `passed_over` says why not each faster one.
    transport: str = "shm"
    passed_over: dict[str, str] = field(default_factory=dict)
    # In a rank's own entry: its device for libfabric, and why that gets no zero-copy transfers.
    device: str | None = None
    why_copied: str | None = None


@dataclass
class Startup:
    """One rank's view of a start-up. Descriptors are open until `stack` closes."""

    rendezvous: Rendezvous
    rank: int
    endpoints: list[PeerEndpoint]
    settings: Settings
    deadline: Deadline
    stack: ExitStack
    peer_infos: list[Any] = field(default_factory=list)  # What each rank said of itself.

    @property
    def size(self) -> int:
        return len(self.endpoints)

    def key(self, purpose: str, rank: int) -> bytes:
        """Known only to the job, and new for each start-up, since a rank's name is random."""
        return mac(
            self.rendezvous.secret, purpose.encode(), self.peer_infos[rank]["name"].encode()
        )[:16]
