"""Every rank keeps a connection to rank 0, which relays values and decides why start-up fails.

    value    to rank 0     A rank's part in an exchange. `values` answers with all of them.
    who      to rank 0     Whom does start-up wait for? `absent` answers, after a roll call.
    roll     from rank 0   Any rank that is in a wait answers `here`. A stopped one cannot.
    verdict  both ways     A rank's reason to give up; then rank 0's choice of one, for all.

A rank that gives up closes nothing until it has had the verdict. So a connection that ends without
one shows a rank that has died, and never one that gave up after another.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from socket import socket
from typing import Any

from plait import _native
from plait.bootstrap import schema
from plait.bootstrap.deadline import TICK, Deadline
from plait.bootstrap.rendezvous import verdicts
from plait.bootstrap.rendezvous.framing import Frame, FramedConnection, encode, with_news
from plait.bootstrap.rendezvous.verdicts import Verdict
from plait.bootstrap.schema import LONGEST_VALUE
from plait.errors import MismatchError, PeerLostError, StallError

# How long a rank has to answer a roll call. One that fails to is named, but never counts as lost.
_ROLL_SECONDS = 1.0
# How long rank 0 has to answer, which may take a roll call.
_GRACE_SECONDS = 2.5


class StarRendezvous(ABC):
    """A rendezvous that also watches over every other wait of its deadline."""

    host: str
    secret: bytes

    def __init__(self, rank: int, size: int, deadline: Deadline, silence: float) -> None:
        self.rank = rank
        self.size = size
        self.deadline = deadline
        self.verdict: Verdict | None = None
        self._silence = silence

    @abstractmethod
    def exchange(self, value: object) -> list[Any]: ...

    @abstractmethod
    def settle(self, error: BaseException) -> Verdict:
        """Tell the others that this rank gives up, and return the reason that all will give."""

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            verdict = self.settle(error)
            # Only these can blame a rank that was itself waiting for another.
            if isinstance(error, PeerLostError | StallError) and verdict is not error:
                raise verdict from None
            raise


class RendezvousServer(StarRendezvous):
    """Rank 0."""

    def __init__(self, size: int, deadline: Deadline, silence: float) -> None:
        super().__init__(0, size, deadline, silence)
        self.missing = set(range(1, size))
        self.framed_connections: list[FramedConnection] = []
        self._values: dict[int, object] = {}
        self._reports: dict[int, Verdict] = {}
        self._askers: set[FramedConnection] = set()
        self._called: dict[int, float] = {}  # When, for those that have not answered the roll.
        deadline.check, deadline.find_absent = self._check, self._find_absent

    def add(
        self,
        rank: int,
        size: int,
        connection: socket,
        key: bytes,
        session: _native.Tls | None = None,
    ) -> None:
        self.framed_connections.append(
            framed := FramedConnection(rank, connection, key, LONGEST_VALUE, self._silence, session)
        )
        if self.verdict:
            framed.send(encode("verdict", verdicts.spell(self.verdict)))
        elif size != self.size:
            problem = f"rank {rank} has a world size of {size}, and others of {self.size}"
            self.settle(MismatchError(problem, [rank]))
        elif rank not in self.missing:
            self.settle(MismatchError(f"two processes claim to be rank {rank}", [rank]))
        self.missing.discard(rank)

    def refuse(self, rank: int, error: MismatchError) -> None:
        """For a member to which no frame may be sent. It knows the reason already."""
        self.settle(error)
        self.missing.discard(rank)

    def exchange(self, value: object) -> list[Any]:
        self._values[0] = value
        self._check()
        while len(self._values) < self.size:
            self.deadline.attend(self._without_value())
            if len(self._values) < self.size:
                self._listen(TICK)
        if self.verdict:
            raise self.verdict
        values = [self._values.pop(rank) for rank in range(self.size)]
        self._tell_all(encode("values", values))
        while slow := [framed.peer for framed in self.framed_connections if not framed.is_flushed]:
            self.deadline.attend(slow)
            self._listen(TICK)
        return values

    def settle(self, error: BaseException) -> Verdict:
        if not self.verdict:
            self._reports[0] = verdicts.of(error, 0)
            self._listen(0)
        assert self.verdict
        return self.verdict

    def _check(self) -> None:
        self._listen(0)
        if self._askers:
            self._find_absent()
        if self.verdict:
            raise self.verdict

    def _find_absent(self) -> list[int]:
        for framed in self.framed_connections:
            if framed.peer not in self._called:
                self._called[framed.peer] = time.monotonic()
                framed.send(encode("roll"))
        while self._called and time.monotonic() < max(self._called.values()) + _ROLL_SECONDS:
            self._listen(TICK)
            if self.verdict:
                raise self.verdict
        absent = sorted(self.missing | set(self._called))
        if not absent and self._values:
            absent = self._without_value()
        while self._askers:
            self._askers.pop().send(encode("absent", absent))
        return absent

    def _without_value(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self._values]

    def _listen(self, seconds: float) -> None:
        if self.verdict:
            return
        for framed in with_news(self.framed_connections, seconds):
            framed.flush()
            try:
                while (message := framed.receive()) is not None:
                    self._hear(framed, message)
            except MismatchError as error:
                self._reports.setdefault(framed.peer, error)
            if framed.loss:
                self._reports.setdefault(framed.peer, framed.loss)
        if self._reports:
            self.verdict = min(self._reports.values(), key=self._is_hearsay)
            self._tell_all(encode("verdict", verdicts.spell(self.verdict)))

    def _is_hearsay(self, report: Verdict) -> bool:
        """Whether it blames a rank that has itself blamed another."""
        return any(rank not in self._reports.get(rank, report).ranks for rank in report.ranks)

    def _hear(self, framed: FramedConnection, message: list[object]) -> None:
        match message:
            case ["value", value] if framed.peer not in self._values:
                self._values[framed.peer] = value
            case ["who", None]:
                self._askers.add(framed)
            case ["here", None]:
                self._called.pop(framed.peer, None)
            case ["verdict", body]:
                self._reports.setdefault(framed.peer, verdicts.read(body, framed.peer))
            case _:
                raise schema.malformed(framed.peer)

    def _tell_all(self, frame: Frame) -> None:
        for framed in self.framed_connections:
            framed.send(frame)


class RendezvousClient(StarRendezvous):
    """Any other rank."""

    def __init__(
        self,
        rank: int,
        size: int,
        connection: socket,
        key: bytes,
        deadline: Deadline,
        silence: float,
        session: _native.Tls | None = None,
    ) -> None:
        super().__init__(rank, size, deadline, silence)
        self._framed = FramedConnection(0, connection, key, LONGEST_VALUE * size, silence, session)
        self._answer: list[Any] = []
        self._absent: list[int] = []
        self._asked: float | None = None  # When, until rank 0 has answered.
        deadline.check, deadline.find_absent = self._check, self._find_absent

    def exchange(self, value: object) -> list[Any]:
        self._framed.send(encode("value", value))
        try:
            while not self._answer:
                self.deadline.attend([0])
                self._listen(0 if self._answer else self.deadline.nap())
        except StallError:
            if not self._answer:  # Else the others go on, and so must this rank.
                raise
        answer, self._answer = self._answer, []
        return answer

    def settle(self, error: BaseException) -> Verdict:
        report = verdicts.of(error, self.rank)
        if not self.verdict:
            self._framed.send(encode("verdict", verdicts.spell(report)))
        end = (self._asked or time.monotonic()) + _GRACE_SECONDS
        while not self.verdict and isinstance(error, Exception) and time.monotonic() < end:
            self._listen(max(end - time.monotonic(), 0))
        self.verdict = self.verdict or report
        return self.verdict

    def _check(self) -> None:
        self._listen(0)
        # After its last answer, rank 0 is free to leave.
        if self.verdict and not self._answer:
            raise self.verdict

    def _find_absent(self) -> list[int]:
        if self._asked is None:
            self._asked = time.monotonic()
            self._framed.send(encode("who"))
        while self._asked and not self._answer:
            if (left := self._asked + _GRACE_SECONDS - time.monotonic()) < 0:
                return [0]
            self._listen(left)
            self._check()
        return self._absent

    def _listen(self, seconds: float) -> None:
        if self.verdict or not with_news([self._framed], seconds):
            return
        self._framed.flush()
        try:
            while not self.verdict and (message := self._framed.receive()) is not None:
                self._hear(message)
        except MismatchError as error:
            self.verdict = error
        self.verdict = self.verdict or self._framed.loss

    def _hear(self, message: list[object]) -> None:
        match message:
            case ["values", list(values)] if len(values) == self.size and not self._answer:
                self._answer = values
            case ["roll", None]:
                self._framed.send(encode("here"))
            case ["absent", ranks] if schema.are_ranks(ranks, self.size):
                self._absent, self._asked = ranks, None
            case ["verdict", body]:
                self.verdict = verdicts.read(body, 0)
            case _:
                raise schema.malformed(0)
