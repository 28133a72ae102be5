"""What the executor needs of a communicator's Python half, which lies above this package."""

from collections.abc import Callable
from typing import Any, NamedTuple

from plait.planner.spec import Constraints, PlanKey
from plait.settings import Settings


class Services(NamedTuple):
    name: str
    settings: Settings
    is_on_one_host: bool
    constraints: Callable[[PlanKey], Constraints]
    log: Callable[[str], None]
    # Every rank's value, given the communicator, a label for errors, and this rank's.
    exchange: Callable[[Any, str, object], Any]
    # A handle that notices if tensors get other memory, given one, them, the call's name and rank.
    watch: Callable[[Any, list[Any], str, int], Any]
    at_exit: Callable[[Callable[[], None]], None]
