"""Blocking sockets for start-up, every wait on which ends at one deadline."""

import json
import selectors
import socket
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from plait.errors import MismatchError, PeerLostError, StallError, name_ranks

_HELLO = struct.Struct("<16sII")  # The listener's key, the caller's rank, the job's size.
_LENGTH = struct.Struct("<I")
_LONGEST_MESSAGE = 64 << 20
_LONGEST_WAIT = 1e6  # Seconds: about the most that the system's waits accept.


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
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


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    received = bytearray()
    while len(received) < count:
        if not (more := connection.recv(count - len(received))):
            raise EOFError
        received += more
    return bytes(received)


def send_message(connection: socket.socket, value: object) -> None:
    body = json.dumps(value).encode()
    connection.sendall(_LENGTH.pack(len(body)) + body)


def receive_message(connection: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    if length > _LONGEST_MESSAGE:
        raise EOFError
    try:
        return json.loads(receive_exactly(connection, length))
    except ValueError:
        raise EOFError from None


def listen(host: str, port: int = 0) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def no_delay(connection: socket.socket) -> socket.socket:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def say_hello(connection: socket.socket, key: bytes, rank: int, size: int) -> None:
    no_delay(connection).sendall(_HELLO.pack(key, rank, size))


def greet(
    listener: socket.socket,
    key: bytes,
    size: int,
    expected: Collection[int],
    deadline: Deadline,
    stack: ExitStack,
) -> Iterator[tuple[int, socket.socket]]:
    """Accept a connection from each expected rank. Strangers are dropped, and hold up nobody."""
    missing = set(expected)
    listener.setblocking(False)
    with selectors.PollSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while missing:
            if deadline.passed():
                raise deadline.error(missing)
            for entry, _ in selector.select(deadline.left()):
                if entry.fileobj is listener:
                    _accept(listener, selector, stack)
                    continue
                caller, hello = entry.data
                try:
                    hello += (more := caller.recv(_HELLO.size - len(hello)))
                except ConnectionError:
                    more = b""
                if more and len(hello) < _HELLO.size:
                    continue
                selector.unregister(caller)
                if not more or not hello.startswith(key):
                    caller.close()
                    continue
                _, rank, their_size = _HELLO.unpack(hello)
                yield rank, no_delay(caller)
                if their_size != size:
                    problem = f"rank {rank} has a world size of {their_size}, and others of {size}"
                    raise MismatchError(problem, [rank])
                if rank not in missing:
                    raise MismatchError(f"two processes claim to be rank {rank}", [rank])
                missing.remove(rank)


def _accept(listener: socket.socket, selector: selectors.BaseSelector, stack: ExitStack) -> None:
    try:
        caller = stack.enter_context(listener.accept()[0])
    except (BlockingIOError, ConnectionError):
        return
    selector.register(caller, selectors.EVENT_READ, (caller, bytearray()))


def address_towards(host: str) -> str:
    """The address of the interface that reaches `host`. No packet is sent."""
    family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
