"""A connection between rank 0 and another rank, on which neither ever blocks.

A frame is a length, JSON, and a MAC over its direction, its number and the JSON's digest.
"""

import errno
import hashlib
import hmac
import json
import math
import select
import socket
import struct
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from plait import _native
from plait.bootstrap import schema, sockets
from plait.bootstrap.macs import MAC_BYTES, mac
from plait.errors import MismatchError, PeerLostError

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_LONGEST_MILLISECONDS = (1 << 31) - 1


class Frame(NamedTuple):
    """With its digest, so that rank 0 reads a long frame once, and not once for each rank."""

    data: bytes
    digest: bytes

    @classmethod
    def of(cls, text: bytes) -> "Frame":
        return cls(_LENGTH.pack(len(text)) + text, hashlib.sha256(text).digest())


def encode(kind: str, body: object = None) -> Frame:
    return Frame.of(json.dumps([kind, body]).encode())


class FramedConnection:
    def __init__(
        self,
        peer: int,
        connection: socket.socket,
        key: bytes,
        longest: int,
        silence: float,
        session: _native.Tls | None = None,
    ) -> None:
        """The peer is lost if its host answers nothing for `silence` seconds.

        With a `session`, whose handshake is over, all frames go through TLS.
        """
        self.peer = peer
        self.connection = connection
        self.loss: PeerLostError | None = None
        self._key = key
        self._session = session
        self._sent, self._heard = count(), count()
        self._longest = longest
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._timed_out = False
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX and silence < math.inf:
            _probe_when_idle(connection, silence)

    @property
    def is_flushed(self) -> bool:
        return not (self._unsent or (self._session and self._session.has_unsent()))

    @property
    def has_buffered(self) -> bool:
        """Whether TLS holds bytes, which no poll of the socket would show."""
        return bool(self._session and self._session.has_buffered())

    def send(self, frame: Frame) -> None:
        code = self._mac(not self.peer, next(self._sent), frame.digest)
        parts = [frame.data + code] if len(frame.data) < _READ_BYTES else [frame.data, code]
        self._unsent.extend(map(memoryview, parts))
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                sent = self._write(self._unsent[0])
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
            if self._session:
                self._session.flush(self.connection.fileno())
        except BlockingIOError:
            pass
        except OSError as error:  # The end is found by reading, after what the peer said last.
            self._timed_out |= not isinstance(error, ConnectionError)
            self._unsent.clear()

    def receive(self) -> Any:
        """The next whole message, or None if there is none yet or `loss` has been set."""
        while (message := self._take()) is None and not self.loss:
            try:
                more = self._read()
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno == errno.EBADMSG:
                    raise _altered(self.peer) from None
                more = b""
                self._timed_out |= not isinstance(error, ConnectionError)
            self._received += more
            if not more:
                self.loss = _silent(self.peer) if self._timed_out else sockets.lost(self.peer)
        return message

    def _write(self, data: memoryview) -> int:
        if self._session:
            return self._session.send(self.connection.fileno(), data)
        return self.connection.send(data, socket.MSG_NOSIGNAL)

    def _read(self) -> bytes:
        if self._session:
            return self._session.recv(self.connection.fileno(), _READ_BYTES)
        return self.connection.recv(_READ_BYTES)

    def _take(self) -> Any:
        if len(self._received) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        if end > _LENGTH.size + self._longest:
            raise schema.malformed(self.peer)
        if len(self._received) < end + MAC_BYTES:
            return None
        text, code = self._received[_LENGTH.size : end], self._received[end : end + MAC_BYTES]
        right = self._mac(bool(self.peer), next(self._heard), hashlib.sha256(text).digest())
        if not hmac.compare_digest(code, right):
            raise _altered(self.peer)
        with suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(text), list):
                del self._received[: end + MAC_BYTES]
                return message
        raise schema.malformed(self.peer)

    def _mac(self, is_to_rank_0: bool, number: int, digest: bytes) -> bytes:
        return mac(self._key, b"frame", b"%d %d" % (is_to_rank_0, number), digest)


def with_news(
    framed_connections: Iterable[FramedConnection], seconds: float
) -> list[FramedConnection]:
    """Those that can be read from, or can take more of what they have yet to send."""
    poller, by_descriptor = select.poll(), {}
    for framed in framed_connections:
        by_descriptor[descriptor := framed.connection.fileno()] = framed
        poller.register(descriptor, select.POLLIN | select.POLLOUT * (not framed.is_flushed))
    ready = {descriptor for descriptor, framed in by_descriptor.items() if framed.has_buffered}
    ready.update(descriptor for descriptor, _ in poller.poll(0 if ready else 1000 * seconds))
    return [framed for descriptor, framed in by_descriptor.items() if descriptor in ready]


def _probe_when_idle(connection: socket.socket, silence: float) -> None:
    """The peer's kernel answers these probes, so a busy or stopped rank does not look lost."""
    limit = math.ceil(min(1000 * silence, _LONGEST_MILLISECONDS))
    with suppress(OSError):  # A sandbox may lack an option. The timeout still holds.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)


def _altered(peer: int) -> MismatchError:
    return MismatchError(
        f"a message from rank {peer} was altered on its way during start-up", [peer]
    )


def _silent(peer: int) -> PeerLostError:
    return PeerLostError(
        f"the host of rank {peer} fell silent during start-up, or the way to it was cut", [peer]
    )
