"""Opens the file of PLAIT_TRACE, which all ranks share. native/engine/trace_file.cpp adds to it."""

import fcntl
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from plait.bootstrap.exit_stack import owned
from plait.errors import PlaitError

_DEFAULT_NAME = "plait-trace.json"

# Whoever traces holds a shared lock on the first of these bytes, and a writer locks the second.
_PRESENCE_BYTE, WRITERS_BYTE = 0, 1
_LOCK = struct.Struct("hhqqi4x")
_TIMEOUT_SECONDS = 10.0

_HEADER = b'[{"ph":"M","pid":1,"name":"plait","args":{"origin_ns":"%s"}}\n'

# For each value of the setting, the file that this process has joined, wherever it has moved since.
_joined: dict[str, str] = {}


class TraceFile(NamedTuple):
    descriptor: int
    origin: int


@contextmanager
def opened(setting: str) -> Iterator[TraceFile | None]:
    """The first rank of a job starts the file afresh, and so must be here before any has left."""
    if not setting:
        yield None
        return
    path = _joined.get(setting) or os.path.abspath(setting)
    if setting not in _joined and (os.path.isdir(path) or setting.endswith(os.sep)):
        path = os.path.join(path, _DEFAULT_NAME)
    with ExitStack() as stack:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = owned(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), stack)
            origin = _join(descriptor, afresh=setting not in _joined)
        except OSError as error:
            why = error.strerror or error
            raise PlaitError(f"PLAIT_TRACE: cannot write to {path}: {why}") from None
        _joined[setting] = path
        yield TraceFile(descriptor, origin)


def _join(descriptor: int, afresh: bool) -> int:
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise OSError("it is not a regular file")
    end = time.monotonic() + _TIMEOUT_SECONDS
    if not afresh and (origin := _origin(descriptor)):  # A frozen writer need not hold this up.
        _lock(descriptor, fcntl.F_RDLCK, _PRESENCE_BYTE)
        return origin
    while not _lock(descriptor, fcntl.F_WRLCK, WRITERS_BYTE):
        if time.monotonic() > end:
            raise OSError("another process keeps it locked")
        time.sleep(0.001)
    if _lock(descriptor, fcntl.F_WRLCK, _PRESENCE_BYTE) or not (origin := _origin(descriptor)):
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, _HEADER % b"%d" % (origin := time.time_ns()) + b"]\n", 0)
    _lock(descriptor, fcntl.F_RDLCK, _PRESENCE_BYTE)
    _lock(descriptor, fcntl.F_UNLCK, WRITERS_BYTE)
    return origin


def _origin(descriptor: int) -> int:
    found = re.match(re.escape(_HEADER) % rb"(\d{1,18}\d?)", os.pread(descriptor, 256, 0))
    return int(found[1]) if found else 0


def _lock(descriptor: int, kind: int, byte: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _LOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True
