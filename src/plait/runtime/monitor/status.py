"""Asks the ranks on this host where they are, and through them those on other hosts."""

import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from plait import _native
from plait._native import RankStatus
from plait.bootstrap import sockets
from plait.runtime.monitor import rank_status
from plait.runtime.monitor.status_sockets import STATUS_SOCKET

_LOOK, _PROBE = 0, 1
_TIMEOUT_SECONDS = 1.0
_LONGEST_ANSWER = 17 << 20
_LISTENING = "00010000"
_STARTING = {"state": "starting", "description": "in start-up"}
_ABSENT = {"state": "absent", "description": "not in start-up, or on another host"}


class _StatusSocket(NamedTuple):
    address: str
    rank: int
    size: int
    starting: bool
    context: int = 0  # Of the communicator to ask about. Zero asks for a listing.


class _Answer(NamedTuple):
    name: str
    history: list[str]
    positions: list[RankStatus]


def status(pid: int | None = None) -> list[dict[str, Any]]:
    """Where the ranks are of each of your communicators that has a rank on this host.

    With `pid`, only the communicators of that process and of those that it has started.
    """
    visitor = _Visitor(pid)
    found = (
        _report(status_sockets, visitor)
        for pool in _find_status_sockets()
        for status_sockets in _communicators_of(pool, visitor)
    )
    return sorted(filter(None, found), key=_order)


def _order(communicator: dict[str, Any]) -> tuple[int, int, str]:
    first = min(rank["pid"] for rank in communicator["ranks"] if rank["local"])
    return -len(communicator["ranks"]), first, communicator["name"] or ""


def _find_status_sockets() -> Iterable[list[_StatusSocket]]:
    """For each pool, and each start-up."""
    found = defaultdict(list)
    with open("/proc/net/unix", encoding="latin-1") as table:
        for line in table:
            fields = line.split()
            match = len(fields) == 8 and re.fullmatch(f"@{STATUS_SOCKET}", fields[7])
            if match and fields[3] == _LISTENING and int(match["rank"]) < int(match["size"]):
                place = int(match["rank"]), int(match["size"]), bool(match["starting"])
                status_socket = _StatusSocket("\0" + fields[7][1:], *place)
                found[match["id"], status_socket.size].append(status_socket)
    return map(sorted, found.values())


def _communicators_of(pool: list[_StatusSocket], visitor: "_Visitor") -> list[list[_StatusSocket]]:
    """The pool's sockets, as each communicator has them. A frozen pool counts as one."""
    listings = visitor.fetch(pool, _LOOK)
    if not listings:
        return [pool]
    addresses = {each.rank: each.address for each in pool}
    frozen = {each.rank for each in pool if each not in listings}
    found = defaultdict[tuple[int, int], dict[int, _StatusSocket]](dict)
    for asked, listing in listings.items():
        for context, size, first, its_context, processes, ranks in _native.read_listing(listing):
            for process, rank in zip(processes, ranks, strict=False):
                if rank < size and (process == asked.rank or process in frozen):
                    own = context if process == asked.rank else 0
                    found[first, its_context][rank] = _StatusSocket(
                        addresses[process], rank, size, False, own
                    )
    return [sorted(each.values()) for each in found.values()]


class _Visitor:
    def __init__(self, pid: int | None) -> None:
        self.wanted = pid
        # As this process knows them, also of a container's.
        self.pids: dict[_StatusSocket, int] = {}
        self._frozen: set[int] = set()  # Waiting for them once is enough.

    def ask(
        self, status_sockets: Iterable[_StatusSocket], question: int
    ) -> dict[_StatusSocket, _Answer]:
        answers = {}
        for status_socket, text in self.fetch(status_sockets, question).items():
            if answer := _native.read_overview(text, status_socket.size):
                answers[status_socket] = _Answer(*answer)
            elif status_socket.context:  # It has just closed.
                del self.pids[status_socket]
        return answers

    def fetch(
        self, status_sockets: Iterable[_StatusSocket], question: int
    ) -> dict[_StatusSocket, bytes]:
        answers = {}
        with ExitStack() as stack:
            calls = {
                status_socket: stack.enter_context(socket.socket(socket.AF_UNIX))
                for status_socket in status_sockets
            }
            asked = [
                status_socket
                for status_socket, call in calls.items()
                if self._put(status_socket, call, question)
            ]
            end = time.monotonic() + _TIMEOUT_SECONDS
            for status_socket in asked:
                try:
                    answers[status_socket] = _read(calls[status_socket], end)
                except TimeoutError:
                    self._frozen.add(self.pids[status_socket])
                except OSError:  # It has just closed.
                    del self.pids[status_socket]
        return answers

    def _put(self, status_socket: _StatusSocket, call: socket.socket, question: int) -> bool:
        with suppress(OSError):
            call.setblocking(False)
            call.connect(status_socket.address)
            pid, user, _ = sockets.credentials(call)
            if os.geteuid() in (0, user):
                self.pids[status_socket] = pid
                return (
                    not status_socket.starting
                    and pid not in self._frozen
                    and call.send((2 * status_socket.context + question).to_bytes(8, "little")) > 0
                )
        return False


def _read(call: socket.socket, end: float) -> bytes:
    answer = bytearray()
    while len(answer) < _LONGEST_ANSWER:
        call.settimeout(max(end - time.monotonic(), 1e-3))
        if not (more := call.recv(1 << 20)):
            break
        answer += more
    return bytes(answer)


def _report(status_sockets: list[_StatusSocket], visitor: _Visitor) -> dict[str, Any] | None:
    answers = visitor.ask(status_sockets, _LOOK)
    pids = {
        status_socket.rank: visitor.pids[status_socket]
        for status_socket in status_sockets
        if status_socket in visitor.pids
    }
    if not pids or not any(_descends(pid, visitor.wanted) for pid in pids.values()):
        return None
    size, name, found = status_sockets[0].size, None, list[RankStatus]()
    if status_sockets[0].starting:
        ranks = [_entry(rank, RankStatus(), pids.get(rank), []) for rank in range(size)]
        ranks = [rank | (_STARTING if rank["local"] else _ABSENT) for rank in ranks]
        return {"name": None, "awaited": [], "ranks": ranks}
    if answers:
        status_socket, (name, _, found) = next(iter(answers.items()))
        if len(answers) < size:
            found = _through(status_socket, visitor) or found
    histories = {status_socket.rank: answer.history for status_socket, answer in answers.items()}
    for status_socket, answer in answers.items():
        found[status_socket.rank] = answer.positions[status_socket.rank]
    found = found or [RankStatus()] * size
    ranks = [_entry(rank, at, pids.get(rank), histories.get(rank)) for rank, at in enumerate(found)]
    waiting = [rank for rank, at in enumerate(found) if rank_status.state_of(at) == "waiting"]
    awaited = {peer for rank in waiting for peer in rank_status.awaited_by(rank, found)}
    # Those that only pass a wait on are not the ones to look at, unless all wait in a circle.
    awaited = awaited.difference(waiting) or awaited
    return {"name": name, "awaited": sorted(awaited), "ranks": ranks}


def _through(status_socket: _StatusSocket, visitor: _Visitor) -> list[RankStatus]:
    """What one rank can find out about the others."""
    end = time.monotonic() + _TIMEOUT_SECONDS
    answer = visitor.ask([status_socket], _PROBE).get(status_socket)
    while answer and not rank_status.all_answered(answer.positions) and time.monotonic() < end:
        time.sleep(0.02)
        answer = visitor.ask([status_socket], _LOOK).get(status_socket)
    return answer.positions if answer else []


def _entry(rank: int, at: RankStatus, pid: int | None, calls: list[str] | None) -> dict[str, Any]:
    state, text = rank_status.state_of(at), rank_status.describe(at)
    if state == "silent" and pid and _is_stopped(pid):
        text = text.replace("and may be frozen", "stopped by a signal or a debugger", 1)
    waiting = state == "waiting"
    return {
        "rank": rank,
        "host": at.host or None,
        "pid": (at.pid or None) if pid is None else pid,
        "local": pid is not None,
        "state": state,
        "description": text,
        "issued": at.issued,
        "finished": at.finished,
        "waited": at.waited if waiting else None,
        "waiting_for": at.blockers if waiting else [],
        "calls": [at.last] * bool(at.last) if calls is None else calls,
    }


def _stat(pid: int) -> list[bytes]:
    """The state, the parent and more. Nothing for a process that has gone."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
    return []


def _is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] in ([b"T"], [b"t"])


def _descends(pid: int, ancestor: int | None) -> bool:
    while ancestor is not None and pid != ancestor:
        if not (fields := _stat(pid)):
            return False
        pid = int(fields[1])
    return True
