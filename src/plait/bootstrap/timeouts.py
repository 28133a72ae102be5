"""A timeout as callers give it, and the warning that comes before it."""

from datetime import timedelta
from numbers import Real

# A warning comes after half the timeout, or after so many seconds if that is sooner.
LATEST_WARNING = 60.0


def as_seconds(timeout: object) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, or math.inf for none, not {timeout}")
    return float(timeout)


def warning_delay(timeout: float) -> float:
    return min(timeout / 2, LATEST_WARNING)


def warn_of_wait(what: str, detail: str = "") -> None:
    import logging  # Most jobs never come here, and need not load it.

    message = f"plait: {what}, and goes on waiting until the timeout\n{detail}"
    logging.getLogger("plait").warning("%s", message.rstrip())


def wait_limit(timeout: float | timedelta | None) -> float:
    """The seconds of one `wait`, which may be none at all, or without a timeout for ever."""
    if timeout is None:
        return float("inf")
    return 0.0 if timeout in (0, timedelta(0)) else as_seconds(timeout)
