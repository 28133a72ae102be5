"""Blocking sockets for start-up, every wait on which ends at one deadline."""

import json
import socket
import struct
import time
from _blake2 import blake2b
from _operator import _compare_digest
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from plait.errors import MismatchError, PeerLostError, StallError, name_ranks
from plait.runtime.gate import Gate, Interview

LONGEST_VALUE = 4 << 20  # Bytes of JSON from one rank in one exchange.

_HELLO = struct.Struct("<II16s")  # The caller's rank, the job's size, and their MAC.
_LENGTH = struct.Struct("<I")
_LONGEST_WAIT = 1e6  # Seconds: about the most that the system's waits accept.


class _MalformedError(Exception):
    pass


class Deadline:
    def __init__(self, seconds: float, check: Callable[[], None] = lambda: None) -> None:
        """`check` raises if there is no longer any point in waiting."""
        self.seconds = seconds
        self.check = check
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        """Never zero, which a socket takes to mean that it must not wait."""
        return min(max(self._end - time.monotonic(), 1e-3), _LONGEST_WAIT)

    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def error(self, ranks: Collection[int], detail: str = "") -> StallError:
        return StallError(
            f"start-up waited {self.seconds:g} s for {name_ranks(ranks)}{detail}. "
            "Every rank must call init, with the same size and rendezvous",
            ranks,
        )


@contextmanager
def talking_to(peer: int, connection: socket.socket, deadline: Deadline) -> Iterator[None]:
    connection.settimeout(deadline.left())
    try:
        yield
    except TimeoutError:
        raise deadline.error([peer]) from None
    except (ConnectionError, EOFError):
        raise PeerLostError(f"rank {peer} left during start-up", [peer]) from None
    except _MalformedError:
        raise malformed(peer) from None


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    received = bytearray()
    while len(received) < count:
        if not (more := connection.recv(min(count - len(received), LONGEST_VALUE))):
            raise EOFError
        received += more
    return bytes(received)


def encode(value: object) -> bytes:
    body = json.dumps(value).encode()
    return _LENGTH.pack(len(body)) + body


def receive_message(connection: socket.socket, longest: int) -> Any:
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    if length <= longest:
        with suppress(ValueError, RecursionError):
            return json.loads(receive_exactly(connection, length))
    raise _MalformedError


def malformed(peer: int) -> MismatchError:
    return MismatchError(
        f"rank {peer} sent a malformed or oversized message during start-up. "
        "Every rank must have the same version of Plait",
        [peer],
    )


def listen(host: str, port: int = 0) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def no_delay(connection: socket.socket) -> socket.socket:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def mac(key: bytes, purpose: bytes, *parts: bytes) -> bytes:
    """32 bytes that only a holder of `key` can compute. `purpose` has at most 16 bytes."""
    message = b"".join(_LENGTH.pack(len(part)) + part for part in parts)
    return blake2b(message, digest_size=32, key=key, person=purpose).digest()


def same(one: bytes, other: bytes) -> bool:
    """Takes a time that does not depend on where they differ."""
    return _compare_digest(one, other)


def _hello(key: bytes, rank: int, size: int) -> bytes:
    return _HELLO.pack(rank, size, mac(key, b"plait hello", _HELLO.pack(rank, size, b"")))


def say_hello(connection: socket.socket, key: bytes, rank: int, size: int) -> None:
    """Anyone who has seen a hello can repeat it, so `key` must serve one listener only."""
    no_delay(connection).sendall(_hello(key, rank, size))


def greet(
    listener: socket.socket,
    key: bytes,
    size: int,
    expected: Collection[int],
    deadline: Deadline,
    stack: ExitStack,
) -> Iterator[tuple[int, socket.socket]]:
    """Accept one connection from each expected rank. Strangers and repeats are dropped."""
    missing = set(expected)

    def interview(_: socket.socket) -> Interview[int]:
        hello = yield _HELLO.size
        rank: int = _HELLO.unpack(hello)[0]
        return rank if rank in missing and same(hello, _hello(key, rank, size)) else None

    with Gate(listener, len(missing), interview) as gate:
        while missing:
            if deadline.passed():
                raise deadline.error(missing)
            if admitted := gate.admit(deadline.left()):
                rank, connection = admitted
                missing.remove(rank)
                yield rank, no_delay(stack.enter_context(connection))


def address_towards(host: str) -> str:
    """The address of the interface that reaches `host`. No packet is sent."""
    family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
