"""Ranks meet through a store of keys and values, which may serve any number of start-ups."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from plait.errors import MismatchError, PlaitError, name_ranks
from plait.runtime import sockets
from plait.runtime.meeting import addresses
from plait.runtime.meeting.addresses import LOOPBACK
from plait.runtime.meeting.admission import SEED_BYTES, Membership
from plait.runtime.sockets import Deadline


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> Any: ...


class StoreRendezvous:
    """Each start-up is a meeting with keys of its own.

    A store may outlive its ranks, as torchrun's does, and some of them may have died before they
    wrote to it, so ranks cannot count meetings. Instead each posts a random ticket, and rank 0
    answers every ticket with its invitation. That needs `check`; with a store that has none, each
    process counts.

    `host` is one that every rank reaches, if any is known.
    """

    _uses: dict[tuple[int, int], tuple[Store, int]] = {}  # noqa: RUF012

    def __init__(
        self,
        store: Store,
        host: str,
        membership: Membership,
        rank: int,
        size: int,
        deadline: Deadline,
    ) -> None:
        self._store = store
        self._check: Callable[[list[str]], bool] | None = getattr(store, "check", None)
        self._rank = rank
        self._size = size
        self._deadline = deadline
        self._round = 0
        known = _resolve(host)
        outside = addresses.first_outside(known)
        self._invitation = None if rank else _invitation(with_addresses=not outside)
        match self._share_invitation():
            case [str(meeting), str(seed), str(network), list(offered)]:
                self._meeting, self.secret = meeting, membership.secret(ascii(seed).encode())
            case _:
                raise sockets.malformed(0)
        if not all(map(addresses.is_address, offered)):
            raise sockets.malformed(0)
        if not outside and network != addresses.network():
            outside = addresses.first_outside(addresses.choose(offered))
        self.host = self._introduce(outside or (known[0] if known else LOOPBACK))

    def _share_invitation(self) -> object:
        if self._check:
            if not self._rank:
                return self._invitation
            ticket = os.urandom(8).hex()
            self._set(f"plait/ticket/{self._rank}", ticket)
            return self._collect([f"plait/answer/{ticket}"])[0]
        # Holding on to the store keeps its id from being reused.
        uses = self._uses.get((id(self._store), self._rank), (self._store, 0))[1] + 1
        self._uses[id(self._store), self._rank] = (self._store, uses)
        if not self._rank:
            self._set(f"plait/invitation/{uses}", self._invitation)
        return self._get(f"plait/invitation/{uses}", 0)

    def _introduce(self, host: str) -> str:
        """Checks that all have one secret, and returns the host to use in place of loopback."""
        proofs = [
            sockets.mac(self.secret, b"plait member", b"%d" % r).hex() for r in range(self._size)
        ]
        cards = self.exchange([proofs[self._rank], host])
        for rank, card in enumerate(cards):
            if not isinstance(card, list) or len(card) != 2:
                raise sockets.malformed(rank)
        if others := [rank for rank, card in enumerate(cards) if card[0] != proofs[rank]]:
            alike = [rank for rank in range(self._size) if cards[rank][0] == proofs[rank]]
            fewer = min(others, alike, key=len)
            raise MismatchError(
                f"the PLAIT_TOKEN of rank {self._rank} differs from that of {name_ranks(others)}. "
                "Every rank must have the same, or none",
                others + alike if len(others) == len(alike) else fewer,
            )
        return addresses.first_outside([host, *(card[1] for card in cards)]) or host

    def exchange(self, value: object) -> list[Any]:
        self._round += 1
        keys = [f"plait/{self._meeting}/{self._round}/{rank}" for rank in range(self._size)]
        self._set(keys[self._rank], value)
        return self._collect(keys)

    def _collect(self, keys: list[str]) -> list[Any]:
        """The values of `keys`, which ranks 0, 1 and so on will set."""
        # A blocking `get` could neither be interrupted nor name the ranks that are missing.
        pause, missing, answered = 0.0002, list(range(len(keys))), set[str]()
        while self._check and not self._check(keys):
            late, admits = self._deadline.passed(), (self._rank, self._round) == (0, 1)
            if late or admits:
                missing = [rank for rank in missing if not self._check([keys[rank]])]
            if late and missing:
                raise self._deadline.error(missing)
            for rank in missing if admits else ():
                if self._check([key := f"plait/ticket/{rank}"]):
                    with suppress(PlaitError):  # It may be left over from anything.
                        if (ticket := str(self._get(key, rank))) not in answered:
                            self._set(f"plait/answer/{ticket}", self._invitation)
                            answered.add(ticket)
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05)
        return [self._get(key, rank) for rank, key in enumerate(keys)]

    def _set(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value).encode())

    def _get(self, key: str, author: int) -> Any:
        text = self._store.get(key)
        if isinstance(text, bytes | bytearray | str) and len(text) <= sockets.LONGEST_VALUE:
            with suppress(ValueError, RecursionError):
                return json.loads(text)
        raise sockets.malformed(author)


def _invitation(with_addresses: bool) -> list[object]:
    """The meeting's name, the secret's seed, and where rank 0 is."""
    offered = addresses.offer() if with_addresses else []
    return [os.urandom(8).hex(), os.urandom(SEED_BYTES).hex(), addresses.network(), offered]


def host_of(store: object) -> str:
    while inner := getattr(store, "underlying_store", None):
        store = inner
    return str(getattr(store, "host", None) or "")


def _resolve(host: str) -> list[str]:
    """The ranks have a store, so they need not fail for a name that leads nowhere."""
    with suppress(OSError, UnicodeError):
        return [a for a in addresses.resolve(host) if addresses.has_route(a)] if host else []
    return []
