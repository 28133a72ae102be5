"""The store of MPICH's mpirun: version 1 of PMI, in lines of text.

The connection is inherited, and is shared with any MPI library in this process.
"""

import atexit
import ctypes
import os
import select
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from plait.bootstrap.deadline import TICK, Deadline
from plait.bootstrap.launchers import ancestors
from plait.errors import PlaitError

_LONGEST_LINE = 1 << 16
_FAREWELL_SECONDS = 5.0


@contextmanager
def share(rank: int, text: str, deadline: Deadline) -> Iterator[Callable[[int], str]]:
    """Post `text`, wait until all ranks have, and give the means to read any rank's."""
    if _mpi_says("MPI_Finalized"):
        raise PlaitError("MPI_Finalize has closed the connection to the launcher")
    server = _Server(deadline)
    if not _mpi_says("MPI_Initialized"):
        server.ask("init", pmi_version=1, pmi_subversion=1)
    name = server.ask("get_my_kvsname").get("kvsname")
    server.ask("put", kvsname=name, key=f"plait-{rank}", value=text)
    server.ask("barrier_in")
    atexit.register(server.leave, os.getpid())
    yield lambda peer: server.ask("get", kvsname=name, key=f"plait-{peer}").get("value", "")


class _Server:
    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        text = os.environ.get("PMI_FD", "")
        with suppress(OSError, ValueError, OverflowError):
            self._descriptor = int(text)
            self._file = os.fstat(self._descriptor)
            if stat.S_ISSOCK(self._file.st_mode):
                return
        raise PlaitError(
            f"PMI_FD={text} is no connection to the launcher, so a wrapper may have closed it"
        )

    def ask(self, command: str, **arguments: object) -> dict[str, str]:
        words = (f"{name}={value}" for name, value in {"cmd": command, **arguments}.items())
        poller, line = select.poll(), b""
        poller.register(self._descriptor, select.POLLIN)
        try:
            os.write(self._descriptor, " ".join(words).encode() + b"\n")
            while not line.endswith(b"\n"):
                self._deadline.attend([], " at the launcher's barrier")
                if poller.poll(1000 * TICK):
                    line += (more := os.read(self._descriptor, _LONGEST_LINE))
                    if not more or len(line) > _LONGEST_LINE:
                        raise ConnectionResetError
        except ConnectionError:
            raise PlaitError("the launcher has closed its PMI connection") from None
        said = line.decode(errors="replace").strip()
        answer = dict(word.partition("=")[::2] for word in said.split())
        if answer.get("rc", "0") != "0":
            raise PlaitError(f"the launcher answered PMI's {command} with {said!r}")
        return answer

    def leave(self, owner: int) -> None:
        """mpirun kills the job if a rank that has used PMI ends without this.

        It also ends the connection, so it waits for the exit, and is left to MPI if that is in use.
        """
        with suppress(OSError, PlaitError):
            ours = os.getpid() == owner and os.path.samestat(self._file, os.fstat(self._descriptor))
            if ours and not _mpi_says("MPI_Initialized"):
                self._deadline = Deadline(_FAREWELL_SECONDS)
                self.ask("finalize")


def _mpi_says(question: str) -> bool:
    for path in ancestors.libraries("libmpi.", "libmpich.", "libmpi_abi.", "libmpi-"):
        with suppress(OSError, AttributeError):
            flag = ctypes.c_int()
            getattr(ctypes.CDLL(path), question)(ctypes.byref(flag))
            if flag.value:
                return True
    return False
