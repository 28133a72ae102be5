"""Pass on to the supervisor the signals that the launcher gets.

The job has a session of its own, so a key pressed at the terminal reaches it by this way only, and
so exactly once.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from plait.runtime.launcher.supervisor import ENDING_SIGNALS, SIGNALS


@contextmanager
def blocked() -> Iterator[None]:
    """Block the supervisor's signals. A process or thread started meanwhile inherits the block."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def forwarded(send: Callable[[int], None]) -> Iterator[list[int]]:
    """Forward signals for a while. The list gains those that ask for the job's end."""
    received: list[int] = []

    def end(number: int, _: FrameType | None) -> None:
        received.append(number)
        send(number)

    def suspend(number: int, _: FrameType | None) -> None:
        send(number)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # Returns after `fg` or `bg`.
        signal.signal(number, suspend)
        send(signal.SIGCONT)

    handlers = dict.fromkeys(ENDING_SIGNALS, end) | {signal.SIGTSTP: suspend}
    if threading.current_thread() is not threading.main_thread():
        handlers.clear()  # Python allows no others; the job still ends with the process.
    for number in (signal.SIGHUP, signal.SIGTSTP):
        if signal.getsignal(number) == signal.SIG_IGN:  # As `nohup` leaves it.
            handlers.pop(number, None)
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
