"""Waits for several asynchronous calls, of any communicators."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any

from plait import _native
from plait._native import Work
from plait.bootstrap.timeouts import wait_limit
from plait.errors import StallError

# Among several communicators, a thread works on each in turn, for this share of its wait so far.
_TURN_SHARE, _SHORTEST_TURN, _LONGEST_TURN = 1 / 16, 20e-6, 2e-3

# A call's timeout runs only while it is polled at least four times in that time.
_LONGEST_WAIT = 10e-3

_FEW = 64  # Among so many calls, the first that has ended is found.
_last_find = (0, 0)  # A list's id, and an index. It is only a hint, so threads may share it.


def wait_all(
    works: Iterable[Work | None], *, timeout: float | timedelta | None = None
) -> list[Any]:
    """Wait for every call, and return their results in order. An entry of None gives None.

    The first error is raised at once, and leaves the later calls running. So does the StallError
    after `timeout` seconds.
    """
    works = list(works)
    try:
        if timeout is None:
            return [work and work.wait() for work in works]
        deadline = time.monotonic() + wait_limit(timeout)
        return [work and work.wait(max(deadline - time.monotonic(), 0)) for work in works]
    except (StallError, KeyboardInterrupt):
        _give_up(works)
        raise


def wait_any(works: Sequence[Work | None], *, timeout: float | timedelta | None = None) -> int:
    """Return the index of a call that has ended. Its `wait` then gives the result, or raises.

    Entries of None are skipped, so a loop can put None in the place of each call that it has dealt
    with. After `timeout` seconds, raise StallError and leave the calls running.
    """
    limit = wait_limit(timeout)
    if (index := _find_ended(works)) is not None:
        return index
    try:
        return _await_any(works, limit)
    except (StallError, KeyboardInterrupt):
        _give_up(works)
        raise


def _give_up(works: Iterable[Work | None]) -> None:
    """So that the end of the program does not wait for them again."""
    for work in works:
        if type(work) is Work:
            _native.give_up(work)


def _await_any(works: Sequence[Work | None], limit: float) -> int:
    pending = [work for work in works if work is not None]
    if not pending:
        raise ValueError("wait_any needs at least one call to wait for")
    # One call stands for each communicator. Calls on a GPU can only be polled.
    native = [work for work in pending if type(work) is Work]
    turns: list[Work | None] = list(
        {_native.communicator_of(work): work for work in native}.values()
    )
    is_alone = len(turns) == 1 and len(native) == len(pending)
    start = time.monotonic()
    while True:
        for work in turns or [None]:
            # Counted first, so that an end during the search is not slept through.
            ends = _native.count_ends(work) if work else 0
            if (index := _find_ended(works)) is not None:
                return index
            if (waited := time.monotonic() - start) >= limit:
                raise StallError(f"none of {len(pending)} calls has ended after {limit:g} s", [])
            turn = min(max(waited * _TURN_SHARE, _SHORTEST_TURN), _LONGEST_TURN)
            seconds = min(_LONGEST_WAIT if is_alone else turn, limit - waited)
            _native.await_end(work, ends, seconds) if work else time.sleep(seconds)


def _find_ended(works: Sequence[Work | None]) -> int | None:
    """It goes on from its last find in the same list, or a loop over that would be quadratic."""
    global _last_find
    identity, start = _last_find
    count = len(works)
    start = min(start, count) if identity == id(works) and count > _FEW else 0
    for index in chain(range(start, count), range(start)):
        if (work := works[index]) is not None and work.done():
            _last_find = id(works), index
            return index
    return None
