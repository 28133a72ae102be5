"""How commands end: the exit statuses, and one line where there would be a traceback."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import typer

from plait.errors import PlaitError
from plait.runtime.engine import MissingEngineError, require_engine

FAULT_FOUND = 1
WRONG_CALL = 2
_SIGPIPE = 13  # Windows has no name for it.


def fail(message: object, status: int = WRONG_CALL) -> NoReturn:
    # One write, so that the line stays whole among those of other ranks.
    with suppress(OSError):
        os.write(2, os.fsencode(f"plait: {message}\n"))
    raise typer.Exit(status)


@contextmanager
def reported_errors() -> Iterator[None]:
    """Turn the errors that a user can cause into a message and an exit status."""
    try:
        yield
    except BrokenPipeError:
        # End as any tool does before `| head`. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        raise typer.Exit(128 + _SIGPIPE) from None
    except (PlaitError, ChildProcessError) as error:
        fail(error, FAULT_FOUND)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
    except (TypeError, ValueError, MemoryError, MissingEngineError, ModuleNotFoundError) as error:
        fail(error)


def plain_warnings() -> None:
    """Each of Plait's own warnings as one line, once. A user's script keeps Python's form."""
    usual, package, shown = warnings.showwarning, Path(__file__).parents[1], set[str]()

    def show(message: Warning | str, category: type[Warning], filename: str, *rest: Any) -> None:
        if category is not UserWarning or not Path(filename).is_relative_to(package):
            usual(message, category, filename, *rest)
        elif str(message) not in shown:
            shown.add(str(message))
            with suppress(OSError):
                os.write(2, os.fsencode(f"warning: {message}\n"))

    warnings.showwarning = show  # type: ignore[assignment]


def needs_engine() -> None:
    """For commands that run or examine jobs, before their imports."""
    with reported_errors():
        require_engine()


def exit_on_signals() -> None:
    """For commands that start a job, which passes a signal back once it has ended."""

    def leave(number: int, _: FrameType | None) -> None:
        sys.exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, leave)
