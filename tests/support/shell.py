"""Run commands as a user would, with a deadline, and find what they left behind."""

import os
import re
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
ROOT = Path(__file__).parents[2]

# This Plait, and the tests themselves, wherever a process starts.
PYTHONPATH = os.pathsep.join(
    filter(None, [str(Path(plait.__file__).parents[1]), str(ROOT), os.getenv("PYTHONPATH")])
)

# How the variables begin that no job may inherit from whatever has started the tests.
LAUNCHERS = ("PLAIT_", "MASTER_", "TORCHELASTIC_", "OMPI_", "PMI", "SLURM_", "RANK", "WORLD_SIZE")


def environment():
    """For a process that a test starts."""
    dropped = (*LAUNCHERS, "OMP_NUM_THREADS", "PYTHONUNBUFFERED")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    # OpenBLAS's threads would spin for a third of the time that NumPy takes to import.
    own = {"PLAIT_TUNING": "off", "PYTHONPATH": PYTHONPATH, "OPENBLAS_NUM_THREADS": "1"}
    return inherited | own


def plait_after(source):
    """The command, with a time limit changed by `source` that a busy machine could pass."""
    return [
        sys.executable,
        "-c",
        f"{source}; import runpy; runpy.run_module('plait', {{}}, '__main__')",
    ]


def without_progress(stderr):
    """`plait simulate` and `plait synthesize` log their progress if the machine is slow."""
    return re.sub(r"(?m)^\d+ s: .*\n", "", stderr)


def wait_until(condition, seconds=DEADLINE, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the deadline passed"
        time.sleep(pause)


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
        self.env = environment() | {"STARTED_BY_TEST": f"{os.getpid()}:{folder}"}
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
