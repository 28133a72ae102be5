"""Run the `plait` command as a user would, with a deadline, and find what it left behind."""

import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import plait

DEADLINE = 60
PLAIT = [sys.executable, "-m", "plait"]


def plait_after(source):
    """The command, with a time limit changed by `source` that a busy machine could pass."""
    return [
        sys.executable,
        "-c",
        f"{source}; import runpy; runpy.run_module('plait', {{}}, '__main__')",
    ]


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the deadline passed"
        time.sleep(0.01)


def read_until(source, text, count=1):
    fd = source if isinstance(source, int) else source.fileno()
    deadline = time.monotonic() + DEADLINE
    seen = b""
    while seen.count(text) < count:
        assert select.select([fd], [], [], max(deadline - time.monotonic(), 0))[0], seen
        data = os.read(fd, 65536)
        assert data, seen
        seen += data
    return seen


class Shell:
    """Marks what it starts with a variable, which even a daemon inherits."""

    def __init__(self, folder):
        self.folder = folder
        self.deadline = DEADLINE
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name not in ("OMP_NUM_THREADS", "PYTHONUNBUFFERED") and not name.startswith("PLAIT_")
        }
        self.env["PLAIT_TUNING"] = "off"
        self.env["PYTHONPATH"] = str(Path(plait.__file__).parents[1])
        self.env["STARTED_BY_TEST"] = f"{os.getpid()}:{folder}"
        self._started = []

    def script(self, source, name="job.py"):
        header = "import os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"
        (self.folder / name).write_text(header + textwrap.dedent(source))
        return name

    def start(self, *args, program=PLAIT, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*program, *(arg if isinstance(arg, bytes) else str(arg) for arg in args)],
            cwd=self.folder,
            env=self.env | (env or {}),
            **pipes | options,
        )
        self._started.append(process)
        return process

    def finish(self, process, input=None):
        stdout, stderr = process.communicate(input, timeout=self.deadline)
        assert not self.running()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *args, **options):
        return self.finish(self.start(*args, **options))

    def running(self, *variables):
        """The processes left, or those of them with all of `variables`, each NAME=VALUE.

        One that is just starting a program shows no environment, so wait for what should be there.
        """
        marks = {f"STARTED_BY_TEST={self.env['STARTED_BY_TEST']}", *variables}
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if marks <= set(os.fsdecode(path.read_bytes()).split("\0")):
                    found.append(int(path.parent.name))
        return found

    def close(self):
        for pid in self.running():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            with process:
                process.kill()
