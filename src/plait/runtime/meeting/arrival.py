"""Rank 0 listens until all ranks have called, and the calls become a star."""

import errno
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from plait.errors import MismatchError, PeerLostError, PlaitError
from plait.runtime import shapes, sockets
from plait.runtime.deadline import TICK, Deadline
from plait.runtime.gate import Gate
from plait.runtime.holdings import Holdings
from plait.runtime.meeting import addresses, admission
from plait.runtime.meeting.admission import Doorkeeper, Membership
from plait.runtime.meeting.star import Hub, Spoke, Star
from plait.runtime.meeting.venue import Venue
from plait.text import counted

# A host and a port, or the name of a Unix socket.
Door = tuple[str, int] | str

# Rank 0 hangs up on a member only in a flood, or while it lingers. What always does is not Plait.
_MOST_HANG_UPS = 40
# After a failure rank 0 waits this long for ranks still to come, who have no other way to hear.
_LINGER_SECONDS = 1.0


def meet_at(
    venue: Venue,
    membership: Membership,
    rank: int,
    size: int,
    deadline: Deadline,
    silence: float,
    stack: ExitStack,
) -> Star:
    star: Star
    try:
        if rank:
            caller = Caller(membership, rank, size, deadline, venue.description, venue.advice)
            connection, seed = caller.call(venue.doors, stack, may_be_taken=len(venue.ports) > 1)
            star = Spoke(rank, size, connection, deadline, silence)
        else:
            star = hub = Hub(size, deadline, silence)
            with Holdings() as doors:
                seed = admit_all(hub, [doors.enter_context(venue.listen())], membership, stack)
    except PlaitError:  # A StallError is an OSError too.
        raise
    except (OSError, UnicodeError) as error:
        raise PlaitError(f"rank {rank} cannot use {venue.description}: {error}") from None
    star.secret = membership.secret(seed)
    # Ranks that came by loopback need the address that those of other hosts came to.
    with star.sharing_failures():
        if rank:
            if not addresses.is_address(host := star.exchange(None)[0]):
                raise shapes.malformed(0)
            star.host = host if addresses.is_loopback(caller.host) else caller.host
        else:
            used = [addresses.plain(each.connection.getsockname()[0]) for each in hub.tethers]
            star.host = star.exchange(addresses.first_outside(used) or used[0])[0]
    return star


def admit_all(
    hub: Hub,
    listeners: Sequence[socket.socket],
    membership: Membership,
    stack: ExitStack,
    look_out: Callable[[], None] = lambda: None,
) -> bytes:
    """Returns the seed. `look_out` is called every tick, and may raise. `listeners` may grow."""
    keeper = Doorkeeper(membership)

    def admit() -> None:
        """For a whole tick, since a look at all who have come takes long in a large job."""
        end = time.monotonic() + TICK
        while hub.missing and time.monotonic() < end:
            if admitted := gate.admit(TICK):
                (rank, size), connection = admitted
                hub.add(rank, size, stack.enter_context(connection))

    with Gate(listeners, len(hub.missing), keeper.interview) as gate:
        try:
            with hub.sharing_failures():
                while hub.missing:
                    detail = _turned_away(gate.strangers, keeper.refused, membership)
                    hub.deadline.attend(hub.missing, detail)
                    look_out()
                    admit()
        except (MismatchError, PeerLostError):
            keeper.only = hub.missing  # Any other caller has begun its next start-up.
            end = time.monotonic() + _LINGER_SECONDS
            while hub.missing and time.monotonic() < end:
                admit()
            raise
    return keeper.seed


class Caller:
    def __init__(
        self,
        membership: Membership,
        rank: int,
        size: int,
        deadline: Deadline,
        description: str,
        advice: str = "",
    ) -> None:
        self.host = addresses.LOOPBACK  # At which rank 0 was found.
        self._membership = membership
        self._rank = rank
        self._size = size
        self._deadline = deadline
        self._description = description
        self._advice = advice
        self._trouble = ""
        self._patience = 1.0

    def call(
        self,
        find_doors: Callable[[], Sequence[Door]],
        stack: ExitStack,
        *,
        may_be_taken: bool = False,
        is_open: bool = False,
    ) -> tuple[socket.socket, bytes]:
        """The connection and rank 0's seed.

        A door `may_be_taken` by another job. If one `is_open`, rank 0 is known to have listened.
        """
        pause, hang_ups = 0.001, 0
        while True:
            doors, hopeless = find_doors(), is_open
            for door in doors:
                outcome = self._try(door, len(doors) == 1, stack)
                if isinstance(outcome, tuple):
                    return outcome
                self._trouble = str(outcome)
                if isinstance(outcome, EOFError | ConnectionResetError | BrokenPipeError):
                    self._trouble = "what listens there is not this job's rank 0"
                    hang_ups += not may_be_taken
                    if hang_ups > _MOST_HANG_UPS * len(doors):
                        raise OSError(self._trouble)
                elif isinstance(outcome, TimeoutError):
                    self._patience = min(self._patience * 1.5, 30)
                elif outcome.errno != errno.EAGAIN:
                    continue
                hopeless = False
            if hopeless:
                raise PeerLostError(
                    f"rank 0 left during start-up, or rank {self._rank} cannot reach it"
                    + self._detail("no route"),
                    [0],
                )
            self._deadline.attend([0], self._detail("that name does not resolve"))
            time.sleep(pause)
            pause = min(pause * 1.3, 0.1)

    def _detail(self, otherwise: str) -> str:
        return f" at {self._description} ({self._trouble or otherwise}){self._advice}"

    def _try(
        self, door: Door, alone: bool, stack: ExitStack
    ) -> tuple[socket.socket, bytes] | OSError | EOFError:
        family = socket.AF_UNIX if isinstance(door, str) else sockets.family_of(door[0])
        # One door that never answers must not hide the others.
        end = time.monotonic() + (self._deadline.seconds + 1 if alone else self._patience)

        def wait(event: int) -> bool:
            if time.monotonic() > end:
                raise TimeoutError("no answer")
            detail, seconds = self._detail("no answer"), self._deadline.nap()
            return self._deadline.wait(0, connection, event, detail, seconds)

        with Holdings() as attempt:
            try:
                connection = attempt.enter_context(socket.socket(family))
                if error := sockets.dial(connection, door, self._deadline.seconds, wait):
                    return error
                # With nobody listening, the kernel may pick the very port that is being dialled.
                if connection.getsockname() == connection.getpeername():
                    return ConnectionRefusedError("nobody listens")
                more = partial(wait, select.POLLIN)
                nonces = admission.knock(connection, self._membership, more)
                end = float("inf")  # From here on rank 0 may count this rank as having come.
                place = (self._rank, self._size)
                seed = admission.enter(connection, self._membership, nonces, *place, more)
            except (OSError, EOFError) as error:
                if isinstance(error, PlaitError) or sockets.lacks_descriptors(error):
                    raise
                return error
            stack.enter_context(attempt.pop_all())
        if not isinstance(door, str):
            self.host = door[0]
        return connection, seed


def _turned_away(strangers: int, refused: int, membership: Membership) -> str:
    if not strangers:
        return ""
    why = f", {refused} of them for a wrong or missing {membership.credentials}" if refused else ""
    return f", and turned away {counted(strangers, 'caller')}{why}"
