"""The ways in which a search can end without a schedule."""

from plait.errors import PlaitError


class Infeasible(PlaitError):
    """It is proved that no schedule meets the request."""


class OutOfTime(PlaitError, TimeoutError):
    """The time limit passed first. A schedule may or may not exist."""
