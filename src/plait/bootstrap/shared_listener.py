"""Listens on the process's one port, beside whatever else in the process does.

native/transport/tcp/destination.h says how callers are told apart.
"""

import errno
import os
import socket
import time
from collections.abc import Sequence
from typing import Self

from plait import _native
from plait.errors import PlaitError

# A job that is restarted at once may find its ports held by ranks that are still ending.
_PATIENCE_SECONDS = 2.0

FIREWALL_ADVICE = (
    "If a firewall is in the way, name the ports that it allows in PLAIT_PORTS, on every rank"
)


class SharedListener:
    def __init__(self, hosts: Sequence[str], ports: Sequence[int], backlog: int) -> None:
        """On all of `hosts`, which are numeric, at one of `ports`, or with none at any port."""
        self.destination = _open(hosts, ports, backlog)
        self.port = self.destination.port()
        self._token = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destination.close()  # An engine that has taken it up keeps it open.

    def expect(self, token: bytes) -> None:
        """Take the callers that begin with `token`."""
        self._token = token
        self.destination.expect(token)

    def fileno(self) -> int:
        """Readable when a caller waits."""
        return self.destination.fileno()

    def accept(self) -> tuple[socket.socket, bytes]:
        """A connection, and what has been read from it. It does not block."""
        return socket.socket(fileno=self.destination.accept()), self._token


def name_ports(ports: Sequence[int]) -> str:
    """As PLAIT_PORTS would."""
    known = set(ports)
    firsts = sorted(port for port in known if port - 1 not in known)
    lasts = sorted(port for port in known if port + 1 not in known)
    spans = zip(firsts, lasts, strict=True)
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in spans)


def _open(hosts: Sequence[str], ports: Sequence[int], backlog: int) -> _native.Destination:
    # A later start-up needs MASTER_PORT for itself, so that is the last resort.
    master_port = os.environ.get("MASTER_PORT", "").strip()
    choices = sorted(ports, key=lambda port: str(port) == master_port)
    end = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return _native.Destination(list(hosts), choices, backlog)
        except OSError as error:
            if ports and error.errno == errno.EACCES:
                raise PlaitError(
                    f"this process may not listen on a port of PLAIT_PORTS={name_ports(ports)}. "
                    "Those below 1024 usually need CAP_NET_BIND_SERVICE"
                ) from error
            if error.errno != errno.EADDRINUSE or not ports:
                raise
        if time.monotonic() > end:
            raise PlaitError(
                f"no port of PLAIT_PORTS={name_ports(ports)} is free on {' and '.join(hosts)}. "
                "Allow one for each rank of the host, counting those of other jobs"
            )
        time.sleep(0.05)
