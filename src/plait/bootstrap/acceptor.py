"""Accepts callers and hears many at once, so that strangers can hold up or exhaust nothing."""

import errno
import resource
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Self, TypeAlias, TypeVar

from plait.errors import PlaitError

if TYPE_CHECKING:  # It loads the engine and NumPy, which the launcher does without.
    from plait.bootstrap.shared_listener import SharedListener

Identity = TypeVar("Identity")

Listener: TypeAlias = "socket.socket | SharedListener"

# Yields how many bytes it needs next, and returns who the caller is, or None for a stranger.
# After yielding 0, it goes on when the socket is readable, and reads for itself.
Handshake = Generator[int, bytes, Identity | None]

ROOM_FOR_STRANGERS = 128
# When the room is full, a caller loses its place after this long. Until then others wait in the
# kernel's queue, so a flood cannot push out a member whose bytes are on their way.
_GRACE_SECONDS = 0.5


@dataclass
class _Caller(Generic[Identity]):
    handshake: Handshake[Identity]
    needs: int
    since: float = field(default_factory=time.monotonic)
    heard: bytes = b""


class Acceptor(Generic[Identity]):
    def __init__(
        self,
        listeners: Sequence[Listener],
        members: int,
        handshake: Callable[[socket.socket], Handshake[Identity]],
    ) -> None:
        self._listeners = listeners
        self._handshake = handshake
        self._room = members + ROOM_FOR_STRANGERS
        self._callers: dict[socket.socket, _Caller[Identity]] = {}  # The oldest first.
        self._selector = selectors.PollSelector()
        self._ready: deque[socket.socket] = deque()
        self._dropped = 0
        allow_descriptors(4 * self._room)  # A rank goes on to hold several for each peer.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in list(self._callers):
            self._drop(connection)
        self._selector.close()

    @property
    def strangers(self) -> int:
        return self._dropped + len(self._callers)

    def admit(self, seconds: float) -> tuple[Identity, socket.socket] | None:
        """Wait for news, and return a caller if that has got one through its handshake."""
        if not self._ready:
            self._poll(seconds)
        while self._ready:
            connection = self._ready.popleft()
            if connection in self._callers and (identity := self._hear(connection)) is not None:
                return identity, connection
        return None

    def _poll(self, seconds: float) -> None:
        """A poll takes long in a large job, so each must find work for many."""
        until_room = self._until_room()
        listeners = [] if until_room else list(self._listeners)
        for listener in listeners:
            self._selector.register(listener, selectors.EVENT_READ)
        ready = {key.fd for key, _ in self._selector.select(min(seconds, until_room or seconds))}
        for listener in listeners:
            self._selector.unregister(listener)
        self._ready.extend(each for each in self._callers if each.fileno() in ready)
        for listener in listeners:
            # A full room gives up one place at a time, and only once all in it have been heard.
            may_accept = not (self._is_full() and (self._ready or self._until_room()))
            while may_accept and listener.fileno() in ready and self._accept(listener):
                may_accept = not self._is_full()

    def _is_full(self) -> bool:
        return len(self._callers) >= self._room

    def _until_room(self) -> float:
        if not self._is_full():
            return 0
        oldest = next(iter(self._callers.values()))
        return max(oldest.since + _GRACE_SECONDS - time.monotonic(), 0)

    def _accept(self, listener: Listener) -> bool:
        if self._is_full():
            self._drop(next(iter(self._callers)))
        try:
            connection, heard = _take_caller(listener)
        except OSError as error:  # Most are the caller's own failures, which Linux reports here.
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not self._callers:
                    raise PlaitError(
                        "start-up has too many open files: raise `ulimit -n`"
                    ) from None
                self._room = len(self._callers)
            return False
        connection.setblocking(False)
        handshake = self._handshake(connection)
        self._callers[connection] = _Caller(handshake, next(handshake), heard=heard)
        self._selector.register(connection, selectors.EVENT_READ)
        return True

    def _hear(self, connection: socket.socket) -> Identity | None:
        caller = self._callers[connection]
        try:
            if missing := caller.needs - len(caller.heard):
                if not (more := connection.recv(missing)):
                    raise EOFError
                caller.heard += more
            if len(caller.heard) == caller.needs:
                caller.needs, caller.heard = caller.handshake.send(caller.heard), b""
        except StopIteration as end:
            identity: Identity | None = end.value
            if identity is None:
                self._drop(connection)
            else:
                self._forget(connection)
                connection.setblocking(True)
            return identity
        except (OSError, EOFError):
            self._drop(connection)
        return None

    def _forget(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._callers[connection]

    def _drop(self, connection: socket.socket) -> None:
        self._forget(connection)
        connection.close()
        self._dropped += 1


def _take_caller(listener: Listener) -> tuple[socket.socket, bytes]:
    """With what has been read from it already."""
    if not isinstance(listener, socket.socket):
        return listener.accept()
    listener.setblocking(False)
    return listener.accept()[0], b""


def allow_descriptors(count: int) -> None:
    """The soft limit is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(count, hard)):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
