"""Rank 0 listens until all ranks have joined, and relays for them."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from plait.errors import MismatchError, PeerLostError, PlaitError, StallError
from plait.runtime import sockets
from plait.runtime.gate import Gate
from plait.runtime.meeting import addresses, admission
from plait.runtime.meeting.admission import Doorkeeper, Membership
from plait.runtime.meeting.venue import Venue
from plait.runtime.sockets import Deadline

_ERRORS = {error.__name__: error for error in (MismatchError, PeerLostError, StallError)}

# Rank 0 knows who is missing, so the others give its verdict this long to arrive.
_GRACE_SECONDS = 1.0
# Rank 0 hangs up on a member only in a flood. A program that always does is not Plait.
_MOST_HANG_UPS = 40


class StarRendezvous:
    def __init__(
        self,
        venue: Venue,
        membership: Membership,
        rank: int,
        size: int,
        deadline: Deadline,
        stack: ExitStack,
    ) -> None:
        self._rank = rank
        self._size = size
        self._deadline = deadline
        self._stack = stack
        self._peers: list[tuple[int, socket.socket]] = []
        try:
            seed = self._call(venue, membership) if rank else self._receive(venue, membership)
        except PlaitError:
            raise
        except (OSError, UnicodeError) as error:
            raise PlaitError(f"rank {rank} cannot use {venue.description}: {error}") from None
        self.secret = membership.secret(seed)
        self.host = self._agree_on_host()

    def _receive(self, venue: Venue, membership: Membership) -> bytes:
        keeper, missing = Doorkeeper(membership), set(range(1, self._size))
        with (
            venue.listen() as listener,
            Gate(listener, len(missing), keeper.interview) as gate,
            self._sharing_errors(),
        ):
            while missing:
                if self._deadline.passed():
                    raise self._deadline.error(
                        missing, _turned_away(gate.strangers, keeper.refused, membership)
                    )
                if not (admitted := gate.admit(self._deadline.left())):
                    continue
                (rank, size), connection = admitted
                self._peers.append((rank, self._stack.enter_context(connection)))
                if size != self._size:
                    problem = f"rank {rank} has a world size of {size}, and others of {self._size}"
                    raise MismatchError(problem, [rank])
                if rank not in missing:
                    raise MismatchError(f"two processes claim to be rank {rank}", [rank])
                missing.remove(rank)
        self._peers.sort(key=lambda peer: peer[0])
        return keeper.seed

    def _call(self, venue: Venue, membership: Membership) -> bytes:
        pause, patience, hang_ups, trouble = 0.001, 1.0, 0, ""
        while not self._deadline.passed():
            doors = venue.doors()
            for door in doors:
                try:
                    # One door that never answers must not hide the others.
                    return self._try(door, membership, patience if doors[1:] else None)
                except (EOFError, ConnectionResetError, BrokenPipeError):
                    trouble = "what listens there is not this job's rank 0"
                    hang_ups += len(venue.ports) == 1  # Else another job may have this one.
                    if hang_ups > _MOST_HANG_UPS * len(doors):
                        raise OSError(trouble) from None
                except TimeoutError:
                    if not self._deadline.passed() or not trouble:  # The last try is cut short.
                        trouble = "no answer"
                    patience = min(patience * 1.5, 30)
                except OSError as error:
                    trouble = str(error)
            time.sleep(pause)
            pause = min(pause * 1.3, 0.1)
        raise self._deadline.error(
            [0],
            f" at {venue.description} ({trouble or 'that name does not resolve'}){venue.advice}",
        )

    def _try(self, door: tuple[str, int], membership: Membership, patience: float | None) -> bytes:
        seconds = min(self._deadline.left(), patience or self._deadline.left())
        with ExitStack() as attempt:
            connection = attempt.enter_context(socket.create_connection(door, seconds))
            # With nobody listening, the kernel may pick the very port that is being dialled.
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("nobody listens")
            nonces = admission.knock(connection, membership)
            connection.settimeout(self._deadline.left())
            seed = admission.enter(connection, membership, nonces, self._rank, self._size)
            self._stack.enter_context(attempt.pop_all())
        self._peers.append((0, connection))
        self._door = door[0]
        return seed

    def _agree_on_host(self) -> str:
        """Ranks that came by loopback need the address that those of other hosts came to."""
        if self._rank:
            match self._answer():
                case str(host) if addresses.is_address(host):
                    return host if addresses.is_loopback(self._door) else self._door
            raise sockets.malformed(0)
        used = [addresses.plain(connection.getsockname()[0]) for _, connection in self._peers]
        host = addresses.first_outside(used) or used[0]
        with self._sharing_errors():
            self._tell_all(host)
        return host

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except (MismatchError, PeerLostError, StallError) as error:
            verdict = {"error": type(error).__name__, "text": str(error), "ranks": error.ranks}
            frame = sockets.encode(verdict)
            for _, connection in self._peers:
                with suppress(OSError):
                    connection.settimeout(0)
                    connection.sendall(frame)
            raise

    def exchange(self, value: object) -> list[Any]:
        if self._rank:
            return self._ask(value)
        values = [value]
        with self._sharing_errors():
            for peer, connection in self._peers:
                with sockets.talking_to(peer, connection, self._deadline):
                    values.append(sockets.receive_message(connection, sockets.LONGEST_VALUE))
            self._tell_all(values)
        return values

    def _tell_all(self, value: object) -> None:
        frame = sockets.encode(value)
        for peer, connection in self._peers:
            with sockets.talking_to(peer, connection, self._deadline):
                connection.sendall(frame)

    def _ask(self, value: object) -> list[Any]:
        connection = self._peers[0][1]
        # Rank 0 may have said why it has gone.
        with sockets.talking_to(0, connection, self._deadline), suppress(ConnectionError):
            connection.sendall(sockets.encode(value))
        answer = self._answer()
        if not isinstance(answer, list) or len(answer) != self._size:
            raise sockets.malformed(0)
        return answer

    def _answer(self) -> object:
        connection = self._peers[0][1]
        with sockets.talking_to(0, connection, self._deadline):
            connection.settimeout(self._deadline.left() + _GRACE_SECONDS)
            answer = sockets.receive_message(connection, sockets.LONGEST_VALUE * self._size)
        match answer:
            case {"error": str(kind), "text": str(text), "ranks": list(ranks)}:
                if kind in _ERRORS and all(isinstance(rank, int) for rank in ranks):
                    raise _ERRORS[kind](text, ranks)
        return answer


def _turned_away(strangers: int, refused: int, membership: Membership) -> str:
    if not strangers:
        return ""
    why = f", {refused} of them for a wrong or missing {membership.credentials}" if refused else ""
    return f", and turned away {strangers} caller{'s' * (strangers > 1)}{why}"
