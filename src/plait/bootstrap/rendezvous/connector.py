"""A rank other than 0 looks for rank 0, and has itself admitted."""

import errno
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from plait.bootstrap import addresses, sockets, tls
from plait.bootstrap.auth import challenge
from plait.bootstrap.auth.challenge import Hello, Member
from plait.bootstrap.deadline import Deadline
from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.bootstrap.launchers import environment
from plait.bootstrap.rendezvous.star import RendezvousClient
from plait.bootstrap.transports import local_peers
from plait.errors import PeerLostError, PlaitError
from plait.settings import Settings

# A host and a port, or the name of a Unix socket.
Address = tuple[str, int] | str

# Rank 0 hangs up on a member only in a flood, or while it lingers. What always does is not Plait.
_MAX_HANG_UPS = 40


class OtherJobError(OSError):
    """Rank 0 of another job listens there."""


def unix_addresses(name: str, settings: Settings, stack: ExitStack) -> list[Address]:
    """Rank 0's Unix socket, as seen in its network namespace and through PLAIT_SOCKET_DIR."""
    socket_addresses: list[Address] = [f"\0plait-{name}"]
    if settings.socket_dir:
        with suppress(OSError):
            socket_addresses.append(
                f"{local_peers.open_folder(settings.socket_dir, stack)}/plait-{name}"
            )
    return socket_addresses


class Connector:
    def __init__(
        self,
        member: Member,
        label: bytes,
        settings: Settings,
        deadline: Deadline,
        description: str,
        advice: str = "",
    ) -> None:
        self.host = addresses.LOOPBACK  # At which rank 0 was found.
        self._member = member
        self._label = label
        self._settings = settings
        self._deadline = deadline
        self._description = description
        self._advice = advice
        self._trouble = ""
        self._attempt_seconds = 1.0
        self._give_up_at = 0.0  # On the present address.

    def call(
        self,
        find_addresses: Callable[[], Sequence[Address]],
        stack: ExitStack,
        *,
        may_be_taken: bool = False,
        is_open: bool = False,
    ) -> RendezvousClient:
        """An address `may_be_taken` by another job. If one `is_open`, rank 0 has listened there."""
        pause, hang_ups = 0.0005, 0
        while True:
            socket_addresses, hopeless = find_addresses(), is_open
            for address in socket_addresses:
                outcome = self._try(address, len(socket_addresses) == 1, stack)
                if isinstance(outcome, RendezvousClient):
                    return outcome
                self._trouble = str(outcome)
                if isinstance(outcome, OtherJobError):
                    if is_open:  # Else this job's own rank 0 may yet get its turn at the port.
                        raise outcome
                elif isinstance(outcome, EOFError | ConnectionResetError | BrokenPipeError):
                    self._trouble = "what listens there is not this job's rank 0"
                    hang_ups += not may_be_taken
                    if hang_ups > _MAX_HANG_UPS * len(socket_addresses):
                        raise OSError(self._trouble)
                elif isinstance(outcome, TimeoutError):
                    self._attempt_seconds = min(self._attempt_seconds * 1.5, 30)
                elif outcome.errno != errno.EAGAIN:
                    continue
                hopeless = False
            if hopeless:
                raise PeerLostError(
                    f"rank 0 left during start-up, or rank {self._member.rank} cannot reach it"
                    + self._detail("no route"),
                    [0],
                )
            self._deadline.attend([0], self._detail("that name does not resolve"))
            time.sleep(pause)
            pause = min(pause * 1.3, 0.1)

    def other_job_at(self, address: Address) -> OtherJobError | None:
        """For a rank 0 whose port is taken."""
        self._give_up_at = time.monotonic() + self._attempt_seconds
        with ForkSafeExitStack() as attempt:
            try:
                self._request_hello(self._connect(address, attempt))
            except OtherJobError as other:
                return other
            except (OSError, EOFError) as error:
                _unless_fatal(error)
        return None

    def _detail(self, otherwise: str) -> str:
        return f" at {self._description} ({self._trouble or otherwise}){self._advice}"

    def _try(
        self, address: Address, alone: bool, stack: ExitStack
    ) -> RendezvousClient | OSError | EOFError:
        # One address that never answers must not hide the others.
        seconds = self._deadline.seconds + 1 if alone else self._attempt_seconds
        self._give_up_at = time.monotonic() + seconds
        with ForkSafeExitStack() as attempt:
            try:
                hello = self._request_hello(connection := self._connect(address, attempt))
                if not isinstance(address, str) and (
                    local := self._connect_locally(hello, attempt)
                ):
                    challenge.leave(connection)
                    hello = self._request_hello(connection := local)
                self._give_up_at = float("inf")  # From here on rank 0 may count this rank as come.
                more = partial(self._wait, connection, select.POLLIN)
                key, secret = challenge.enter(connection, self._member, hello, more)
                stances = self._member.stance, hello.stance
                session = tls.for_rendezvous(connection, key, *stances, is_server=False)
                while session and not tls.advance(session, connection):
                    more()
            except (OSError, EOFError) as error:
                return _unless_fatal(error)
            if conflict := tls.conflict({0: hello.stance, self._member.rank: self._member.stance}):
                raise conflict
            stack.enter_context(attempt.pop_all())
        if not isinstance(address, str):
            self.host = address[0]
        place, silence = (self._member.rank, self._member.size), self._settings.heartbeat_timeout
        client = RendezvousClient(*place, connection, key, self._deadline, silence, session)
        client.secret = secret
        return client

    def _connect_locally(self, hello: Hello, attempt: ExitStack) -> socket.socket | None:
        """On a Unix socket the kernel says who calls, so one host needs no secret."""
        with ForkSafeExitStack() as folders:
            for address in unix_addresses(hello.socket_name, self._settings, folders):
                with suppress(ConnectionRefusedError, FileNotFoundError, PermissionError):
                    return self._connect(address, attempt)
        return None

    def _connect(self, address: Address, attempt: ExitStack) -> socket.socket:
        family = socket.AF_UNIX if isinstance(address, str) else sockets.family_of(address[0])
        with ForkSafeExitStack() as unless_kept:
            connection: socket.socket = unless_kept.enter_context(socket.socket(family))
            wait = partial(self._wait, connection)
            if error := sockets.connect(connection, address, self._deadline.seconds, wait):
                raise error
            # With nobody listening, the kernel may pick the very port that is being connected to.
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("nobody listens")
            attempt.enter_context(unless_kept.pop_all())
        return connection

    def _request_hello(self, connection: socket.socket) -> Hello:
        more = partial(self._wait, connection, select.POLLIN)
        hello = challenge.request_hello(connection, self._label, more)
        if difference := environment.difference(self._member.job, hello.job):
            raise OtherJobError(difference)
        return hello

    def _wait(self, connection: socket.socket, event: int) -> bool:
        if time.monotonic() > self._give_up_at:
            raise TimeoutError("no answer")
        detail, seconds = self._detail("no answer"), self._deadline.nap()
        return self._deadline.wait(0, connection, event, detail, seconds)


def _unless_fatal(error: OSError | EOFError) -> OSError | EOFError:
    if isinstance(error, PlaitError) or sockets.lacks_descriptors(error):
        raise error
    return error
