"""Sockets for start-up, every wait on which ends at one deadline."""

import errno
import hmac
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

from plait.bootstrap.acceptor import Acceptor, Handshake, Listener
from plait.bootstrap.deadline import TICK, Deadline
from plait.bootstrap.macs import mac
from plait.bootstrap.tokens import TOKEN_BYTES, token_of
from plait.errors import PeerLostError, PlaitError

# Below those that Linux gives to outgoing connections, and those of Kubernetes' services.
QUIET_PORTS = range(20000, 29000)

Result = TypeVar("Result")

# The token of the listener's key; the caller's rank and the job's size; a MAC.
_HELLO = struct.Struct(f"<{TOKEN_BYTES}sII16s")


def lost(peer: int) -> PeerLostError:
    return PeerLostError(f"rank {peer} left during start-up", [peer])


def credentials(connection: socket.socket) -> tuple[int, ...]:
    """The process, user and group at the other end of a Unix socket."""
    return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def when_ready(
    peer: int,
    connection: socket.socket,
    deadline: Deadline,
    event: int,
    action: Callable[[], Result],
) -> Result:
    """Do `action` as soon as it does not block. It raises EOFError at the connection's end."""
    connection.setblocking(False)
    while True:
        try:
            return action()
        except BlockingIOError:
            pass
        except (ConnectionError, EOFError):
            break
        deadline.wait(peer, connection, event)
    deadline.check()  # The peer may have given up because of another.
    raise lost(peer)


def connect(
    connection: socket.socket, address: Any, seconds: float, wait: Callable[[int], bool]
) -> OSError | None:
    """Returns what went wrong, so that it cannot be confused with what `wait` raises."""
    connection.setblocking(False)
    end = time.monotonic() + seconds
    try:
        if connection.family != socket.AF_UNIX:  # An IPv6 address may name an interface.
            address = look_up(address[0], address[1])[0][-1]
        code = connection.connect_ex(address)
    except OSError as error:
        return error
    while code == errno.EINPROGRESS:
        if wait(select.POLLOUT):
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        elif time.monotonic() > end:
            return TimeoutError("timed out")
    return OSError(code, os.strerror(code)) if code else None


def look_up(host: str, port: int = 0) -> list[Any]:
    """`getaddrinfo`. Given text it loads the IDNA codec, which takes longer than a rendezvous."""
    is_numeric = host.replace(".", "").isdecimal() and host.isascii()
    return socket.getaddrinfo(host.encode() if is_numeric else host, port, type=socket.SOCK_STREAM)


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def receive_exactly(connection: socket.socket, count: int, wait: Callable[[], object]) -> bytes:
    received = bytearray()
    while len(received) < count:
        try:
            more = connection.recv(count - len(received))
        except BlockingIOError:
            more = None
        if more is None:
            wait()
        elif more:
            received += more
        else:
            raise EOFError
    return bytes(received)


def lacks_descriptors(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def out_of_descriptors(rank: int) -> PlaitError:
    return PlaitError(f"rank {rank} has too many open files: raise `ulimit -n`")


def listen(host: str, port: int = 0) -> socket.socket:
    family, *_, address = look_up(host, port)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def no_delay(connection: socket.socket) -> socket.socket:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _hello(key: bytes, rank: int, size: int) -> bytes:
    claim = token_of(key), rank, size
    return _HELLO.pack(*claim, mac(key, b"plait hello", _HELLO.pack(*claim, b"")))


def say_hello(connection: socket.socket, key: bytes, rank: int, size: int) -> None:
    """Anyone who has seen a hello can repeat it, so `key` must serve one listener only."""
    no_delay(connection).sendall(_hello(key, rank, size))


def accept_peers(
    listener: Listener,
    key: bytes,
    size: int,
    expected: Collection[int],
    deadline: Deadline,
    stack: ExitStack,
) -> Iterator[tuple[int, socket.socket]]:
    """Accept one connection from each expected rank. Strangers and repeats are dropped.

    A shared listener must expect the token of `key`.
    """
    missing = set(expected)

    def handshake(_: socket.socket) -> Handshake[int]:
        hello = yield _HELLO.size
        rank: int = _HELLO.unpack(hello)[1]
        is_right = hmac.compare_digest(hello, _hello(key, rank, size))
        return rank if is_right and rank in missing else None

    with Acceptor([listener], len(missing), handshake) as acceptor:
        while missing:
            if admitted := acceptor.admit(TICK):
                rank, connection = admitted
                missing.remove(rank)
                yield rank, no_delay(stack.enter_context(connection))
            else:
                deadline.attend(missing)


def address_towards(host: str) -> str:
    """The address of the interface that reaches `host`. No packet is sent."""
    family, *_, address = look_up(host, 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
