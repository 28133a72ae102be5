"""What makes a collective that is written in Python behave like a native one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `plait explain` imports this module, and needs no engine.
    from plait import _native


@contextmanager
def checking(comm: _native.Communicator, name: str) -> Iterator[None]:
    """A collective that is refused in here uses up its number, as one that the engine refuses."""
    try:
        yield
    except BaseException:
        comm._refuse(name)
        raise


def then(call: Callable[..., Any], convert: Callable[[Any], object], async_op: bool) -> Any:
    """Make a native call, and convert its result unless that is None."""

    def finish(result: object) -> object:
        return None if result is None else convert(result)

    if not async_op:
        return finish(call())
    work = call(async_op=True)
    work._then(finish)
    return work
