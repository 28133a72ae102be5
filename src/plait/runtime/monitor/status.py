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
from plait._native import Position
from plait.bootstrap import sockets
from plait.runtime.monitor import rank_status
from plait.runtime.monitor.status_sockets import DESK

_LOOK, _PROBE = b".", b"?"
_PATIENCE_SECONDS = 1.0
_LONGEST_ANSWER = 17 << 20
_LISTENING = "00010000"
_STARTING = {"state": "starting", "description": "in start-up"}
_ABSENT = {"state": "absent", "description": "not in start-up, or on another host"}


class _Desk(NamedTuple):
    address: str
    rank: int
    size: int
    starting: bool


class _Answer(NamedTuple):
    name: str
    history: list[str]
    positions: list[Position]


def status(pid: int | None = None) -> list[dict[str, Any]]:
    """Where the ranks are of each of your communicators that has a rank on this host.

    With `pid`, only the communicators of that process and of those that it has started.
    """
    visitor = _Visitor(pid)
    found = (_report(desks, visitor) for desks in _find_desks())
    return sorted(filter(None, found), key=_order)


def _order(communicator: dict[str, Any]) -> tuple[int, int, str]:
    first = min(rank["pid"] for rank in communicator["ranks"] if rank["local"])
    return -len(communicator["ranks"]), first, communicator["name"] or ""


def _find_desks() -> Iterable[list[_Desk]]:
    """For each communicator."""
    found = defaultdict(list)
    with open("/proc/net/unix", encoding="latin-1") as table:
        for line in table:
            fields = line.split()
            match = len(fields) == 8 and re.fullmatch(f"@{DESK}", fields[7])
            if match and fields[3] == _LISTENING and int(match["rank"]) < int(match["size"]):
                place = int(match["rank"]), int(match["size"]), bool(match["starting"])
                desk = _Desk("\0" + fields[7][1:], *place)
                found[match["id"], desk.size].append(desk)
    return map(sorted, found.values())


class _Visitor:
    def __init__(self, pid: int | None) -> None:
        self.wanted = pid
        self.pids: dict[_Desk, int] = {}  # As this process knows them, also of a container's.
        self._frozen: set[int] = set()  # Waiting for them once is enough.

    def ask(self, desks: Iterable[_Desk], question: bytes) -> dict[_Desk, _Answer]:
        answers = {}
        with ExitStack() as stack:
            calls = {desk: stack.enter_context(socket.socket(socket.AF_UNIX)) for desk in desks}
            asked = [desk for desk, call in calls.items() if self._put(desk, call, question)]
            end = time.monotonic() + _PATIENCE_SECONDS
            for desk in asked:
                try:
                    if answer := _native.read_overview(_read(calls[desk], end), desk.size):
                        answers[desk] = _Answer(*answer)
                except TimeoutError:
                    self._frozen.add(self.pids[desk])
                except OSError:  # It has just closed.
                    del self.pids[desk]
        return answers

    def _put(self, desk: _Desk, call: socket.socket, question: bytes) -> bool:
        with suppress(OSError):
            call.setblocking(False)
            call.connect(desk.address)
            pid, user, _ = sockets.credentials(call)
            if os.geteuid() in (0, user):
                self.pids[desk] = pid
                return not desk.starting and pid not in self._frozen and call.send(question) > 0
        return False


def _read(call: socket.socket, end: float) -> bytes:
    answer = bytearray()
    while len(answer) < _LONGEST_ANSWER:
        call.settimeout(max(end - time.monotonic(), 1e-3))
        if not (more := call.recv(1 << 20)):
            break
        answer += more
    return bytes(answer)


def _report(desks: list[_Desk], visitor: _Visitor) -> dict[str, Any] | None:
    answers = visitor.ask(desks, _LOOK)
    pids = {desk.rank: visitor.pids[desk] for desk in desks if desk in visitor.pids}
    if not pids or not any(_descends(pid, visitor.wanted) for pid in pids.values()):
        return None
    size, name, found = desks[0].size, None, list[Position]()
    if desks[0].starting:
        ranks = [_entry(rank, Position(), pids.get(rank), []) for rank in range(size)]
        ranks = [rank | (_STARTING if rank["local"] else _ABSENT) for rank in ranks]
        return {"name": None, "awaited": [], "ranks": ranks}
    if answers:
        desk, (name, _, found) = next(iter(answers.items()))
        if len(answers) < size:
            found = _through(desk, visitor) or found
    histories = {desk.rank: answer.history for desk, answer in answers.items()}
    for desk, answer in answers.items():
        found[desk.rank] = answer.positions[desk.rank]
    found = found or [Position()] * size
    ranks = [_entry(rank, at, pids.get(rank), histories.get(rank)) for rank, at in enumerate(found)]
    waiting = [rank for rank, at in enumerate(found) if rank_status.state_of(at) == "waiting"]
    awaited = {peer for rank in waiting for peer in rank_status.awaited_by(rank, found)}
    # Those that only pass a wait on are not the ones to look at, unless all wait in a circle.
    awaited = awaited.difference(waiting) or awaited
    return {"name": name, "awaited": sorted(awaited), "ranks": ranks}


def _through(desk: _Desk, visitor: _Visitor) -> list[Position]:
    """What one rank can find out about the others."""
    end = time.monotonic() + _PATIENCE_SECONDS
    answer = visitor.ask([desk], _PROBE).get(desk)
    while answer and not rank_status.all_answered(answer.positions) and time.monotonic() < end:
        time.sleep(0.02)
        answer = visitor.ask([desk], _LOOK).get(desk)
    return answer.positions if answer else []


def _entry(rank: int, at: Position, pid: int | None, calls: list[str] | None) -> dict[str, Any]:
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
