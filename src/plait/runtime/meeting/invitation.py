"""Ranks that have a store learn from it where rank 0 listens, and then form a star.

A store cannot tell a dead rank from a late one, and a connection can. So the store carries only a
ticket from each rank, which says what network it is on, and rank 0's invitation.

A store may outlive its ranks, as torchrun's does, and some of them may have died before they wrote
to it, so ranks cannot count start-ups. Instead a ticket is random, and rank 0 answers each. That
needs `check`; with a store that has none, each process counts.
"""

import os
import socket
import threading
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from plait.errors import MismatchError, PeerLostError, PlaitError, StallError, name_ranks
from plait.runtime import locality, shapes, sockets
from plait.runtime.deadline import TICK, Deadline
from plait.runtime.holdings import Holdings
from plait.runtime.meeting import addresses, arrival, venue, verdicts
from plait.runtime.meeting.addresses import LOOPBACK
from plait.runtime.meeting.admission import Membership
from plait.runtime.meeting.arrival import Caller, Door
from plait.runtime.meeting.star import Hub, Spoke, Star
from plait.runtime.meeting.store import Errand, Store, can_check
from plait.runtime.meeting.verdicts import Verdict
from plait.runtime.proofs import mac
from plait.runtime.settings import Settings
from plait.topology import interfaces

# For a call to a store that has no reason to block.
_CALL_SECONDS = 1.0

_STALE = (
    "Or the store holds an earlier start-up: one without `check` must be new to the job, and then "
    "be the same object in every init"
)

# By store and rank. Holding on to the store keeps its id from being reused.
_uses: dict[tuple[int, int], tuple[Store, int]] = {}


class _Invitation(NamedTuple):
    name: str  # Of this start-up, and of rank 0's Unix socket.
    seed: str
    network: str
    port: int = 0
    offered: Collection[str] = ()

    def membership(self) -> Membership:
        """Without the token, so that ranks whose tokens differ can all be told so."""
        return Membership("", self.seed)


def meet_through(
    store: Store,
    host: str,
    rank: int,
    size: int,
    settings: Settings,
    deadline: Deadline,
    stack: ExitStack,
) -> Star:
    """`host` is one that every rank reaches, if any is known."""
    known = _resolve(host)
    outside = addresses.first_outside(known)
    if rank:
        star, invitation, found = _follow(store, rank, size, settings, deadline, stack)
        outside = outside or found
    else:
        star = hub = Hub(size, deadline, settings.heartbeat_timeout)
        invitation = _Reception(hub, store, settings, outside).run(stack)
    star.secret = Membership(settings.token).secret(invitation.seed.encode())
    with star.sharing_failures():
        star.host = _introduce(star, outside or (known[0] if known else LOOPBACK))
    return star


class _Reception:
    """Rank 0's side. Only an abstract socket listens, unless a rank is on another network."""

    def __init__(self, hub: Hub, store: Store, settings: Settings, outside: str | None) -> None:
        self._hub = hub
        self._store = store
        self._settings = settings
        self._outside = outside
        self._invitation = _Invitation(os.urandom(16).hex(), os.urandom(16).hex(), _network())
        self._listeners: list[socket.socket] = []
        self._doors = Holdings()
        self._answered: set[str] = set()
        self._port: socket.socket | None = None
        self._wanted_outward, self._open_outward = threading.Event(), threading.Event()

    def run(self, stack: ExitStack) -> _Invitation:
        hub, invitation = self._hub, self._invitation
        with self._doors:
            self._listeners.append(locality.listen(f"\0plait-{invitation.name}", self._doors))
            if can_check(self._store):
                errand = Errand(self._store, 0, self._answer_tickets)
            else:
                self._reserve_port()
                errand = Errand(self._store, 0, partial(self._post, _count_use(self._store, 0)))
            try:
                look_out = partial(self._look_out, errand)
                arrival.admit_all(hub, self._listeners, invitation.membership(), stack, look_out)
            except BaseException:
                errand.dismiss(TICK)
                if hub.verdict and hub.missing:  # For those that come to a closed door.
                    entry = (f"verdict/{invitation.name}", verdicts.spell(hub.verdict))
                    Errand(self._store, 0, lambda last: last.set(*entry)).ends_within(_CALL_SECONDS)
                raise
            errand.dismiss(_CALL_SECONDS)
        if self._answered:
            tidying = Errand(self._store, 0, self._tidy)
            tidying.ends_within(_CALL_SECONDS)
            tidying.dismiss(0)
        return invitation

    def _look_out(self, errand: Errand[None]) -> None:
        errand.check()
        # Without `check`, a missing rank's ticket hides those after it, who should hear of it too.
        in_doubt = not can_check(self._store) and self._hub.deadline.is_overdue()
        if (in_doubt or self._wanted_outward.is_set()) and not self._open_outward.is_set():
            self._listeners.append(port := self._reserve_port())
            port.listen(socket.SOMAXCONN)
            if folder := self._settings.socket_dir:
                name = f"plait-{self._invitation.name}"
                self._listeners.append(locality.listen_in(folder, name, 0, self._doors))
            self._open_outward.set()

    def _reserve_port(self) -> socket.socket:
        if not self._port:
            self._port = self._doors.enter_context(venue.reserve())
            towards = [sockets.address_towards(self._outside)] if self._outside else []
            offered = addresses.offer(self._settings.interface or towards)
            port = self._port.getsockname()[1]
            self._invitation = self._invitation._replace(port=port, offered=offered)
        return self._port

    def _answer_tickets(self, errand: Errand[None]) -> None:
        while True:
            for rank in sorted(self._hub.missing):
                ticket = None
                with suppress(MismatchError):  # It may be left over from anything.
                    ticket = errand.has(key := f"ticket/{rank}") and errand.get(key, rank)
                match ticket:
                    # The ticket of a rank that has come meanwhile may be for its next start-up.
                    case [nonce, network] if shapes.is_name(nonce) and rank in self._hub.missing:
                        if network != self._invitation.network and not self._open_outward.is_set():
                            self._wanted_outward.set()
                        elif nonce not in self._answered:
                            errand.set(f"answer/{nonce}", self._invitation)
                            self._answered.add(nonce)
            errand.rest()

    def _tidy(self, errand: Errand[None]) -> None:
        """No rank writes its next ticket until rank 0 has let it finish this start-up."""
        for rank in range(1, self._hub.size):
            errand.delete(f"ticket/{rank}")
        for nonce in list(self._answered):
            errand.delete(f"answer/{nonce}")

    def _post(self, use: int, errand: Errand[None]) -> None:
        invitation = self._invitation
        errand.set(f"invitation/{use}", invitation)
        for rank in range(1, self._hub.size):
            if errand.get(f"ticket/{invitation.name}/{rank}", rank) != invitation.network:
                self._wanted_outward.set()
                return


def _follow(
    store: Store, rank: int, size: int, settings: Settings, deadline: Deadline, stack: ExitStack
) -> tuple[Star, _Invitation, str | None]:
    """Also returns an address of rank 0's, if that is on another network."""
    network = _network()
    fetch = partial(_fetch, rank, network, None if can_check(store) else _count_use(store, rank))
    invitation = Errand(store, rank, fetch).result(deadline, " to answer through the store")
    far = invitation.network != network
    hosts = addresses.choose(list(invitation.offered)) if far else []
    doors: list[Door] = [f"\0plait-{invitation.name}"]
    if far and settings.socket_dir:
        with suppress(OSError):
            doors.append(
                f"{locality.open_folder(settings.socket_dir, stack)}/plait-{invitation.name}"
            )
    doors += [(host, invitation.port) for host in hosts]
    where = f"port {invitation.port} of {' or '.join(invitation.offered) or 'no address'}"
    caller = Caller(invitation.membership(), rank, size, deadline, where if far else "its socket")
    try:
        connection, _ = caller.call(lambda: doors, stack, is_open=can_check(store) or not far)
    except (PeerLostError, StallError) as error:
        if not can_check(store):
            error.args = (f"{error}. {_STALE}",)
        raise _last_word(store, rank, invitation) or error from None
    except OSError as error:
        raise PlaitError(f"rank {rank} cannot call rank 0: {error}") from None
    star = Spoke(rank, size, connection, deadline, settings.heartbeat_timeout)
    return star, invitation, addresses.first_outside([caller.host, *hosts])


def _fetch(rank: int, network: str, use: int | None, errand: Errand[Any]) -> _Invitation:
    key = f"invitation/{use}"
    if use is None:
        errand.set(f"ticket/{rank}", [nonce := os.urandom(16).hex(), network])
        while not errand.has(key := f"answer/{nonce}"):
            errand.rest()
    match errand.get(key, 0):
        case [name, seed, str(theirs), port, list(offered)] if (
            shapes.is_name(name)
            and shapes.is_name(seed)
            and shapes.is_port(port)
            and all(map(addresses.is_address, offered))
        ):
            if use is not None:
                errand.set(f"ticket/{name}/{rank}", network)
            return _Invitation(name, seed, theirs, port, offered)
    raise shapes.malformed(0)


def _last_word(store: Store, rank: int, invitation: _Invitation) -> Verdict | None:
    """Why rank 0 has given up, unless it has died."""

    def read(errand: Errand[Any]) -> Verdict | None:
        key = f"verdict/{invitation.name}"
        if can_check(store) and not errand.has(key):
            return None
        return verdicts.read(errand.get(key, 0), 0)

    with suppress(PlaitError):
        return Errand(store, rank, read).result(Deadline(_CALL_SECONDS), "")
    return None


def _introduce(star: Star, host: str) -> str:
    """Checks that all have one secret, and returns the host to use in place of loopback."""
    ranks = range(star.size)
    proofs = [mac(star.secret, b"plait member", b"%d" % rank).hex() for rank in ranks]
    cards = star.exchange([proofs[star.rank], host])
    shapes.check(cards, lambda card: isinstance(card, list) and len(card) == 2)
    if others := [rank for rank in ranks if cards[rank][0] != proofs[rank]]:
        alike = [rank for rank in ranks if cards[rank][0] == proofs[rank]]
        fewer = min(others, alike, key=len)
        raise MismatchError(
            f"the PLAIT_TOKEN of rank {star.rank} differs from that of {name_ranks(others)}. "
            "Every rank must have the same, or none",
            others + alike if len(others) == len(alike) else fewer,
        )
    return addresses.first_outside([host, *(card[1] for card in cards)]) or host


def _count_use(store: Store, rank: int) -> int:
    count = _uses.get((id(store), rank), (store, 0))[1] + 1
    _uses[id(store), rank] = (store, count)
    return count


def _network() -> str:
    """With its addresses, since machines restored from one snapshot have the same identity."""
    facts = [addresses.network(), *sorted(each.address for each in interfaces.find_all())]
    return mac(b"", b"plait network", *map(os.fsencode, facts))[:8].hex()


def _resolve(host: str) -> list[str]:
    """The ranks have a store, so they need not fail for a name that leads nowhere."""
    with suppress(OSError, UnicodeError):
        return [a for a in addresses.resolve(host) if addresses.has_route(a)] if host else []
    return []
