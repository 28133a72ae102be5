"""Builds driver.cpp and talks to it."""

import fcntl
import os
import re
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]

# A gap that puts a buffer's last byte right before an inaccessible page.
AT_END = -1

# In place of a target's buffer number.
ABSENT = -1

REDUCTION, CONVERSION = range(2)


def _enumerators(name: str, file: str) -> list[str]:
    header = re.sub(r"//.*", "", (ROOT / "native" / file).read_text())
    body = re.search(rf"enum class {name}\b[^{{]*{{([^}}]*)}}", header)
    assert body, f"{file} has no enum {name}"
    return re.findall(r"[a-z]\w*", body[1])


# Read from the header, so that a new type or operator cannot go untested.
TYPES = _enumerators("DataType", "kernels/reduce.h")
OPERATORS = _enumerators("Operator", "constants.h")
PRECISIONS = _enumerators("Precision", "constants.h")


def build(name: str, *options: str) -> Path:
    """Bring a cached build up to date, and return its folder."""
    folder = ROOT / "build" / "kernel-tests" / name
    folder.mkdir(parents=True, exist_ok=True)
    # CMake may be installed in a virtual environment that is not activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    commands = [
        ["cmake", "-S", HERE, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options],
        ["cmake", "--build", folder],  # CMAKE_BUILD_PARALLEL_LEVEL sets the number of jobs.
    ]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several test processes may share the folder.
        for command in commands:
            subprocess.run(command, check=True, env={**os.environ, "PATH": path})
    return folder


def instruction_sets(*command: str | Path) -> tuple[str, list[str]]:
    """The set that `find_kernel` serves, and all usable ones."""
    served, *usable = subprocess.check_output(command, text=True).split()
    return served, usable


class Driver:
    """The kernels of one instruction set, in a child process that checks their memory accesses."""

    def __init__(self, *command: str | Path, emulated: bool = False) -> None:
        self.emulated = emulated
        self._command = command
        self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self) -> None:
        self._process.communicate()

    def call(
        self,
        type_: str,
        op: str,
        buffers: np.ndarray,
        sources: Sequence[int],
        targets: Sequence[int],
        *,
        divisor: int = 1,
        gaps: Sequence[int] | None = None,
        odd_mode: bool = False,
    ) -> np.ndarray | None:
        """Run a kernel on rows of bytes; return all rows afterwards, or None if there is none."""
        count, size = buffers.shape
        numbers = [TYPES.index(type_), OPERATORS.index(op), divisor, odd_mode, size, count]
        numbers += [len(sources), len(targets), *(gaps or [AT_END] * count), *sources, *targets]
        reply = self._ask(
            f"{op} of {size} bytes of {type_}", [REDUCTION, *numbers], buffers.tobytes(), 1
        )
        return reply[1:].reshape(buffers.shape) if reply[0] else None

    def convert(
        self,
        type_: str,
        precision: str,
        elements: int,
        buffers: Sequence[np.ndarray],
        sources: Sequence[int],
        is_quantized: Sequence[bool],
        *,
        quantized_target: int = ABSENT,
        plain_target: int = ABSENT,
        divisor: int = 1,
        gaps: Sequence[int] | None = None,
        odd_mode: bool = False,
    ) -> tuple[list[int], list[np.ndarray]]:
        """Run a codec; return its sizes, zero if there is none, and each buffer's bytes."""
        sizes = [buffer.nbytes for buffer in buffers]
        numbers = [CONVERSION, TYPES.index(type_), PRECISIONS.index(precision), divisor, odd_mode]
        numbers += [elements, len(buffers), len(sources), quantized_target, plain_target]
        for size, gap in zip(sizes, gaps or [AT_END] * len(sizes), strict=True):
            numbers += [size, gap]
        reply = self._ask(
            f"{elements} of {type_} in {precision}",
            [*numbers, *sources, *is_quantized],
            b"".join(buffer.tobytes() for buffer in buffers),
            3,
        )
        return reply[:3].tolist(), np.split(reply[3:], np.cumsum(sizes)[:-1])

    def _ask(self, what: str, numbers: Sequence[int], contents: bytes, header: int) -> np.ndarray:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(np.array(numbers, np.int64).tobytes() + contents)
        self._process.stdin.flush()
        reply = self._process.stdout.read(header + len(contents))
        if len(reply) != header + len(contents):
            self.close()
            status = self._process.returncode
            self._process = self._start()  # So that one crash fails one test.
            raise AssertionError(f"{what}: the driver's status is {status}")
        return np.frombuffer(reply, np.uint8)
