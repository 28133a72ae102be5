"""The parent of a job's ranks: starts them, reports their failures, and leaves nothing running.

It is a process of its own for three reasons. It can clean up after a launcher that was killed with
SIGKILL. It can adopt orphans, and so find daemons, without changing that for a program that calls
`launch`. And it keeps its deadlines while the launcher is stuck behind a slow reader of output.

It runs as a script with `-I -S`, so it must import nothing from Plait.
"""

import marshal
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn, TypedDict

# The supervisor starts with these blocked and takes them one at a time, so it needs no handlers.
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
KILL_NOW = signal.SIGUSR1
SIGNALS = (*ENDING_SIGNALS, KILL_NOW, signal.SIGTSTP, signal.SIGCONT, signal.SIGCHLD)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# A process may fork between being listed and being killed, so SIGKILL is sent in rounds.
_KILL_INTERVAL = 0.05
# One that survives them all belongs to another user or is stuck in the kernel.
_KILL_ROUNDS = 200
# Tools such as `timeout` signal a process and then its group. That is one request, not two.
_ECHO_SECONDS = 0.25


class RankOrders(TypedDict):
    variables: dict[bytes, bytes]
    cpus: list[int] | None
    stdout: int
    stderr: int


class Orders(TypedDict):
    launcher: int
    command: list[bytes]
    environment: dict[bytes, bytes]
    ranks: list[RankOrders]
    reports: int  # Takes a line "RANK RETURNCODE" for each failure.
    keep_going: bool
    grace: float
    kill_after: float


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int


def processes() -> Iterator[Process]:
    """Every process in sight; none where /proc numbers them for another PID namespace."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return
    except OSError:
        return
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):
            with open(f"/proc/{name}/stat", "rb") as file:
                # The command's name comes first, and may itself hold spaces and brackets.
                _, parent, group, session, *_ = file.read().rpartition(b")")[2].split()
            yield Process(int(name), int(parent), int(group), int(session))


def _descendants() -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in processes():
        children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def _prctl(option: int, value: int) -> None:
    import ctypes  # The launcher imports this module too, and has no use for it.

    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _become_rank(orders: Orders, rank: int, supervisor: int) -> NoReturn:
    own, command = orders["ranks"][rank], orders["command"]
    try:
        os.dup2(own["stdout"], 1)
        os.dup2(own["stderr"], 2)
        if rank > 0:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        # A group, not a session: the scheduler may treat sessions as units, and a rank that
        # yields could then not hand its core to a peer.
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != supervisor:
            os._exit(1)
        if own["cpus"] is not None:
            os.sched_setaffinity(0, own["cpus"])
        # Python ignores the first two, which the command would inherit, and catches the third.
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvpe(command[0], command, orders["environment"] | own["variables"])
    except OSError as error:
        os.write(2, os.fsencode(f"cannot start {os.fsdecode(command[0])}: {error.strerror}\n"))
    finally:
        os._exit(127)


class Supervisor:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._ranks: dict[int, int] = {}  # By process id; those still running.
        self._pending: list[tuple[float, int]] = []  # Signals to send, with their times.
        self._ending = False
        self._asked_at: float | None = None

    def run(self) -> None:
        self._start_ranks()
        first = 0
        while self._reap(first):
            if not self._ranks:
                self._end(self._orders["grace"])
            if not self._ending:
                info: signal.struct_siginfo | None = signal.sigwaitinfo(SIGNALS)
            elif self._pending:
                delay = self._pending[0][0] - time.monotonic()
                info = signal.sigtimedwait(SIGNALS, max(delay, 0))
            else:
                return
            first = 0
            if info is None:
                self._send(self._pending.pop(0)[1])
            elif info.si_signo == signal.SIGCHLD:
                first = info.si_pid
            else:
                self._obey(info.si_signo)

    def _start_ranks(self) -> None:
        supervisor = os.getpid()
        for rank, own in enumerate(self._orders["ranks"]):
            try:
                pid = os.fork()
            except OSError as error:
                os.write(own["stderr"], f"cannot start: {error.strerror}\n".encode())
                self._fail(rank, 127)
                self._end(0)
                return
            if pid == 0:
                _become_rank(self._orders, rank, supervisor)
            with suppress(OSError):  # Whichever of the two runs first makes the group.
                os.setpgid(pid, pid)
            self._ranks[pid] = rank
            os.close(own["stdout"])
            os.close(own["stderr"])

    def _reap(self, first: int) -> bool:
        """Collect the dead, and say whether any child is left.

        `waitpid` returns children in order of birth. Of several deaths only the earliest leaves
        its SIGCHLD pending, which tells the cause of a failure from the ranks that followed it.
        """
        target = first if first in self._ranks else -1
        while True:
            try:
                pid, status = os.waitpid(target, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0 and target == -1:
                return True
            target = -1
            rank = self._ranks.pop(pid, None)
            if rank is not None and status != 0:
                self._fail(rank, os.waitstatus_to_exitcode(status))

    def _fail(self, rank: int, returncode: int) -> None:
        if self._ending:
            return
        with suppress(BrokenPipeError):
            os.write(self._orders["reports"], b"%d %d\n" % (rank, returncode))
        if not self._orders["keep_going"]:
            self._end(self._orders["grace"])

    def _obey(self, number: int) -> None:
        now = time.monotonic()
        if number == signal.SIGTSTP:
            self._send(signal.SIGSTOP)
        elif number == signal.SIGCONT:
            self._send(signal.SIGCONT)
        elif number == KILL_NOW:
            self._kill_at(now)
        elif self._asked_at is None:
            self._asked_at = now
            self._send(number)
            if number == signal.SIGTERM:
                self._kill_at(now + self._orders["kill_after"])
            else:
                self._end(self._orders["grace"])
        elif now - self._asked_at > _ECHO_SECONDS:
            self._kill_at(now)

    def _end(self, grace: float) -> None:
        if not self._ending:
            due = time.monotonic() + grace
            self._kill_at(due + self._orders["kill_after"])
            self._pending.insert(0, (due, signal.SIGTERM))

    def _kill_at(self, due: float) -> None:
        self._ending = True
        self._pending = [(due + i * _KILL_INTERVAL, signal.SIGKILL) for i in range(_KILL_ROUNDS)]

    def _send(self, number: int) -> None:
        """Signal every process of the job once."""
        strays = [process.pid for process in _descendants() if process.group not in self._ranks]
        for target in (*(-pid for pid in self._ranks), *strays):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, number)
                if number in ENDING_SIGNALS:  # A stopped process would never see it.
                    os.kill(target, signal.SIGCONT)


def main() -> None:
    with open(int(sys.argv[1]), "rb") as file:
        orders: Orders = marshal.load(file)
    os.set_inheritable(orders["reports"], False)
    for own in orders["ranks"]:
        os.set_inheritable(own["stdout"], False)
        os.set_inheritable(own["stderr"], False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, exit statuses would be discarded.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, KILL_NOW)
    if os.getppid() == orders["launcher"]:
        Supervisor(orders).run()


if __name__ == "__main__":
    main()
