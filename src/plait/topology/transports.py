"""The transports, by the names that settings, topologies and reports give them."""

from typing import NamedTuple

from plait._util.text import alternatives


class Transport(NamedTuple):
    title: str  # As prose names it.
    joins_hosts: bool


# From the fastest.
TRANSPORTS = {
    "shm": Transport("shared memory", joins_hosts=False),
    "fabric": Transport("libfabric", joins_hosts=True),
    "tcp": Transport("TCP", joins_hosts=True),
}
NETWORK_TRANSPORTS = tuple(name for name, each in TRANSPORTS.items() if each.joins_hosts)


def check_transport(transport: object) -> None:
    if not isinstance(transport, str) or transport not in TRANSPORTS:
        raise ValueError(f"a transport is {alternatives(TRANSPORTS)}, not {transport!r:.60}")
