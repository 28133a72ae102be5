"""Ranks that have a store learn from it where rank 0 listens, and then form a star.

A store cannot tell a dead rank from a late one, and a connection can. So the store carries only
tickets from the ranks, and rank 0's answers, which are invitations.

Anyone may be able to read and write the store, so it holds no secret, and nothing in it is trusted.
An invitation's digest is the label under which a caller proves itself, so an altered one admits
nobody. Rank 0 listens on Unix sockets alone until a ticket has proved that a member needs a port.

A store may outlive its ranks, as torchrun's does, and some of them may have died before they wrote
to it, so ranks cannot count start-ups. Instead a ticket is random, and rank 0 answers each. That
needs `check`. With a store that has none, start-ups are counted, and tickets go under fresh keys.
"""

import errno
import json
import os
import socket
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from plait.bootstrap import addresses, root_address, schema, sockets
from plait.bootstrap.addresses import LOOPBACK
from plait.bootstrap.auth.challenge import Authenticator, Member, label_of
from plait.bootstrap.auth.credentials import METHODS
from plait.bootstrap.deadline import TICK, Deadline
from plait.bootstrap.exit_stack import Holdings
from plait.bootstrap.macs import mac
from plait.bootstrap.rendezvous import server, verdicts
from plait.bootstrap.rendezvous.client import Caller, OtherJobError, unix_doors
from plait.bootstrap.rendezvous.star import Hub, Spoke, Star
from plait.bootstrap.rendezvous.store import Errand, Store
from plait.bootstrap.rendezvous.verdicts import Verdict
from plait.errors import MismatchError, PeerLostError, PlaitError, StallError
from plait.settings import Settings
from plait.topology import interfaces

# For a call to a store that has no reason to block.
_CALL_SECONDS = 1.0
# A stranger, or a rank of another job, may have overwritten a ticket that is unanswered this long.
_REPOST_SECONDS = 1.0

_STALE = (
    "Or the store holds an earlier start-up: one without `check` must be new to the job, and "
    "unless it has `add`, be the same object in every init"
)


class _Invitation(NamedTuple):
    name: str  # Of this start-up, and of rank 0's Unix socket.
    network: str
    is_confined: bool
    port: int = 0
    offered: Collection[str] = ()

    def label(self) -> bytes:
        return label_of(json.dumps(self))

    def request(self, rank: int) -> bytes:
        """What a rank proves in order to be given a port."""
        return f"port for rank {rank} of {self.name}".encode()


def meet_through(
    store: Store,
    host: str,
    member: Member,
    settings: Settings,
    deadline: Deadline,
    stack: ExitStack,
) -> Star:
    """`host` is one that every rank reaches, if any is known."""
    known = _resolve(host)
    outside = addresses.first_outside(known)
    star: Star
    if member.rank:
        star, found = _Guest(store, member, settings, deadline).join(stack)
        outside = outside or found
    else:
        star = hub = Hub(member.size, deadline, settings.heartbeat_timeout)
        _Reception(hub, store, member, settings, outside).run(stack)
    with star.sharing_failures():
        star.host = server.agree_on_host(star, outside or (known[0] if known else LOOPBACK))
    return star


class _Reception:
    """Rank 0's side. Its errands answer tickets while its own thread admits callers."""

    def __init__(
        self, hub: Hub, store: Store, member: Member, settings: Settings, outside: str | None
    ) -> None:
        self._hub = hub
        self._store = store
        self._member = member
        self._settings = settings
        self._outside = outside
        # A group may only happen to have the launcher's size. Its owner can then open it.
        is_confined = member.is_confined and not (settings.token or settings.trust_network)
        self._invitation = _Invitation(os.urandom(16).hex(), _network(), is_confined)
        self._labels = {self._invitation.label()}
        self._authenticator = Authenticator(member, self._labels, self._invitation.name)
        self._listeners: list[socket.socket] = []
        self._doors = Holdings()
        self._answered: set[str] = set()
        self._errands: list[Errand[None]] = []
        self._unread: list[int] = []  # Without `check`: ranks whose tickets no errand has taken on.
        self._lock = threading.Lock()  # For the port, the doors and `_unread`.
        self._has_closed = False

    def run(self, stack: ExitStack) -> None:
        hub, name = self._hub, self._invitation.name
        with self._doors:
            self._listeners += server.listen_near(name, self._settings, self._doors)
            self._errands.append(Errand(self._store, 0, self._answer_tickets))
            try:
                server.admit_all(hub, self._listeners, self._authenticator, stack, self._look_out)
            except BaseException:
                self._dismiss(TICK)
                if hub.verdict and hub.missing:  # For those that come to a closed door.
                    entry = (f"verdict/{name}", verdicts.spell(hub.verdict))
                    Errand(self._store, 0, lambda last: last.set(*entry)).ends_within(_CALL_SECONDS)
                raise
            self._dismiss(_CALL_SECONDS)
        if self._answered:
            tidying = Errand(self._store, 0, self._tidy)
            tidying.ends_within(_CALL_SECONDS)
            tidying.dismiss(0)

    def _dismiss(self, seconds: float) -> None:
        with self._lock:
            self._has_closed = True
        for errand in self._errands:
            errand.dismiss(0)
        self._errands[0].dismiss(seconds)

    def _look_out(self) -> None:
        for errand in self._errands:
            errand.check()
        # Without `check`, a missing rank's ticket hides those after it, who should hear of it too.
        while self._hub.deadline.is_overdue() and (rank := self._next_unread()):
            if rank in self._hub.missing:
                self._errands.append(Errand(self._store, 0, partial(self._answer_in_turn, rank)))

    def _next_unread(self) -> int | None:
        with self._lock:
            return self._unread.pop() if self._unread else None

    def _answer_tickets(self, errand: Errand[None]) -> None:
        if not errand.can_check():
            errand.set(f"invitation/{errand.count_use()}", self._invitation)
            self._unread = list(reversed(range(1, self._hub.size)))
            while rank := self._next_unread():
                self._answer_in_turn(rank, errand)
            return
        while True:
            for rank in sorted(self._hub.missing.copy()):
                ticket = None
                with suppress(MismatchError):  # It may be left over from anything.
                    ticket = errand.has(key := f"ticket/{rank}") and errand.get(key, rank)
                match ticket:
                    # The ticket of a rank that has come meanwhile may be for its next start-up.
                    case [nonce, proof] if (
                        schema.is_name(nonce)
                        and nonce not in self._answered
                        and rank in self._hub.missing
                    ):
                        self._answered.add(nonce)
                        errand.set(f"answer/{nonce}", self._answer(rank, proof))
            errand.rest()

    def _answer_in_turn(self, rank: int, errand: Errand[None]) -> None:
        for turn in range(len(METHODS)):
            key = f"{self._invitation.name}/{rank}/{turn}"
            if not (proof := errand.get(f"ticket/{key}", rank)):  # It needs no port.
                return
            errand.set(f"answer/{key}", answer := self._answer(rank, proof))
            match proof:
                case ["none", _]:  # Its last, so the next rank must not wait behind it.
                    return
            if answer.port:
                return

    def _answer(self, rank: int, proof: object) -> _Invitation:
        match proof:
            case [str(method), str(text)] if not (
                self._invitation.is_confined or self._invitation.port
            ):
                request = self._invitation.request(rank)
                if self._member.credentials.verify(request, method, text) is None:
                    self._authenticator.note_refusal(rank)
                else:
                    self._open_port()
        return self._invitation

    def _open_port(self) -> None:
        towards = [sockets.address_towards(self._outside)] if self._outside else []
        offered = addresses.offer(self._settings.interface or towards)
        with self._lock:
            if not (self._has_closed or self._invitation.port):
                listener = self._doors.enter_context(root_address.reserve())
                listener.listen(socket.SOMAXCONN)
                opened = self._invitation._replace(port=listener.getsockname()[1], offered=offered)
                self._labels.add(opened.label())
                self._listeners.append(listener)
                self._invitation = opened

    def _tidy(self, errand: Errand[None]) -> None:
        """No rank writes its next ticket until rank 0 has let it finish this start-up."""
        for rank in range(1, self._hub.size):
            errand.delete(f"ticket/{rank}")
        for nonce in list(self._answered):
            errand.delete(f"answer/{nonce}")


class _Guest:
    """Any other rank's side."""

    def __init__(
        self, store: Store, member: Member, settings: Settings, deadline: Deadline
    ) -> None:
        self._store = store
        self._member = member
        self._settings = settings
        self._deadline = deadline
        self._can_check = True
        self._invitation: _Invitation | None = None

    def join(self, stack: ExitStack) -> tuple[Spoke, str | None]:
        """Also returns an address of rank 0's, if that is on another network."""
        try:
            errand = Errand(self._store, self._member.rank, self._fetch)
            invitation, is_near = errand.result(self._deadline, " to answer through the store")
            hosts = [] if is_near else addresses.choose(list(invitation.offered))
            where = f"port {invitation.port} of {' or '.join(invitation.offered) or 'no address'}"
            caller = Caller(
                self._member,
                invitation.label(),
                self._settings,
                self._deadline,
                "its socket" if is_near else where,
            )
            with Holdings() as folders:
                doors = unix_doors(invitation.name, self._settings, folders)
                doors += [(host, invitation.port) for host in hosts]
                spoke = caller.call(lambda: doors, stack, is_open=True)
        except (PeerLostError, StallError) as error:
            if not self._can_check:
                error.args = (f"{error}. {_STALE}",)
            raise self._last_word() or error from None
        except OtherJobError as error:
            raise PlaitError(f"rank {self._member.rank} cannot use this store: {error}") from None
        except OSError as error:
            if sockets.lacks_descriptors(error):
                raise
            raise PlaitError(f"rank {self._member.rank} cannot call rank 0: {error}") from None
        return spoke, addresses.first_outside([caller.host, *hosts])

    def _fetch(self, errand: Errand[Any]) -> tuple[_Invitation, bool]:
        """An invitation that this rank can follow, and whether that leads to a Unix socket."""
        rank, credentials = self._member.rank, self._member.credentials
        self._can_check = errand.can_check()
        if self._can_check:
            first = self._ask(errand, None)
        else:
            first = _read_invitation(errand.get(f"invitation/{errand.count_use()}", 0))
        self._invitation = first
        keys = (f"{first.name}/{rank}/{turn}" for turn in count())
        if (is_near := self._is_near(first)) or first.port:
            if not self._can_check:
                errand.set(f"ticket/{next(keys)}", [])
            return first, is_near
        if first.is_confined:
            raise PlaitError(
                f"rank {rank} is not on the host where the launcher of rank 0 has put all ranks. "
                "Give every rank the same PLAIT_TOKEN, or give containers one network or one "
                "PLAIT_SOCKET_DIR"
            )
        for proof in credentials.prove(first.request(rank)):
            if self._can_check:
                answer = self._ask(errand, [proof.method, proof.text])
            else:
                errand.set(f"ticket/{(key := next(keys))}", [proof.method, proof.text])
                answer = _read_invitation(errand.get(f"answer/{key}", 0))
            if answer.port:
                return answer, False
        raise credentials.refusal([rank])

    def _ask(self, errand: Errand[Any], proof: list[str] | None) -> _Invitation:
        nonce = os.urandom(16).hex()
        while True:
            errand.set(f"ticket/{self._member.rank}", [nonce, proof])
            end = time.monotonic() + _REPOST_SECONDS
            while time.monotonic() < end:
                if errand.has(f"answer/{nonce}"):
                    return _read_invitation(errand.get(f"answer/{nonce}", 0))
                errand.rest()
            if self._invitation and errand.has(f"verdict/{self._invitation.name}"):
                raise sockets.lost(0)

    def _is_near(self, invitation: _Invitation) -> bool:
        folder = self._settings.socket_dir
        is_in_folder = bool(folder) and os.path.exists(f"{folder}/plait-{invitation.name}")
        return is_in_folder or invitation.network == _network() or _listens_here(invitation.name)

    def _last_word(self) -> Verdict | None:
        """Why rank 0 has given up, unless it has died."""
        if not self._invitation:
            return None
        key = f"verdict/{self._invitation.name}"

        def read(errand: Errand[Any]) -> Verdict | None:
            if self._can_check and not errand.has(key):
                return None
            return verdicts.read(errand.get(key, 0), 0)

        with suppress(PlaitError):
            return Errand(self._store, self._member.rank, read).result(Deadline(_CALL_SECONDS), "")
        return None


def _read_invitation(value: object) -> _Invitation:
    match value:
        case [str(name), str(network), bool(is_confined), int(port), list(offered)] if (
            schema.is_name(name)
            and schema.is_port(port)
            and all(map(addresses.is_address, offered))
        ):
            return _Invitation(name, network, is_confined, port, offered)
    raise schema.malformed(0)


def _network() -> str:
    """With its addresses, since machines restored from one snapshot have the same identity."""
    facts = [addresses.network(), *sorted(each.address for each in interfaces.find_all())]
    return mac(b"", b"network", *map(os.fsencode, facts))[:8].hex()


def _listens_here(name: str) -> bool:
    """A host's addresses change whenever a container starts on it, and with them `_network`."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(f"\0plait-{name}") in (0, errno.EAGAIN)


def _resolve(host: str) -> list[str]:
    """The ranks have a store, so they need not fail for a name that leads nowhere."""
    with suppress(OSError, UnicodeError):
        return [a for a in addresses.resolve(host) if addresses.has_route(a)] if host else []
    return []
