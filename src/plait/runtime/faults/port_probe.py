"""Finds out whether a peer still listens, without waiting for a host that is silent.

An open port shows little: the peer's process shares it with other communicators, and after a death
a new process may have it. So the probe sends the peer's token. The peer has gone if the connection
is refused, or if the listener answers that nobody expects that token. No other end proves anything.
"""

import errno
import select
import socket
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from plait.bootstrap.sockets import family_of
from plait.bootstrap.tokens import NO_RECEIVER

# A dying process closes its listener a moment after its other sockets, so one answer is too few.
_AGAIN_SECONDS = 0.05
# The answer may have been lost in an outage, and the kernel would then wait for it for ever.
_ANSWER_SECONDS = 1.0


class Port(NamedTuple):
    host: str
    number: int
    token: bytes


@dataclass
class _Attempt:
    connection: socket.socket
    token: bytes
    asked: float | None = None  # When, once it has connected.
    heard: bytes = b""

    def advance(self) -> bool | None:
        """For a socket that is ready: whether the peer has gone, or None if more is to come."""
        try:
            if self.asked is None:
                self.connection.send(self.token, socket.MSG_NOSIGNAL)
                self.asked = time.monotonic()
                with suppress(OSError):  # A peer that is there then hangs up at once.
                    self.connection.shutdown(socket.SHUT_WR)
                return None
            self.heard += (more := self.connection.recv(len(NO_RECEIVER) - len(self.heard)))
        except OSError as error:
            return error.errno == errno.ECONNREFUSED and self.asked is None
        return None if more and len(self.heard) < len(NO_RECEIVER) else self.heard == NO_RECEIVER

    def is_stale(self) -> bool:
        return self.asked is not None and time.monotonic() > self.asked + _ANSWER_SECONDS


class PortProbe:
    def __init__(self, ports: Mapping[int, Port]) -> None:
        self._ports = ports
        self._pending: dict[int, _Attempt] = {}
        self._next = 0.0

    def refusals(self, peers: Collection[int]) -> set[int]:
        """Keep trying these peers' ports. Returns those that have just refused."""
        refused = set()
        if time.monotonic() >= self._next and peers:
            self._next = time.monotonic() + _AGAIN_SECONDS
            refused = {peer for peer in peers if peer not in self._pending and self._refuses(peer)}
        poll = select.poll()
        for attempt in self._pending.values():
            is_connecting = attempt.asked is None
            poll.register(attempt.connection, select.POLLOUT if is_connecting else select.POLLIN)
        ready = {fd for fd, _ in poll.poll(0)}
        for peer, attempt in list(self._pending.items()):
            has_gone = attempt.advance() if attempt.connection.fileno() in ready else None
            if has_gone is not None or attempt.is_stale():
                self._pending.pop(peer).connection.close()
            if has_gone:
                refused.add(peer)
        return refused

    def close(self) -> None:
        while self._pending:
            self._pending.popitem()[1].connection.close()

    def _refuses(self, peer: int) -> bool:
        """Begins an attempt. Returns whether that has been refused at once."""
        with suppress(KeyError, OSError):  # It has no port, or this process no descriptor.
            host, number, token = self._ports[peer]
            connection = socket.socket(family_of(host))
            connection.setblocking(False)
            if (error := connection.connect_ex((host, number))) in (0, errno.EINPROGRESS):
                self._pending[peer] = _Attempt(connection, token)
            else:
                connection.close()
            return error == errno.ECONNREFUSED
        return False
