"""Finds the ranks that can share memory, and has them do so.

The proof of being on one host is to get through to a rank's Unix socket. It has two names. The
abstract one is seen within a network namespace, and the one in PLAIT_SOCKET_DIR wherever that
directory is mounted. No name of a host or a machine counts.
"""

import errno
import os
import socket
import struct
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from select import POLLIN, POLLOUT
from typing import Any

import numpy as np

from plait import _native
from plait.bootstrap import schema, sockets
from plait.bootstrap.exit_stack import owned
from plait.bootstrap.transports.endpoints import Startup
from plait.errors import PlaitError

_ADDRESS = struct.Struct("<Q")
_CMA_WORKS, _DENIED, _SLOW = range(3)
_WHY_NO_CMA = {
    _DENIED: "the kernel does not let the processes read each other's memory",
    _SLOW: "process_vm_readv is slower than staging on this machine",
}


class LocalPeers:
    def __init__(self, startup: Startup, name: str) -> None:
        self._startup = startup
        self._control_sockets: dict[int, socket.socket] = {}
        self._places = {"abstract": "\0"}
        self._files = startup.stack.enter_context(ExitStack())
        self._listeners = {"abstract": listen(f"\0plait-{name}", startup.stack)}
        if folder := startup.settings.socket_dir:
            self._listeners["file"] = listen_in(
                folder, f"plait-{name}", startup.rank, startup.stack, self._files
            )
            self._places["file"] = f"{open_folder(folder, startup.stack)}/"

    def reach(self) -> dict[str, list[int]]:
        """Call the lower ranks. Returns those that were reached, by the kind of name."""
        startup = self._startup
        reached: dict[str, list[int]] = {kind: [] for kind in self._places}
        for peer in range(startup.rank):
            if startup.peer_infos[peer]["host_id"] != startup.settings.host_id:
                continue
            for kind in self._places:
                if (connection := self._call(kind, peer)) and self._introduce(connection, peer):
                    reached[kind].append(peer)
                    break
        return reached

    def shares_network_with_first(self) -> bool:
        """An abstract name is taken only within its owner's network namespace."""
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.bind(f"\0plait-{self._startup.peer_infos[0]['name']}")
            except OSError as error:
                return error.errno == errno.EADDRINUSE
        return False

    def _call(self, kind: str, peer: int) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        error = connection.connect_ex(
            f"{self._places[kind]}plait-{self._startup.peer_infos[peer]['name']}"
        )
        if error:
            connection.close()
            if error == errno.EAGAIN:
                raise PlaitError(
                    f"more ranks share a host with rank {peer} than its socket can keep waiting: "
                    "raise the kernel's net.core.somaxconn"
                )
            return None
        return self._startup.stack.enter_context(connection)

    def _introduce(self, connection: socket.socket, peer: int) -> bool:
        startup = self._startup
        with suppress(OSError):
            if sockets.credentials(connection)[1] == os.geteuid():
                sockets.say_hello(connection, startup.key("near", peer), startup.rank, startup.size)
                self._control_sockets[peer] = connection
        return peer in self._control_sockets

    def accept(self, reached: list[dict[str, list[int]]]) -> None:
        """Answer the higher ranks, given every rank's result of `reach`."""
        startup = self._startup
        self._files.close()  # All have called, and from here on not even a SIGKILL leaves a file.
        key = startup.key("near", startup.rank)
        for kind, listener in self._listeners.items():
            peers = [r for r, theirs in enumerate(reached) if startup.rank in theirs.get(kind, ())]
            self._control_sockets |= sockets.accept_peers(
                listener, key, startup.size, peers, startup.deadline, startup.stack
            )

    def share_memory(self, peer: int) -> None:
        if peer not in self._control_sockets:
            # It says that it called a socket that this rank has not got.
            raise schema.malformed(peer)
        startup, connection = self._startup, self._control_sockets[peer]
        own, endpoint = startup.endpoints[startup.rank], startup.endpoints[peer]
        assert own.memory is not None and own.doorbell is not None
        sample = np.frombuffer(startup.key("sample", startup.rank), np.uint8)
        when_ready = partial(sockets.when_ready, peer, connection, startup.deadline)
        where = _ADDRESS.pack(sample.__array_interface__["data"][0])
        when_ready(
            POLLOUT, partial(socket.send_fds, connection, [where], [own.memory, own.doorbell])
        )
        where, descriptors = when_ready(POLLIN, partial(self._receive, connection, _ADDRESS.size))
        if len(where) < _ADDRESS.size:
            raise schema.malformed(peer)
        if len(descriptors) < 2:
            raise sockets.out_of_descriptors(startup.rank)
        endpoint.control_socket = connection.fileno()
        endpoint.memory, endpoint.doorbell = descriptors
        endpoint.pid = sockets.credentials(connection)[0]
        seen = _native.read_memory(endpoint.pid, _ADDRESS.unpack(where)[0], len(sample))
        allowed = seen == startup.key("sample", peer)
        ability = (_CMA_WORKS if _native.cma_is_faster() else _SLOW) if allowed else _DENIED
        when_ready(POLLOUT, partial(connection.send, bytes([ability])))
        (answer,), _ = when_ready(POLLIN, partial(self._receive, connection, 1))
        if answer != _CMA_WORKS and answer not in _WHY_NO_CMA:
            raise schema.malformed(peer)
        endpoint.uses_cma = answer == _CMA_WORKS
        endpoint.transport = "pull" if endpoint.uses_cma else "shm"
        endpoint.passed_over = {} if endpoint.uses_cma else {"pull": _WHY_NO_CMA[answer]}

    def _receive(self, connection: socket.socket, count: int) -> tuple[bytes, list[int]]:
        data, descriptors, _, _ = socket.recv_fds(connection, count, 2)
        for descriptor in descriptors:
            os.set_inheritable(owned(descriptor, self._startup.stack), False)
        if not data:
            raise EOFError
        return data, descriptors

    def why_apart(self, peer: int, reached: list[dict[str, list[int]]]) -> str:
        """The peer infos only explain what the handshake has found."""
        own, theirs = self._startup.peer_infos[self._startup.rank], self._startup.peer_infos[peer]
        if own["host_id"] != theirs["host_id"]:
            return "PLAIT_HOST_ID differs"
        low, high = sorted((self._startup.rank, peer))
        if any(low in peers for peers in reached[high].values()):
            return "they reach each other, but not every other rank of that host"
        if own["machine"] != theirs["machine"]:
            return "they are on different machines"
        if own["user"] != theirs["user"]:
            return "they run as different users"
        return "they share neither a network namespace nor a directory (PLAIT_SOCKET_DIR)"


def listen(path: str, stack: ExitStack) -> socket.socket:
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    return listener


def listen_in(
    folder: str, name: str, rank: int, stack: ExitStack, files: ExitStack | None = None
) -> socket.socket:
    """The file is removed when `files` closes, or else `stack`."""
    try:
        with ExitStack() as briefly:
            listener = listen(f"{open_folder(folder, briefly)}/{name}", stack)
    except OSError as error:
        raise PlaitError(
            f"rank {rank} cannot make a socket in PLAIT_SOCKET_DIR={folder}: {error.strerror}"
        ) from None
    (files or stack).callback(_remove, os.path.join(folder, name))
    return listener


def open_folder(folder: str, stack: ExitStack) -> str:
    """A socket's path may have only 107 bytes, so it goes by way of a descriptor."""
    with suppress(FileExistsError):
        os.makedirs(folder)
    return f"/proc/self/fd/{owned(os.open(folder, os.O_PATH | os.O_DIRECTORY), stack)}"


def check_reached(answers: list[Any]) -> None:
    """Each rank's result of `reach`, and of `shares_network_with_first`."""
    for rank, answer in enumerate(answers):
        match answer:
            case [dict(reached), bool()] if all(
                schema.are_ranks(peers, rank) for peers in reached.values()
            ):
                peers = list(chain(*reached.values()))
                if len(peers) == len(set(peers)):
                    continue
        raise schema.malformed(rank)


def find_hosts(reached: list[dict[str, list[int]]]) -> tuple[int, ...]:
    """Each rank joins the first host all of whose ranks it has reached."""
    members: list[set[int]] = []
    hosts: list[int] = []
    for rank, by_kind in enumerate(reached):
        below = set().union(*by_kind.values())
        options = sorted({hosts[peer] for peer in below})
        hosts.append(next((host for host in options if members[host] <= below), len(members)))
        if hosts[-1] == len(members):
            members.append(set())
        members[hosts[-1]].add(rank)
    return tuple(hosts)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
