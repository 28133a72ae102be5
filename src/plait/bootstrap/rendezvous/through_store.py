"""Ranks that have a store learn from it where rank 0 listens, and then form a rendezvous.

A store cannot tell a dead rank from a late one, and a connection can. So the store carries only
join requests from the ranks, and rank 0's answers, each a `_RootInfo` that says where it listens.

Anyone may be able to read and write the store, so it holds no secret, and nothing in it is trusted.
An answer's digest is the label under which a caller proves itself, so an altered one admits nobody.
Rank 0 listens on Unix sockets alone until a request has proved that a member needs a port.

A store may outlive its ranks, as torchrun's does, and some of them may have died before they wrote
to it, so ranks cannot count start-ups. Instead a request is random, and rank 0 answers each. That
needs `check`. With a store that has none, start-ups are counted, and requests go under fresh keys.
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
from plait.bootstrap.acceptor import Listener
from plait.bootstrap.addresses import LOOPBACK
from plait.bootstrap.auth.challenge import Authenticator, Member, label_of
from plait.bootstrap.auth.credentials import METHODS
from plait.bootstrap.deadline import TICK, Deadline
from plait.bootstrap.exit_stack import ForkSafeExitStack
from plait.bootstrap.macs import mac
from plait.bootstrap.rendezvous import direct, verdicts
from plait.bootstrap.rendezvous.connector import Connector, OtherJobError, unix_addresses
from plait.bootstrap.rendezvous.star import RendezvousClient, RendezvousServer, StarRendezvous
from plait.bootstrap.rendezvous.store import Store, StoreTask
from plait.bootstrap.rendezvous.verdicts import Verdict
from plait.bootstrap.shared_listener import FIREWALL_ADVICE
from plait.errors import MismatchError, PeerLostError, PlaitError, StallError
from plait.settings import Settings
from plait.topology import interfaces

# For a call to a store that has no reason to block.
_CALL_SECONDS = 1.0
# A stranger, or a rank of another job, may have overwritten a request that is unanswered this long.
_REPOST_SECONDS = 1.0

_STALE = (
    "Or the store holds an earlier start-up: one without `check` must be new to the job, and "
    "unless it has `add`, be the same object in every init"
)


class _RootInfo(NamedTuple):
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
) -> StarRendezvous:
    """`host` is one that every rank reaches, if any is known."""
    known = _resolve(host)
    outside = addresses.first_outside(known)
    rendezvous: StarRendezvous
    if member.rank:
        rendezvous, found = _StoreClient(store, member, settings, deadline).join(stack)
        outside = outside or found
    else:
        rendezvous = server = RendezvousServer(member.size, deadline, settings.heartbeat_timeout)
        _StoreServer(server, store, member, settings, outside).run(stack)
    with rendezvous.sharing_failures():
        rendezvous.host = direct.agree_on_host(
            rendezvous, outside or (known[0] if known else LOOPBACK)
        )
    return rendezvous


class _StoreServer:
    """Rank 0's side. Its tasks answer join requests while its own thread admits callers."""

    def __init__(
        self,
        server: RendezvousServer,
        store: Store,
        member: Member,
        settings: Settings,
        outside: str | None,
    ) -> None:
        self._server = server
        self._store = store
        self._member = member
        self._settings = settings
        self._outside = outside
        # A group may only happen to have the launcher's size. Its owner can then open it.
        is_confined = member.is_confined and not (settings.token or settings.trust_network)
        self._root_info = _RootInfo(os.urandom(16).hex(), _network(), is_confined)
        self._labels = {self._root_info.label()}
        self._authenticator = Authenticator(member, self._labels, self._root_info.name)
        self._listeners: list[Listener] = []
        self._listening = ForkSafeExitStack()
        self._answered: set[str] = set()
        self._tasks: list[StoreTask[None]] = []
        self._unread: list[int] = []  # Without `check`: ranks whose requests no task has taken on.
        self._lock = threading.Lock()  # For the port, the listeners and `_unread`.
        self._has_closed = False

    def run(self, stack: ExitStack) -> None:
        server, name = self._server, self._root_info.name
        with self._listening:
            self._listeners += direct.listen_locally(name, self._settings, self._listening)
            self._tasks.append(StoreTask(self._store, 0, self._answer_join_requests))
            try:
                direct.admit_all(
                    server, self._listeners, self._authenticator, stack, self._look_out
                )
            except BaseException:
                self._dismiss(TICK)
                if (
                    server.verdict and server.missing
                ):  # For those that come after the sockets have closed.
                    entry = (f"verdict/{name}", verdicts.spell(server.verdict))
                    StoreTask(self._store, 0, lambda last: last.set(*entry)).ends_within(
                        _CALL_SECONDS
                    )
                raise
            self._dismiss(_CALL_SECONDS)
        if self._answered:
            tidying = StoreTask(self._store, 0, self._tidy)
            tidying.ends_within(_CALL_SECONDS)
            tidying.dismiss(0)

    def _dismiss(self, seconds: float) -> None:
        with self._lock:
            self._has_closed = True
        for task in self._tasks:
            task.dismiss(0)
        self._tasks[0].dismiss(seconds)

    def _look_out(self) -> None:
        for task in self._tasks:
            task.check()
        # Without `check`, a missing rank's request hides those after it, who should hear of it too.
        while self._server.deadline.is_overdue() and (rank := self._next_unread()):
            if rank in self._server.missing:
                self._tasks.append(StoreTask(self._store, 0, partial(self._answer_in_turn, rank)))

    def _next_unread(self) -> int | None:
        with self._lock:
            return self._unread.pop() if self._unread else None

    def _answer_join_requests(self, task: StoreTask[None]) -> None:
        if not task.can_check():
            task.set(f"root_info/{task.count_use()}", self._root_info)
            self._unread = list(reversed(range(1, self._server.size)))
            while rank := self._next_unread():
                self._answer_in_turn(rank, task)
            return
        while True:
            for rank in sorted(self._server.missing.copy()):
                join_request = None
                with suppress(MismatchError):  # It may be left over from anything.
                    join_request = task.has(key := f"join_request/{rank}") and task.get(key, rank)
                match join_request:
                    # The request of a rank that has come meanwhile may be for its next start-up.
                    case [nonce, proof] if (
                        schema.is_name(nonce)
                        and nonce not in self._answered
                        and rank in self._server.missing
                    ):
                        self._answered.add(nonce)
                        task.set(f"answer/{nonce}", self._answer(rank, proof))
            task.rest()

    def _answer_in_turn(self, rank: int, task: StoreTask[None]) -> None:
        for turn in range(len(METHODS)):
            key = f"{self._root_info.name}/{rank}/{turn}"
            if not (proof := task.get(f"join_request/{key}", rank)):  # It needs no port.
                return
            task.set(f"answer/{key}", answer := self._answer(rank, proof))
            match proof:
                case ["none", _]:  # Its last, so the next rank must not wait behind it.
                    return
            if answer.port:
                return

    def _answer(self, rank: int, proof: object) -> _RootInfo:
        match proof:
            case [str(method), str(text)] if not (
                self._root_info.is_confined or self._root_info.port
            ):
                request = self._root_info.request(rank)
                if self._member.credentials.verify(request, method, text) is None:
                    self._authenticator.note_refusal(rank)
                else:
                    self._open_port()
        return self._root_info

    def _open_port(self) -> None:
        towards = [sockets.address_towards(self._outside)] if self._outside else []
        offered = addresses.offer(self._settings.interface or towards)
        with self._lock:
            if not (self._has_closed or self._root_info.port):
                listener, opened = self._listen(self._root_info._replace(offered=offered))
                self._labels.add(opened.label())
                self._listeners.append(listener)
                self._root_info = opened

    def _listen(self, root_info: _RootInfo) -> tuple[Listener, _RootInfo]:
        """Also returns `root_info` with the port."""
        if not self._settings.ports:
            own = self._listening.enter_context(root_address.reserve())
            own.listen(socket.SOMAXCONN)
            return own, root_info._replace(port=own.getsockname()[1])
        # Only those that the others are told of: a host may have hundreds of addresses.
        hosts = [
            each for each in addresses.all_own() if each in (addresses.LOOPBACK, *root_info.offered)
        ]
        shared = self._listening.enter_context(
            root_address.listen_shared(hosts, self._settings.ports, self._server.size)
        )
        root_info = root_info._replace(port=shared.port)
        shared.expect(root_info.label())
        return shared, root_info

    def _tidy(self, task: StoreTask[None]) -> None:
        """No rank writes its next join request until rank 0 has let it finish this start-up."""
        for rank in range(1, self._server.size):
            task.delete(f"join_request/{rank}")
        for nonce in list(self._answered):
            task.delete(f"answer/{nonce}")


class _StoreClient:
    """Any other rank's side."""

    def __init__(
        self, store: Store, member: Member, settings: Settings, deadline: Deadline
    ) -> None:
        self._store = store
        self._member = member
        self._settings = settings
        self._deadline = deadline
        self._can_check = True
        self._root_info: _RootInfo | None = None

    def join(self, stack: ExitStack) -> tuple[RendezvousClient, str | None]:
        """Also returns an address of rank 0's, if that is on another network."""
        try:
            task = StoreTask(self._store, self._member.rank, self._fetch)
            root_info, is_local = task.result(self._deadline, " to answer through the store")
            hosts = [] if is_local else addresses.choose(list(root_info.offered))
            where = f"port {root_info.port} of {' or '.join(root_info.offered) or 'no address'}"
            caller = Connector(
                self._member,
                root_info.label(),
                self._settings,
                self._deadline,
                "its socket" if is_local else where,
                "" if is_local else f". {FIREWALL_ADVICE}",
            )
            with ForkSafeExitStack() as folders:
                socket_addresses = unix_addresses(root_info.name, self._settings, folders)
                socket_addresses += [(host, root_info.port) for host in hosts]
                client = caller.call(lambda: socket_addresses, stack, is_open=True)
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
        return client, addresses.first_outside([caller.host, *hosts])

    def _fetch(self, task: StoreTask[Any]) -> tuple[_RootInfo, bool]:
        """An answer that this rank can follow, and whether that leads to a Unix socket."""
        rank, credentials = self._member.rank, self._member.credentials
        self._can_check = task.can_check()
        if self._can_check:
            first = self._ask(task, None)
        else:
            first = _read_root_info(task.get(f"root_info/{task.count_use()}", 0))
        self._root_info = first
        keys = (f"{first.name}/{rank}/{turn}" for turn in count())
        if (is_local := self._is_local(first)) or first.port:
            if not self._can_check:
                task.set(f"join_request/{next(keys)}", [])
            return first, is_local
        if first.is_confined:
            raise PlaitError(
                f"rank {rank} is not on the host where the launcher of rank 0 has put all ranks. "
                "Give every rank the same PLAIT_TOKEN, or give containers one network or one "
                "PLAIT_SOCKET_DIR"
            )
        for proof in credentials.prove(first.request(rank)):
            if self._can_check:
                answer = self._ask(task, [proof.method, proof.text])
            else:
                task.set(f"join_request/{(key := next(keys))}", [proof.method, proof.text])
                answer = _read_root_info(task.get(f"answer/{key}", 0))
            if answer.port:
                return answer, False
        raise credentials.refusal([rank])

    def _ask(self, task: StoreTask[Any], proof: list[str] | None) -> _RootInfo:
        nonce = os.urandom(16).hex()
        while True:
            task.set(f"join_request/{self._member.rank}", [nonce, proof])
            end = time.monotonic() + _REPOST_SECONDS
            while time.monotonic() < end:
                if task.has(f"answer/{nonce}"):
                    return _read_root_info(task.get(f"answer/{nonce}", 0))
                task.rest()
            if self._root_info and task.has(f"verdict/{self._root_info.name}"):
                raise sockets.lost(0)

    def _is_local(self, root_info: _RootInfo) -> bool:
        folder = self._settings.socket_dir
        is_in_folder = bool(folder) and os.path.exists(f"{folder}/plait-{root_info.name}")
        return is_in_folder or root_info.network == _network() or _listens_here(root_info.name)

    def _last_word(self) -> Verdict | None:
        """Why rank 0 has given up, unless it has died."""
        if not self._root_info:
            return None
        key = f"verdict/{self._root_info.name}"

        def read(task: StoreTask[Any]) -> Verdict | None:
            if self._can_check and not task.has(key):
                return None
            return verdicts.read(task.get(key, 0), 0)

        with suppress(PlaitError):
            return StoreTask(self._store, self._member.rank, read).result(
                Deadline(_CALL_SECONDS), ""
            )
        return None


def _read_root_info(value: object) -> _RootInfo:
    match value:
        case [str(name), str(network), bool(is_confined), int(port), list(offered)] if (
            schema.is_name(name)
            and schema.is_port(port)
            and all(map(addresses.is_address, offered))
        ):
            return _RootInfo(name, network, is_confined, port, offered)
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
