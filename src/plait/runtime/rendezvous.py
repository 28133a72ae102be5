"""How ranks that have no communicator yet tell each other a few things."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

from plait.errors import MismatchError, PeerLostError, PlaitError, StallError
from plait.runtime import sockets
from plait.runtime.sockets import Deadline

_KEY = b"plait rendezvous"
_ERRORS = {error.__name__: error for error in (MismatchError, PeerLostError, StallError)}

# Rank 0 knows who is missing, so the others give its verdict this long to arrive.
_GRACE_SECONDS = 1.0


class Rendezvous(Protocol):
    host: str  # A host that every rank reaches: the way there picks the interface for TCP.

    def exchange(self, value: object) -> list[Any]:
        """Every rank's value, which JSON must be able to hold."""


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> Any: ...


class StarRendezvous:
    """Rank 0 listens at the launcher's address until all have joined, and relays for them."""

    def __init__(
        self, host: str, port: int, rank: int, size: int, deadline: Deadline, stack: ExitStack
    ) -> None:
        self.host = host
        self._rank = rank
        self._deadline = deadline
        self._peers: list[tuple[int, socket.socket]] = []
        try:
            if rank:
                self._peers.append((0, stack.enter_context(self._dial(port))))
                with sockets.talking_to(0, self._peers[0][1], deadline):
                    sockets.say_hello(self._peers[0][1], _KEY, rank, size)
                return
            listener = sockets.listen(host, port)
        except PlaitError:
            raise
        except OSError as error:
            raise PlaitError(
                f"rank {rank} cannot use MASTER_ADDR={host} and MASTER_PORT={port}: {error}"
            ) from None
        with listener, self._sharing_errors():
            for peer in sockets.greet(listener, _KEY, size, range(1, size), deadline, stack):
                self._peers.append(peer)
        self._peers.sort(key=lambda peer: peer[0])

    def _dial(self, port: int) -> socket.socket:
        pause = 0.001
        while True:
            try:
                connection = socket.create_connection((self.host, port), self._deadline.left())
            except socket.gaierror as error:
                if error.errno != socket.EAI_AGAIN or self._deadline.passed():
                    raise
            except OSError as error:
                if self._deadline.passed():
                    raise self._deadline.error([0], f" at {self.host}:{port} ({error})") from None
            else:
                # With nobody listening, the kernel may pick the very port that is being dialled.
                if connection.getsockname() != connection.getpeername():
                    return connection
                connection.close()
            time.sleep(pause)
            pause = min(pause * 1.3, 0.1)

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except (MismatchError, PeerLostError, StallError) as error:
            for _, connection in self._peers:
                with suppress(OSError):
                    verdict = {
                        "error": type(error).__name__,
                        "arguments": [str(error), error.ranks],
                    }
                    sockets.send_message(connection, verdict)
            raise

    def exchange(self, value: object) -> list[Any]:
        if self._rank:
            return self._ask(value)
        values = [value]
        with self._sharing_errors():
            for peer, connection in self._peers:
                with sockets.talking_to(peer, connection, self._deadline):
                    values.append(sockets.receive_message(connection))
            for peer, connection in self._peers:
                with sockets.talking_to(peer, connection, self._deadline):
                    sockets.send_message(connection, values)
        return values

    def _ask(self, value: object) -> list[Any]:
        connection = self._peers[0][1]
        with sockets.talking_to(0, connection, self._deadline):
            with suppress(ConnectionError):  # Rank 0 may have said why it has gone.
                sockets.send_message(connection, value)
            connection.settimeout(self._deadline.left() + _GRACE_SECONDS)
            answer = sockets.receive_message(connection)
        if isinstance(answer, dict):
            raise _ERRORS[answer["error"]](*answer["arguments"])
        return list(answer)


class StoreRendezvous:
    """Through a store of keys and values, which may serve any number of start-ups.

    Each start-up is a meeting with keys of its own. A store may outlive its ranks, as torchrun's
    does, and some of them may have died before they wrote to it, so ranks cannot count meetings.
    Instead each posts a random ticket, and rank 0 answers every ticket with its meeting's name.
    That needs `check`; with a store that has none, each process counts.
    """

    _uses: dict[tuple[int, int], tuple[Store, int]] = {}  # noqa: RUF012

    def __init__(self, store: Store, rank: int, size: int, deadline: Deadline) -> None:
        self.host = os.environ.get("MASTER_ADDR") or _host_of(store)
        self._store = store
        self._check: Callable[[list[str]], bool] | None = getattr(store, "check", None)
        self._rank = rank
        self._size = size
        self._deadline = deadline
        self._round = 0
        self._meeting = ticket = os.urandom(8).hex()
        if not self._check:  # Holding on to the store keeps its id from being reused.
            uses = self._uses.get((id(store), rank), (store, 0))[1] + 1
            self._uses[id(store), rank], self._meeting = (store, uses), str(uses)
        elif rank:
            store.set(f"plait/ticket/{rank}", ticket.encode())
            self._meeting = self._collect([f"plait/answer/{ticket}"])[0]

    def exchange(self, value: object) -> list[Any]:
        self._round += 1
        keys = [f"plait/{self._meeting}/{self._round}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._rank], json.dumps(value).encode())
        return self._collect(keys)

    def _collect(self, keys: list[str]) -> list[Any]:
        """The values of `keys`, which ranks 0, 1 and so on will set."""
        # A blocking `get` could neither be interrupted nor name the ranks that are missing.
        pause, missing, answered = 0.0002, list(range(len(keys))), {""}
        while self._check and not self._check(keys):
            late, admits = self._deadline.passed(), (self._rank, self._round) == (0, 1)
            if late or admits:
                missing = [rank for rank in missing if not self._check([keys[rank]])]
            if late and missing:
                raise self._deadline.error(missing)
            for key in (f"plait/ticket/{rank}" for rank in missing if admits):
                ticket = bytes(self._store.get(key)).decode() if self._check([key]) else ""
                if ticket not in answered:
                    self._store.set(f"plait/answer/{ticket}", json.dumps(self._meeting).encode())
                    answered.add(ticket)
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05)
        return [json.loads(self._store.get(key)) for key in keys]


def _host_of(store: object) -> str:
    while inner := getattr(store, "underlying_store", None):
        store = inner
    return str(getattr(store, "host", None) or socket.gethostname())
