"""How the survivors of a failure agree on who they are, with no leader and no store.

Ranks send each other messages over the failed communicator's control sockets. Each has a *view*:
the ranks that it still counts on. A view only shrinks, and takes up the losses that its members
report, so views become equal. An exchange needs a value from every member under the same view, and
begins again whenever the view changes.

A rank that has seen the last exchange through has *decided*, and says so. Another that has moved on
to a smaller view follows that decision if the decider is still in its view, since nothing else can
then be decided without it. If the decider is not, it is dead or on the losing side of a majority.

Giving up is always safe: the rank closes the communicator, and so counts as dead.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from plait import _native
from plait.bootstrap.timeouts import warn_of_wait, warning_delay
from plait.errors import PeerLostError, name_ranks
from plait.runtime.faults.port_probe import Port, PortProbe
from plait.runtime.monitor.rank_status import state_of

View = tuple[int, ...]

_LONGEST_PAUSE = 0.02
_PROBE_SECONDS = 2.0  # For a port to refuse.
# A longer gap between two looks is this rank's own, as when a job is suspended.
_LONGEST_TICK = 1.0


class ViewChanged(Exception):
    """What was begun under the last view is void, or there is a decision."""


class MembershipAgreement:
    """A rendezvous of the ranks in `view`."""

    def __init__(
        self,
        comm: _native.Communicator,
        ports: Mapping[int, Port],
        host: str,
        secret: bytes,
        timeout: float,
        rivals: int,
    ) -> None:
        """`rivals` is the most ranks that an earlier shrink has dropped without proof of death."""
        self.host, self.secret = host, secret
        self.view: View = tuple(range(comm.size))
        self.decision: View | None = None
        self.has_given_up = False
        self._rank, self._control = comm.rank, _native.ControlPlane(comm)
        self._timeout = timeout
        self._rivals = rivals
        self._probe = PortProbe(ports)
        self._dead: set[int] = set()
        self._silent: set[int] = set()  # Frozen, cut off, or not here within the timeout.
        # Ranks that never connected to this one, and whose ports refuse. A firewall can make them
        # seem so, but would leave some rank silent. So they count as dead only if no rank is.
        self._refusing: set[int] = set()
        self._doubted_since: dict[int, float] = {}
        self._views: dict[int, View] = {}
        self._values: defaultdict[int, list[Any]] = defaultdict(list)  # Under the author's view.
        self._suspects: dict[int, list[int]] = {}
        self._decisions: dict[int, View] = {}
        self._said: object = None
        self._warned = False
        self._say_view()

    def close(self) -> None:
        self._probe.close()

    @property
    def unproved(self) -> set[int]:
        """Ranks that are left out, and may yet come back."""
        silent = self._silent - self._dead
        return silent | (self._refusing - self._dead) if silent else set()

    def exchange(self, value: object) -> list[Any]:
        turn = len(self._values[self._rank])
        self._say({"value": value})
        self._wait(lambda rank: self._views.get(rank) == self.view and self._has(rank, turn))
        return [self._values[rank][turn] for rank in self.view]

    def decide(self, members: View) -> None:
        """Returns once no member needs this rank's control sockets any more."""
        self.decision = members
        self._say({"decision": members})
        self._wait(self._has_confirmed)

    def await_change(self, seconds: float) -> None:
        """For an error that the loss of a member might explain."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.check()
            time.sleep(_LONGEST_PAUSE / 4)

    def check(self) -> None:
        """Take in the news. Raises ViewChanged, or PeerLostError if this rank cannot go on."""
        messages, endings, silent = self._control.listen()
        for author, message in messages:
            self._take(author, json.loads(message))
        self._follow_decisions()
        self._note_endings(endings)
        self._silent.update(rank for rank in silent if rank not in endings or self._eludes(rank))
        for rank in self.view:
            if rank not in self._dead and rank not in self._silent:
                self._silent.update(self._suspects.pop(rank, ()))
        self._review()

    def _eludes(self, rank: int) -> bool:
        """For a silent rank whose socket has ended: whether it is too late to hope for a refusal.

        One that does refuse is in doubt only while some member still counts on it.
        """
        views = (self._views.get(member, ()) for member in self.view)
        if rank in self._dead or (rank in self._refusing and all(rank not in v for v in views)):
            self._doubted_since.pop(rank, None)
            return False
        now = time.monotonic()
        return now - self._doubted_since.setdefault(rank, now) >= _PROBE_SECONDS

    def _has(self, rank: int, turn: int) -> bool:
        return len(self._values[rank]) > turn

    def _has_confirmed(self, rank: int) -> bool:
        return self.decision is not None and self._decisions.get(rank) == self.decision

    def _wait(self, is_there: Callable[[int], bool]) -> None:
        looked, waited, pause = time.monotonic(), 0.0, 0.0002
        while True:
            self.check()
            if not (missing := [rank for rank in self.view if not is_there(rank)]):
                return
            waited += min(time.monotonic() - looked, _LONGEST_TICK)
            looked = time.monotonic()
            if waited >= self._timeout:
                self._silent.update(self._at_fault(missing))
            elif waited >= warning_delay(self._timeout) and not self._warned:
                self._warn(self._at_fault(missing), waited)
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)

    def _at_fault(self, missing: list[int]) -> list[int]:
        """A rank that has come may be waiting for one that has not, or for one that is frozen."""
        found = self._control.statuses()
        frozen = [rank for rank in self.view if state_of(found[rank]) == "silent"]
        return [rank for rank in missing if rank not in self._views] or frozen or missing

    def _warn(self, missing: list[int], waited: float) -> None:
        if self._rank == min(set(self.view).difference(missing)):
            warn_of_wait(f"shrink has waited {waited:.3g} s for {name_ranks(missing)}")
        self._warned = True

    def _say(self, message: dict[str, Any]) -> None:
        text = json.dumps(message)
        self._control.post(text.encode())
        self._take(self._rank, json.loads(text))

    def _say_view(self) -> None:
        message = {"view": self.view, "dead": sorted(self._dead), "silent": sorted(self._silent)}
        if message != self._said:
            self._said = message
            self._say(message)

    def _take(self, author: int, message: dict[str, Any]) -> None:
        match message:
            case {"value": value}:
                self._values[author].append(value)
            case {"view": view, "dead": dead, "silent": silent}:
                if self._views.get(author) != tuple(view):
                    self._views[author], self._values[author] = tuple(view), []
                self._dead.update(dead)
                self._suspects[author] = silent
            case {"decision": members}:
                self._decisions[author] = tuple(members)

    def _follow_decisions(self) -> None:
        if any(self._rank not in members for members in self._decisions.values()):
            raise self._dropped()
        if self.decision is None and (deciders := self._decisions.keys() & set(self.view)):
            self.decision = self._decisions[min(deciders)]
            raise ViewChanged

    def _note_endings(self, endings: Mapping[int, str]) -> None:
        # A reset alone is no proof: it is also what a rank hears after a partition has healed.
        self._dead.update(rank for rank, how in endings.items() if how == "closed")
        for rank in self._probe.refusals(endings.keys() - self._dead - self._refusing):
            (self._dead if endings.get(rank) == "reset" else self._refusing).add(rank)

    def _review(self) -> None:
        confirmed = set(filter(self._has_confirmed, self.view))  # These may close when they like.
        out = (self._dead | self._silent | self._refusing) - confirmed
        before, self.view = self.view, tuple(rank for rank in self.view if rank not in out)
        if self._rank in out:
            raise self._dropped()
        if len(unproved := self.unproved - confirmed) >= len(self.view):
            self.has_given_up = True
            raise PeerLostError(
                f"shrink cannot drop {name_ranks(unproved)}: that takes a proof of death, or a "
                f"majority, which {name_ranks(self.view)} alone cannot be. The others are frozen, "
                f"are cut off, or have not called shrink within its timeout of {self._timeout:g} s",
                unproved,
            )
        if len(self.view) < self._rivals:
            self.has_given_up = True
            raise PeerLostError(
                f"shrink cannot go on with only {name_ranks(self.view)}: the {self._rivals} ranks "
                "that were dropped earlier for silence are now a majority, and may do so elsewhere",
                out,
            )
        if self.decision is None:
            self._say_view()
            if self.view != before:
                raise ViewChanged

    def _dropped(self) -> PeerLostError:
        rank, self.has_given_up = self._rank, True
        return PeerLostError(
            f"the others have shrunk the communicator without rank {rank}, this one, "
            "which was silent or did not call shrink in time",
            [rank],
        )


def turn_away(comm: _native.Communicator) -> None:
    """Tell a rank that shrinks this communicator that it has been left behind."""
    _native.ControlPlane(comm).post(json.dumps({"decision": ()}).encode())
