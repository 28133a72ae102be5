"""Sockets for start-up, every wait on which ends at one deadline."""

import errno
import os
import select
import socket
import struct
import time
from _blake2 import blake2b
from _operator import _compare_digest
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

from plait.errors import MismatchError, PeerLostError, StallError, name_ranks
from plait.runtime.gate import Gate, Interview
from plait.runtime.timeouts import warn_of_wait, warning_delay

LONGEST_VALUE = 4 << 20  # Bytes of JSON from one rank in one exchange.
TICK = 0.01  # Seconds between a wait's looks at its deadline.

Result = TypeVar("Result")

_HELLO = struct.Struct("<II16s")  # The caller's rank, the job's size, and their MAC.
_LENGTH = struct.Struct("<I")
_NAP_SECONDS = 0.5  # Ctrl-C is no later than this, even if the signal goes to another thread.
_LONGEST_WAIT = 1e6  # Seconds: about the most that the system's waits accept.


class Deadline:
    def __init__(
        self, seconds: float, check: Callable[[], None] = lambda: None, warns_as: int | None = None
    ) -> None:
        """`check` raises if there is no longer any point in waiting.

        Given a rank in `warns_as`, a wait that is overdue logs one warning.
        """
        self.seconds = seconds
        self.check = check
        # Who holds up the whole start-up, if that is known. The rank awaited may be waiting too.
        self.find_absent: Callable[[], Collection[int]] = list
        self._warns_as = warns_as
        self._start = time.monotonic()
        self._end = self._start + seconds
        self._warning_time = self._start + warning_delay(seconds)

    def left(self) -> float:
        """Never zero, which a socket takes to mean that it must not wait."""
        return min(max(self._end - time.monotonic(), 1e-3), _LONGEST_WAIT)

    def passed(self) -> bool:
        return time.monotonic() >= self._end

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._warning_time

    def nap(self) -> float:
        """In place of a tick, for a wait that has no other news to look out for."""
        warning = self._warning_time - time.monotonic()
        return min(self.left(), warning if warning > 0 else _NAP_SECONDS, _NAP_SECONDS)

    def attend(self, awaited: Collection[int], detail: str = "") -> None:
        """Every wait calls this each tick, and lets through whatever it raises."""
        self.check()
        if self.passed():
            raise self.error(self.find_absent() or awaited, detail)
        if self._warns_as is not None and self.is_overdue():
            rank, self._warns_as = self._warns_as, None
            who, waited = self.find_absent() or awaited, time.monotonic() - self._start
            warn_of_wait(
                f"start-up on rank {rank} has waited {waited:.1f} s for {name_ranks(who)}{detail}"
            )

    def wait(
        self, peer: int, link: socket.socket, event: int, detail: str = "", seconds: float = TICK
    ) -> bool:
        """Whether `link` has become ready in that time."""
        poller = select.poll()
        poller.register(link, event)
        if poller.poll(1000 * seconds):
            return True
        self.attend([peer], detail)
        return False

    def error(self, ranks: Collection[int], detail: str = "") -> StallError:
        return StallError(
            f"start-up waited {self.seconds:g} s for {name_ranks(ranks)}{detail}. "
            "Every rank must call init, with the same size and rendezvous",
            ranks,
        )


def lost(peer: int) -> PeerLostError:
    return PeerLostError(f"rank {peer} left during start-up", [peer])


def credentials(link: socket.socket) -> tuple[int, ...]:
    """The process, user and group at the other end of a Unix socket."""
    return struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def when_ready(
    peer: int, link: socket.socket, deadline: Deadline, event: int, action: Callable[[], Result]
) -> Result:
    """Do `action` on a link as soon as it does not block. It raises EOFError at the link's end."""
    link.setblocking(False)
    while True:
        try:
            return action()
        except BlockingIOError:
            pass
        except (ConnectionError, EOFError):
            break
        deadline.wait(peer, link, event)
    deadline.check()  # The peer may have given up because of another.
    raise lost(peer)


def dial(
    connection: socket.socket, address: Any, seconds: float, wait: Callable[[int], bool]
) -> OSError | None:
    """Returns what went wrong, so that it cannot be confused with what `wait` raises."""
    connection.setblocking(False)
    end = time.monotonic() + seconds
    try:
        if connection.family != socket.AF_UNIX:  # An IPv6 address may name an interface.
            address = socket.getaddrinfo(address[0], address[1], type=socket.SOCK_STREAM)[0][-1]
        code = connection.connect_ex(address)
    except OSError as error:
        return error
    while code == errno.EINPROGRESS:
        if wait(select.POLLOUT):
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        elif time.monotonic() > end:
            return TimeoutError("timed out")
    return OSError(code, os.strerror(code)) if code else None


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

    with Gate([listener], len(missing), interview) as gate:
        while missing:
            if admitted := gate.admit(TICK):
                rank, connection = admitted
                missing.remove(rank)
                yield rank, no_delay(stack.enter_context(connection))
            else:
                deadline.attend(missing)


def address_towards(host: str) -> str:
    """The address of the interface that reaches `host`. No packet is sent."""
    family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
