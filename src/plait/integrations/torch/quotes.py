"""A future passes on only the text of its error. This finds the error again from that."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

from plait import PlaitError

# Copies, whose lack of a traceback keeps no tensors alive. All calls of a group fail alike.
_recent: deque[PlaitError] = deque(maxlen=64)


def remembering(function: Callable[[], object]) -> object:
    """Call `function` for a future."""
    try:
        return function()
    except PlaitError as error:
        _recent.appendleft(copy.copy(error))
        raise


def unquoting(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, which waits for futures."""
    try:
        return function(*arguments)
    except RuntimeError as quote:
        for error in _recent.copy():
            if f"{type(error).__name__}: {error}" in str(quote):
                raise copy.copy(error) from None
        raise
