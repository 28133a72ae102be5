"""What happened in a round, in one file that every process appends to."""

import json
import os
import tempfile
import time
from typing import NamedTuple


class Event(NamedTuple):
    """`what` is one of these.

    init, shrink   The rank begins that.
    joined         It has a new communicator.
    worked         A roll call, and all checked calls before it, have returned.
    error          A PlaitError of class `kind`, naming `ranks`, ended a call.
    gave up        The same for `init` or `shrink`, which leaves the rank no communicator.
    wrong          The array `kind`, a result or an input, holds something else.
    closed         It has left in good order.
    struck         Its fault strikes at `time`, which may be a moment after this is written.
    spared         Its fault is a mismatch, and it has no peer left to disagree with.
    healed         Its stop or its host's cut is over.
    ended          Its process has ended, with the status `kind`.
    hung           It had not settled by the deadline.
    late           The machine woke the round's own process late, having been due at `since`.
    """

    time: float  # CLOCK_MONOTONIC, which all processes have in common.
    rank: int
    what: str
    # The members of the rank's communicator, after those of each parent. Here and in `ranks`,
    # all are numbered as in the first.
    lineage: tuple[tuple[int, ...], ...] = ()
    since: float = 0.0  # When the step that this ends began.
    kind: str = ""
    ranks: tuple[int, ...] = ()
    text: str = ""

    @property
    def members(self):
        return self.lineage[-1]


class Log:
    """An event is one write, so a rank that is killed or stopped leaves none in part."""

    def __init__(self):
        self.events = []
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._read = 0

    def write(self, rank, what, *, after=0.0, **fields):
        event = Event(time.monotonic() + after, rank, what, **fields)
        self._file.write(json.dumps(event).encode() + b"\n")

    def news(self):
        *lines, _ = os.pread(self._file.fileno(), 1 << 22, self._read).split(b"\n")
        self._read += sum(len(line) + 1 for line in lines)
        found = [Event(*json.loads(line)) for line in lines]
        found = [
            event._replace(lineage=tuple(map(tuple, event.lineage)), ranks=tuple(event.ranks))
            for event in found
        ]
        self.events += found
        return found

    def close(self):
        self._file.close()


def tell(events):
    """For people. Of roll calls in a row, only the first is shown."""
    lines, last = [], {}
    for event in sorted(events):
        if not event.what == last.get(event.rank) == "worked":
            where = f"in {list(event.members)}" if event.lineage else ""
            named = f"naming {list(event.ranks)}" if event.ranks else ""
            words = [event.what, where, event.kind, named, event.text.replace("\n", " | ")]
            when = event.time - events[0].time
            lines.append(f"{when:8.3f}  rank {event.rank}  {' '.join(filter(None, words))}")
        last[event.rank] = event.what
    return "\n".join(lines)
