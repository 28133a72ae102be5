"""What makes a collective that is written in Python behave like a native one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from plait import _native


@contextmanager
def checking(comm: _native.Communicator, name: str) -> Iterator[None]:
    """A collective that is refused in here uses up its number, as one that the engine refuses."""
    try:
        yield
    except BaseException:
        _native.refuse(comm, name)
        raise


def then(call: Callable[..., Any], convert: Callable[[Any], object], async_op: bool) -> Any:
    """Make a native call, and convert its result unless that is None."""

    def finish(result: object) -> object:
        return None if result is None else convert(result)

    if not async_op:
        return finish(call())
    work = call(async_op=True)
    _native.convert_result(work, finish)
    return work
