"""Text for people to read, and text that they have typed. Any layer may import this cheaply."""

import os
from collections.abc import Iterable
from itertools import groupby

SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


def counted(count: int, noun: str) -> str:
    """As in "1 rank" or "3 ranks"."""
    return f"{count} {noun}{'s' if count != 1 else ''}"


def runs(numbers: set[int]) -> str:
    """As in "0-2, 5"."""
    spans = []
    for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(spans)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2, 5"."""
    distinct = set(numbers)
    return f"{noun}{'s' if len(distinct) != 1 else ''} {runs(distinct)}"


def alternatives(words: Iterable[str]) -> str:
    """As in "shm, fabric or tcp"."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def printable(text: str) -> str:
    """For a name that is kept, and so must not grow: each control character becomes "?"."""
    return "".join(c if c.isprintable() else "?" for c in text)


def visible(text: str) -> str:
    """With control characters escaped. They would steer a terminal, and XML cannot hold most."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_schedule_path(text: str) -> bool:
    """Whether a word that stands for an algorithm means a file, and not a built-in one's name."""
    return text.lower().endswith(".xml") or os.sep in text


def may_be_on(variable: str) -> bool:
    """For a plug-in that must not load the settings while it is idle, even to judge a bad value."""
    text = os.environ.get(variable, "").strip().lower()
    return SWITCH.get(text, bool(text))
