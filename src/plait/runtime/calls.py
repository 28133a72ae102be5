"""What makes a collective that is written in Python behave like a native one."""

from collections.abc import Iterator
from contextlib import contextmanager

from plait import _native


@contextmanager
def checking(comm: _native.Communicator, name: str) -> Iterator[None]:
    """A collective that is refused in here uses up its number, as one that the engine refuses."""
    try:
        yield
    except BaseException:
        _native.refuse(comm, name)
        raise
