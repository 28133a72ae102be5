"""How ranks that have no communicator yet tell each other a few things."""

from typing import Any, Protocol


class Rendezvous(Protocol):
    host: str  # A host that every rank reaches: the way there picks the interface for TCP.
    secret: bytes  # 32 bytes that the ranks of this start-up share.

    def exchange(self, value: object) -> list[Any]:
        """Every rank's value, which JSON must be able to hold."""
