"""Finds out whether a peer's port is still open, without waiting for a host that is silent."""

import errno
import select
import socket
import time
from collections.abc import Collection, Mapping
from contextlib import suppress

from plait.bootstrap.sockets import family_of

# A dying process closes its listener a moment after its other sockets, so one answer is too few.
_AGAIN_SECONDS = 0.05


class PortProbe:
    def __init__(self, ports: Mapping[int, tuple[str, int]]) -> None:
        self._ports = ports
        self._pending: dict[int, socket.socket] = {}
        self._next = 0.0

    def refusals(self, peers: Collection[int]) -> set[int]:
        """Keep trying these peers' ports. Returns those that have just refused."""
        errors = {}
        if time.monotonic() >= self._next and peers:
            self._next = time.monotonic() + _AGAIN_SECONDS
            errors = {peer: self._connect(peer) for peer in peers if peer not in self._pending}
        poll = select.poll()
        for attempt in self._pending.values():
            poll.register(attempt, select.POLLOUT)
        answered = {fd for fd, _ in poll.poll(0)}
        for peer, attempt in list(self._pending.items()):
            if attempt.fileno() in answered:
                with self._pending.pop(peer):
                    errors[peer] = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return {peer for peer, error in errors.items() if error == errno.ECONNREFUSED}

    def close(self) -> None:
        while self._pending:
            self._pending.popitem()[1].close()

    def _connect(self, peer: int) -> int:
        with suppress(KeyError, OSError):  # It has no port, or this process no descriptor.
            host, port = self._ports[peer]
            attempt = socket.socket(family_of(host))
            attempt.setblocking(False)
            if (error := attempt.connect_ex((host, port))) == errno.EINPROGRESS:
                self._pending[peer] = attempt
            else:
                attempt.close()
            return error
        return 0
