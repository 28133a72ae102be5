"""The one deadline at which every wait of a start-up ends."""

import select
import socket
import time
from collections.abc import Callable, Collection

from plait.bootstrap.timeouts import warn_of_wait, warning_delay
from plait.errors import StallError, name_ranks

TICK = 0.01  # Seconds between a wait's looks at its deadline.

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

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._warning_time

    def nap(self) -> float:
        """In place of a tick, for a wait that has no other news to look out for."""
        warning = self._warning_time - time.monotonic()
        return min(self.left(), warning if warning > 0 else _NAP_SECONDS, _NAP_SECONDS)

    def attend(self, awaited: Collection[int], detail: str = "") -> None:
        """Every wait calls this each tick, and lets through whatever it raises."""
        self.check()
        if time.monotonic() >= self._end:
            raise self._error(self.find_absent() or awaited, detail)
        if self._warns_as is not None and self.is_overdue():
            rank, self._warns_as = self._warns_as, None
            who, waited = self.find_absent() or awaited, time.monotonic() - self._start
            warn_of_wait(
                f"start-up on rank {rank} has waited {waited:.1f} s for {name_ranks(who)}{detail}"
            )

    def wait(
        self,
        peer: int,
        connection: socket.socket,
        event: int,
        detail: str = "",
        seconds: float = TICK,
    ) -> bool:
        """Whether `connection` has become ready in that time."""
        poller = select.poll()
        poller.register(connection, event)
        if poller.poll(1000 * seconds):
            return True
        self.attend([peer], detail)
        return False

    def _error(self, ranks: Collection[int], detail: str) -> StallError:
        return StallError(
            f"start-up waited {self.seconds:g} s for {name_ranks(ranks)}{detail}. "
            "Every rank must call init, with the same size and rendezvous",
            ranks,
        )
