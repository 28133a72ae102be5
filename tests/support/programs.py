"""Runs launchers and their daemons in a cluster's places, under a deadline, and ends them all."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.shell import ROOT, environment

EXAMPLES = ROOT / "examples/launchers"
RANK = [sys.executable, Path(__file__).with_name("rank.py")]
DEADLINE = 120

_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


def need(program, package):
    return shutil.which(program, path=_PATH) or pytest.skip(f"this needs {package}")


def add_docker0(*places):
    """The same address on each, as Docker gives them. It leads nowhere."""
    for place in places:
        place.configure(
            "ip link add docker0 type bridge",
            "ip address add 172.17.0.1/16 dev docker0",
            "ip link set docker0 up",
        )


class Program:
    def __init__(self, command, env):
        # Not a pipe, which a daemon would hold open or fill.
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def said(self):
        self._output.seek(0)
        return self._output.read()

    def finish(self, succeeds=True):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(DEADLINE)
        status = self.process.returncode
        assert status is not None and (status == 0) == succeeds, f"{status}: {self.said()}"
        return self.said()

    def end(self):
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.process.poll() is None:
                os.killpg(self.process.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(3)
        self._output.close()


class Programs:
    def __init__(self, **variables):
        self._started = []
        own = {"PATH": _PATH, "PLAIT_TIMEOUT": str(DEADLINE / 2)}
        self.environment = environment() | own | variables

    def start(self, place, *command, **variables):
        self._started.append(Program([*place.prefix(), *command], self.environment | variables))
        return self._started[-1]

    def run(self, place, *command, succeeds=True, **variables):
        return self.start(place, *command, **variables).finish(succeeds)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self._started:
            self._started.pop().end()
