"""Pausing Python's collector of cycles."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collection() -> Iterator[None]:
    """Compiling and importing make many objects, and a full collection visits all that exist."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def stop_collection() -> None:
    """For a command that compiles and ends. It also spares the collections at exit."""
    gc.disable()
    atexit.register(gc.freeze)
