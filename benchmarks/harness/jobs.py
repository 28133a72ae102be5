"""A job: ranks that stay alive for a whole section, asleep on a socket until asked to work."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from plait.runtime.launcher.environment import free_port

BENCHMARKS = Path(__file__).resolve().parents[1]
TIMEOUT = 600.0  # Seconds for one answer; the first may include downloading a model.
GRACE = 5.0  # Seconds for a job to end by itself.


class JobError(Exception):
    """A contender could not be set up, died, hung or gave a wrong result."""


@dataclass(frozen=True)
class Launcher:
    """A command that starts one or all of a job's ranks, up to and including their interpreter."""

    command: list[str]
    environment: dict[str, str]


def separate_cores() -> list[int]:
    """The processors allowed to us, less those that are further threads of a core."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


def two_cores() -> list[int]:
    if len(cores := separate_cores()) < 2:
        raise JobError("the comparison needs two cores")
    return cores[:2]


def direct(size: int, settings: Mapping[str, str] | None = None) -> list[Launcher]:
    """One for each rank, with the variables that torchrun sets and then `settings`."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))
    own = [dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(size)]
    return [Launcher([sys.executable], {**common, **each, **(settings or {})}) for each in own]


class Job:
    """`size` ranks of a program in ranks/, dealt in turn to `cores`: by default, the same two.

    It has `timeout` seconds to start, and as long for each answer.
    """

    pins = True  # Otherwise every rank of every job may run on all of the job's cores.

    def __init__(
        self,
        name: str,
        size: int,
        program: Sequence[str],
        launchers: Sequence[Launcher] = (),
        inherit: Sequence[int] = (),
        cores: Sequence[int] = (),
        timeout: float = TIMEOUT,
        cores_each: int = 1,
    ) -> None:
        self.name, self.cores, self.timeout = name, cores or two_cores(), timeout
        self.cores_each = cores_each
        self._asked = time.monotonic()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.links: dict[int, socket.socket] = {}
        self.folder = tempfile.TemporaryDirectory(prefix="plait-compare-")
        self.log = Path(self.folder.name, "log")
        try:
            self._start(size, program, launchers or direct(size), inherit)
        except BaseException:
            self.close(grace=0)
            raise

    def _start(
        self,
        size: int,
        program: Sequence[str],
        launchers: Sequence[Launcher],
        inherit: Sequence[int],
    ) -> None:
        address = f"{self.folder.name}/socket"
        names, each = list(map(str, self.cores)), self.cores_each if self.pins else len(self.cores)
        cores = ",".join("+".join(names[at : at + each]) for at in range(0, len(names), each))
        arguments = ["-m", "ranks", address, cores, *program]
        folders = [BENCHMARKS, BENCHMARKS.parent, BENCHMARKS.parent / "examples"]
        path = [*map(str, folders), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PLAIT_TUNING": "off",
        }
        with (
            socket.create_server(address, family=socket.AF_UNIX) as door,
            self.log.open("w") as log,
        ):
            for launcher in launchers:
                process = subprocess.Popen(
                    launcher.command + arguments,
                    env=environment | launcher.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=inherit,
                    # Not a session: the scheduler may treat each as a unit, and a rank that yields
                    # would then not let another on its core run.
                    process_group=0,
                )
                self.processes.append(process)
            while len(self.links) < size:
                self._await(door)
                link, _ = door.accept()
                self.links[self._read(link)] = link

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of every rank's program, and return the answers by rank."""
        request = json.dumps([method, arguments]).encode() + b"\n"
        self._asked = time.monotonic()
        try:
            for link in self.links.values():
                link.sendall(request)
            return [self._read(self.links[rank]) for rank in sorted(self.links)]
        except ConnectionError:
            raise self._failure("lost a rank") from None

    def _read(self, link: socket.socket) -> Any:
        line = b""
        while not line.endswith(b"\n"):
            self._await(link)
            if not (more := link.recv(1 << 16)):
                raise self._failure("lost a rank")
            line += more
        return json.loads(line)

    def _await(self, link: socket.socket) -> None:
        # Waking more often would disturb the ranks, which have every core.
        while not select.select([link], [], [], 1.0)[0]:
            if any(process.poll() is not None for process in self.processes):
                raise self._failure("ended early")
            if time.monotonic() > self._asked + self.timeout:
                raise self._failure(f"gave no answer in {self.timeout:.0f} s")

    def _failure(self, what: str) -> JobError:
        time.sleep(0.5)  # A rank's socket closes before its traceback is written.
        return JobError(f"{self.name} {what}. Its output:\n{self.log.read_text()[-4000:]}")

    def close(self, grace: float = GRACE) -> None:
        for link in self.links.values():
            link.close()
        # SIGTERM comes before SIGKILL so that an MPI launcher can take its ranks with it.
        for wait, ending in ((grace, signal.SIGTERM), (GRACE, signal.SIGKILL)):
            deadline = time.monotonic() + wait
            for process in self.processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0.0, deadline - time.monotonic()))
                if process.returncode is None:
                    os.killpg(process.pid, ending)
        for process in self.processes:
            process.wait()
        self.folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(GRACE if kind is None else 0)
