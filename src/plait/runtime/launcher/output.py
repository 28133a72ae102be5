"""Merge the ranks' output so that no line holds text of two ranks.

Everything here is bytes: a rank may write any encoding, or none.
"""

import os
import re
import select
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Destination = int | Callable[[bytes], object]

# An unbuffered `print` makes several writes, so an unfinished line waits for its end. A person
# wants prompts and progress bars at once; a program wants whole lines, even from a busy machine.
_HOLD_FOR_TERMINAL = 0.1
_HOLD_OTHERWISE = 1.0
_HOLD_BYTES = 16 << 20

# The most that a pipe holds unless its writer is privileged, so one read empties it.
_READ_BYTES = 1 << 20

# A carriage return starts a line too, since what follows is drawn over the label.
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\r)(?=[^\r\n])")


@dataclass
class Cursor:
    """Whose unfinished line a destination shows."""

    owner: "Stream | None" = None


class Sink:
    """A destination that, once it has failed, says so once and swallows the rest."""

    def __init__(
        self, destination: Destination, cursor: Cursor, on_error: Callable[[Exception], None]
    ) -> None:
        self.cursor = cursor
        terminal = isinstance(destination, int) and os.isatty(destination)
        self.hold = _HOLD_FOR_TERMINAL if terminal else _HOLD_OTHERWISE
        self._destination: Destination | None = destination
        self._on_error = on_error

    def write(self, data: bytes) -> None:
        try:
            if isinstance(self._destination, int):
                _write_all(self._destination, data)
            elif self._destination is not None:
                self._destination(data)
        except Exception as error:
            self._destination = None
            self._on_error(error)

    def say(self, line: str) -> None:
        """Write a line of the launcher's own."""
        start = b"" if self.cursor.owner is None else b"\n"
        self.cursor.owner = None
        self.write(start + line.encode() + b"\n")


def open_sinks(
    stdout: Destination, stderr: Destination, on_error: Callable[[Exception], None]
) -> tuple[Sink, Sink]:
    """Two sinks, with one cursor if they lead to the same terminal or file."""
    if isinstance(stdout, int) and isinstance(stderr, int):
        same = os.path.sameopenfile(stdout, stderr)
    else:
        same = stdout == stderr
    cursor = Cursor()
    return Sink(stdout, cursor, on_error), Sink(stderr, cursor if same else Cursor(), on_error)


def _write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # Another user of the descriptor made it non-blocking.
            poller = select.poll()
            poller.register(fd, select.POLLOUT)
            poller.poll()


class Stream:
    """One rank's standard output or standard error."""

    def __init__(self, fd: int, label: bytes, sink: Sink) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.due: float | None = None  # When to show the held text, finished or not.
        self._label = label
        self._sink = sink
        self._held = bytearray()
        self._last = b"\n"

    def read(self) -> bool:
        """Pass on the whole lines that have arrived. False once the writers are gone."""
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return True
        if not data:
            self.finish()
            return False
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._held += lines + newline
            self.flush()
        self._held += rest
        if len(self._held) > _HOLD_BYTES:
            self.flush()
        elif self._held and self.due is None:
            self.due = time.monotonic() + self._sink.hold
        return True

    def flush(self) -> None:
        text = bytes(self._held)
        self._held.clear()
        self.due = None
        cursor = self._sink.cursor
        if text and cursor.owner is not self and self._last != b"\n":
            # Someone else has ended this line already.
            text = text.removeprefix(b"\n")
            self._last = b"\n"
        if not text:
            return
        start = b"" if cursor.owner in (None, self) else b"\n"
        labelled = self._with_labels(self._last + text)[1:]
        self._last = text[-1:]
        cursor.owner = None if self._last == b"\n" else self
        self._sink.write(start + labelled)

    def finish(self) -> None:
        # Without labels, the output of a lone writer stays byte for byte what it wrote.
        if self._label and (self._held or self._sink.cursor.owner is self):
            self._held += b"\n"
        self.flush()

    def _with_labels(self, text: bytes) -> bytes:
        if b"\r" in text:
            return _LINE_START.sub(self._label, text)
        return text[:-1].replace(b"\n", b"\n" + self._label) + text[-1:]


def relay(streams: Sequence[Stream], reports: int, on_report: Callable[[bytes], None]) -> None:
    """Serve the streams, and hand on each line from `reports`, until that is closed.

    The streams' own ends can't be the signal: a process outside the job may have been given one.
    """
    live = {stream.fd: stream for stream in streams}
    poller = select.poll()
    for fd in (*live, reports):
        poller.register(fd, select.POLLIN)
    unread = b""
    while True:
        now = time.monotonic()
        due = min((s.due for s in live.values() if s.due is not None), default=None)
        ready = dict(poller.poll(None if due is None else max(due - now, 0) * 1000))
        for fd, stream in list(live.items()):
            # A rank's last words go before the report of its death.
            if fd in ready or reports in ready:
                if not stream.read():
                    poller.unregister(fd)
                    del live[fd]
            # Only an idle stream is overdue; a busy one may just have waited for a slow reader.
            elif stream.due is not None and stream.due <= now:
                stream.flush()
        if reports in ready:
            data = os.read(reports, _READ_BYTES)
            if not data:
                break
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                on_report(line)
    for stream in live.values():
        stream.finish()
