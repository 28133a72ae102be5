"""A line on standard error about work that takes long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDRAWN, _LOGGED = 0.2, 5.0  # Seconds between two lines, on a terminal and elsewhere.


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    is_terminal, start = sys.stderr.isatty(), time.monotonic()
    due = start + (1.0 if is_terminal else _LOGGED)

    def show(text: str) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            line = f"{now - start:.0f} s: {text}"
            sys.stderr.write(f"\r{line[:79]}\x1b[K" if is_terminal else f"{line}\n")
            sys.stderr.flush()
            due = now + (_REDRAWN if is_terminal else _LOGGED)

    try:
        yield show
    finally:
        sys.stderr.write("\r\x1b[K" if is_terminal else "")
