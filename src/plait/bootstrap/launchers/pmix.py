"""The store of Open MPI's mpirun and of prterun: PMIx, through the launcher's own library.

MPI must still be able to start afterwards, and its versions differ. Open MPI 4 cannot once this
rank has been a client and left. Open MPI 5 cannot if this very process has ever been a client.
"""

import atexit
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from itertools import chain
from typing import NamedTuple

from plait.bootstrap.deadline import Deadline
from plait.bootstrap.launchers import ancestors, pmix_client
from plait.errors import PlaitError

_NAMES = ("libpmix.", "libpmix-")
_SYSTEM_LIBRARY = "libpmix.so.2"
_FAREWELL_SECONDS = 10.0


def find_library() -> str | None:
    """MPI's if it is loaded, since a process can be a client only once; else the launcher's."""
    for path in chain(ancestors.libraries(*_NAMES), ancestors.libraries(*_NAMES, above=True)):
        if os.path.exists(path):  # The launcher may be outside this rank's container.
            return path
    with suppress(OSError):
        ctypes.CDLL(_SYSTEM_LIBRARY)
        return _SYSTEM_LIBRARY
    return None


class Sizes(NamedTuple):
    job: int
    local: int  # The ranks on this host.


@cache
def sizes() -> Sizes:
    try:
        if not (library := find_library()):
            raise OSError("libpmix is missing")
        with _client(library, "") as look_up:
            return Sizes(int(look_up(pmix_client.SIZE)), int(look_up(pmix_client.LOCAL_SIZE)))
    except OSError as error:
        raise ValueError(
            f"PMIX_RANK shows that a launcher has started this process, but it cannot be asked "
            f"among how many ({error}): set RANK and WORLD_SIZE, or pass rank= and size="
        ) from None


@contextmanager
def share(library: str, text: str, deadline: Deadline) -> Iterator[Callable[[int], str]]:
    """Post `text`, and give the means to wait for any rank's. A late one's is empty."""
    try:
        with _client(library, text) as look_up:

            def read(rank: int) -> str:
                pause = 0.002
                while not (found := look_up(rank)):
                    if rank and deadline.is_overdue():
                        break  # Once rank 0 listens, all ranks can hear who is missing.
                    deadline.attend([rank])
                    time.sleep(pause := min(pause * 1.3, 0.5))
                return found

            yield read
    except PlaitError:  # A StallError is an OSError too.
        raise
    except OSError as error:
        raise PlaitError(str(error)) from None


def _client(library: str, text: str) -> AbstractContextManager[Callable[[int], str]]:
    in_use = any(ctypes.CDLL(path).PMIx_Initialized() for path in ancestors.libraries(*_NAMES))
    is_version_4 = "OMPI_COMM_WORLD_SIZE" in os.environ and "OMPI_VERSION" not in os.environ
    return (_in_process if in_use or is_version_4 else _in_child)(library, text)


@contextmanager
def _in_process(library: str, text: str) -> Iterator[Callable[[int], str]]:
    client, owner = pmix_client.Client(library, text), os.getpid()
    # mpirun fails a job whose rank ends without leaving. The library counts its users.
    atexit.register(lambda: client.close() if os.getpid() == owner else None)
    yield client.look_up


@contextmanager
def _in_child(library: str, text: str) -> Iterator[Callable[[int], str]]:
    from subprocess import PIPE, Popen, TimeoutExpired

    command = [sys.executable, "-I", "-S", pmix_client.__file__, library]
    child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0)

    def tell(line: object) -> None:
        assert child.stdin
        with suppress(BrokenPipeError):  # The next answer says why.
            child.stdin.write(f"{line}\n".encode())

    def look_up(rank: int) -> str:
        assert child.stdout and child.stderr
        tell(rank)
        if not (answer := child.stdout.readline()):
            raise OSError(child.stderr.read().decode(errors="replace").strip() or "PMIx crashed")
        return answer.decode().strip()

    with child:
        try:
            tell(text)
            yield look_up
        finally:
            with suppress(TimeoutExpired):
                child.communicate(timeout=_FAREWELL_SECONDS)
            child.kill()
