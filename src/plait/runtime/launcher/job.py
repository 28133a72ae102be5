"""One job from start to end, as its caller sees it."""

import marshal
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from plait._util import memfd
from plait.runtime.launcher import placement, signals, supervisor
from plait.runtime.launcher.environment import job_environment, rank_environment
from plait.runtime.launcher.output import Destination, Stream, open_sinks, relay
from plait.runtime.pinning import Binding
from plait.topology.discovery import allowed_cores, core_quota

# How long a launcher that was told to end still waits for a reader to take the last output.
_DRAIN_SECONDS = 1.0


@dataclass(frozen=True)
class Failure:
    """A rank's bad end. As in `subprocess`, a negative `returncode` is a signal."""

    rank: int
    returncode: int

    @property
    def status(self) -> int:
        return self.returncode if self.returncode > 0 else 128 - self.returncode

    def __str__(self) -> str:
        if self.returncode > 0:
            return f"rank {self.rank} exited with status {self.returncode}"
        try:
            name = signal.Signals(-self.returncode).name
        except ValueError:
            name = f"signal {-self.returncode}"
        return f"rank {self.rank} was killed by {name}"


@dataclass(frozen=True)
class Outcome:
    """`status` is for a shell. Ranks that fail once the job is ending are not among `failures`."""

    status: int
    failures: tuple[Failure, ...] = ()


def launch(
    command: Sequence[str | os.PathLike[str]],
    ranks: int,
    *,
    bind: Binding | str | None = None,
    keep_going: bool = False,
    label: bool = True,
    env: Mapping[str, str] | None = None,
    stdout: Destination = 1,
    stderr: Destination = 2,
    grace: float = 1.0,
    kill_after: float = 3.0,
) -> Outcome:
    """Run `command` as each of `ranks` local ranks; return when all they started has ended.

    After a failure the other ranks have `grace` seconds to report their own errors, then get
    SIGTERM, and `kill_after` seconds later SIGKILL. With `keep_going` they run on instead, and each
    failure is announced on `stderr` as it happens.

    `stdout` and `stderr` are file descriptors, or functions that another thread calls with bytes.
    An error in writing ends the job and is raised here, as is Ctrl-C: any signal that ends the job
    is delivered to the caller again afterwards.
    """
    env = os.environ if env is None else env
    _check(command, ranks, env)
    if not (0 <= grace < math.inf and 0 <= kill_after < math.inf):
        raise ValueError("grace and kill_after must be finite and not negative")
    if bind is not None and bind not in tuple(Binding):
        raise ValueError(f"unknown binding {bind!r}; choose from {', '.join(Binding)}")
    cores = placement.find_cores(allowed_cores())
    cpus = placement.place(cores, ranks, None if bind is None else Binding(bind))
    threads = placement.threads_per_rank(cores, ranks, core_quota())
    _prepare_standard_streams()

    with ExitStack() as cleanup:
        job = _Job(stdout, stderr, keep_going, cleanup)
        orders = supervisor.Orders(
            launcher=os.getpid(),
            command=[os.fsencode(word) for word in command],
            environment=_encode(job_environment(env, ranks, threads)),
            ranks=[],
            reports=job.reports_in,
            keep_going=keep_going,
            grace=float(grace),
            kill_after=float(kill_after),
        )
        for rank in range(ranks):
            out, err = job.connect(f"[{rank:{len(str(ranks - 1))}}] " if label else "")
            variables, own = _encode(rank_environment(rank)), cpus[rank] if cpus else None
            orders["ranks"].append(
                supervisor.RankOrders(variables=variables, cpus=own, stdout=out, stderr=err)
            )
        received = job.run(orders)

    failures = tuple(job.failures)
    if received:
        signal.raise_signal(received[0])
    if failures:
        return Outcome(failures[0].status, failures)
    if received:
        return Outcome(128 + received[0])
    if job.error is not None:
        raise job.error
    return Outcome(0)


class _Job:
    """The supervisor, the pipes from it and its ranks, and the thread that reads them."""

    def __init__(
        self, stdout: Destination, stderr: Destination, announce: bool, cleanup: ExitStack
    ) -> None:
        self.failures: list[Failure] = []
        self.error: Exception | None = None
        self._announce = announce
        self._cleanup = cleanup
        self._write_ends = cleanup.enter_context(ExitStack())
        self._passed: list[int] = []
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._streams: list[Stream] = []
        self._stdout, self._stderr = open_sinks(stdout, stderr, self._give_up)
        self._reports_out, self.reports_in = self._pipe()

    def connect(self, label: str) -> tuple[int, int]:
        """Make one rank's standard output and standard error."""
        ends = []
        for sink in (self._stdout, self._stderr):
            read_end, write_end = self._pipe()
            self._streams.append(Stream(read_end, label.encode(), sink))
            ends.append(write_end)
        return ends[0], ends[1]

    def run(self, orders: supervisor.Orders) -> list[int]:
        """Wait for the job's end, and return the signals that asked for it."""
        reader = threading.Thread(target=self._relay, name="plait-output", daemon=True)
        with ExitStack() as stack:
            with signals.blocked():
                received = stack.enter_context(signals.forwarded(self._signal))
                process = self._supervisor = _start_supervisor(orders, self._passed)
                stack.callback(self._end_supervisor, process)
                self._write_ends.close()
                reader.start()
                self._cleanup.pop_all()  # The reader closes what it reads.
            if received:  # Another thread took a signal before there was a supervisor to tell.
                self._signal(received[0])
            process.wait()
            self._end_supervisor(process)
            deadline = math.inf
            while reader.is_alive() and time.monotonic() < deadline:
                reader.join(0.1)
                if received:
                    deadline = min(deadline, time.monotonic() + _DRAIN_SECONDS)
        return received

    def _pipe(self) -> tuple[int, int]:
        read_end, write_end = os.pipe()
        self._cleanup.callback(os.close, read_end)
        self._write_ends.callback(os.close, write_end)
        self._passed.append(write_end)
        return read_end, write_end

    def _relay(self) -> None:
        try:
            relay(self._streams, self._reports_out, self._record)
        finally:
            for fd in (self._reports_out, *(stream.fd for stream in self._streams)):
                os.close(fd)

    def _record(self, report: bytes) -> None:
        failure = Failure(*map(int, report.split()))
        self.failures.append(failure)
        if self._announce:
            self._stderr.say(f"plait: {failure}")

    def _signal(self, number: int) -> None:
        if self._supervisor is not None:
            self._supervisor.send_signal(number)

    def _give_up(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._signal(signal.SIGTERM)

    def _end_supervisor(self, process: "subprocess.Popen[bytes]") -> None:
        """Leave nothing behind, even if the wait was cut short or the supervisor was killed."""
        process.send_signal(supervisor.KILL_NOW)
        if process.wait() == 0:
            return
        # The kernel has killed the ranks with their parent, but not what they started.
        for other in supervisor.processes():
            if other.session == process.pid:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(other.pid, signal.SIGKILL)
        self.error = ChildProcessError("the process that keeps the ranks died, and they with it")


def _start_supervisor(
    orders: supervisor.Orders, passed: Sequence[int]
) -> "subprocess.Popen[bytes]":
    with open(memfd.create("plait-orders"), "w+b") as file:
        marshal.dump({**orders}, file)
        file.seek(0)
        return subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, str(file.fileno())],
            stdin=subprocess.DEVNULL if _in_background() else None,
            stdout=subprocess.DEVNULL,
            pass_fds=(file.fileno(), *passed),
            start_new_session=True,
        )


def _check(command: Sequence[str | os.PathLike[str]], ranks: int, env: Mapping[str, str]) -> None:
    if isinstance(command, str) or not command:
        raise TypeError("command must be a list: the program, then its arguments")
    if any("\0" in os.fspath(text) for text in (*command, *env, *env.values())):
        raise ValueError("the command and its environment cannot hold a null character")
    if ranks < 1:
        raise ValueError(f"a job needs at least one rank, not {ranks}")
    if shutil.which(command[0], path=env.get("PATH", os.defpath)) is None:
        raise FileNotFoundError(f"{os.fspath(command[0])} is not a program that can be run")


def _prepare_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
    # If one of the three is closed, a pipe would take its number and be mistaken for it.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _in_background() -> bool:
    """Job control can't reach another session, so rank 0 would take keys meant for the shell."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


def _encode(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
