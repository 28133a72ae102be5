"""PLAIT_ENCRYPT during start-up: the ranks' agreement on it, and the handshakes of TLS.

The engine's own TLS does the work, on sockets that Python keeps.
"""

import select
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module

from plait import _native
from plait.bootstrap import sockets
from plait.bootstrap.deadline import TICK, Deadline
from plait.bootstrap.macs import mac
from plait.errors import MismatchError, disagreement
from plait.settings import Settings

# A rank's *stance* is one of these, or else the reason why it cannot encrypt although it must.
OFF, ON = "", "on"

_LONGEST_REASON = 200  # It must fit a frame of the challenge.


def stance(settings: Settings) -> str:
    return _availability() if settings.encrypt else OFF


@cache
def _availability() -> str:
    # Python's own libssl comes first. Another of the same name would take its place in the
    # process, and might be too old for a later `import ssl`.
    with suppress(ImportError):
        import_module("_ssl")
    try:
        _native.require_tls()
    except RuntimeError as error:
        return ascii(str(error))[1:-1][:_LONGEST_REASON] or "no reason is known"
    return ON


def conflict(stances: Mapping[int, str]) -> MismatchError | None:
    """Why ranks with these stances cannot be in one job."""
    for rank, said in stances.items():
        if said not in (OFF, ON):
            return MismatchError(
                f"rank {rank} has PLAIT_ENCRYPT=1, but cannot load OpenSSL: {said}. "
                "Install libssl, version 1.1.1b or later",
                [rank],
            )
    if len(set(stances.values())) == 1:
        return None
    values = {rank: "1" if said else "0 or not set" for rank, said in stances.items()}
    remedy = "Every rank must have the same value. mpirun passes it with -x."
    return disagreement("ranks disagree on PLAIT_ENCRYPT", values, remedy)


def pre_shared_key(key: bytes) -> bytes:
    return mac(key, b"tls")


def begin(key: bytes, *, is_server: bool) -> _native.Tls:
    """One end of a connection. `key` must be for that connection alone."""
    return _native.Tls(pre_shared_key(key), is_server)


def for_rendezvous(
    connection: socket.socket, key: bytes, own: str, theirs: str, *, is_server: bool
) -> _native.Tls | None:
    """Given the two ranks' stances. What crosses a Unix socket stays within the kernel."""
    is_needed = own == theirs == ON and connection.family != socket.AF_UNIX
    return begin(key, is_server=is_server) if is_needed else None


def advance(session: _native.Tls, connection: socket.socket) -> bool:
    """Whether the handshake is over. If not, it waits to read: a new socket has room to write."""
    try:
        session.handshake(connection.fileno())
    except BlockingIOError:
        return False
    return True


def finish(ends: Mapping[int, tuple[_native.Tls, socket.socket]], deadline: Deadline) -> None:
    """The handshakes with several peers, all at once, since each peer has several too."""
    pending = dict(ends)
    while True:
        poller = select.poll()
        for peer, (session, connection) in list(pending.items()):
            try:
                is_over = advance(session, connection)
            except OSError:
                deadline.check()  # The peer may have given up because of another.
                raise sockets.lost(peer) from None
            if is_over:
                del pending[peer]
            else:
                poller.register(connection, select.POLLIN)
        if not pending:
            return
        if not poller.poll(1000 * TICK):
            deadline.attend(pending)
