"""Keeps `torch.compile` out of the backend.

Within a compiled function, Dynamo tries to trace every Python frame that starts, even one that
C++ calls, and it fails on a process group. `torch.compiler.disable` would cost a microsecond a
call, and a second to import.
"""

from types import FunctionType
from typing import TypeVar

from plait.integrations.torch._compat import hide_from_dynamo

T = TypeVar("T")


def untraced(subject: T) -> T:
    """For a function, or for the methods that a class defines."""
    for function in vars(subject).values() if isinstance(subject, type) else [subject]:
        if isinstance(function, FunctionType):
            hide_from_dynamo(function)
    return subject
