"""Keeps `torch.compile` out of the back end.

Within a compiled function, Dynamo tries to trace every Python frame that starts, even one that
C++ calls, and it fails on a process group. `torch.compiler.disable` would cost a microsecond a
call, and a second to import.
"""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

_SKIP_WITH_CALLEES = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)

T = TypeVar("T")


def untraced(subject: T) -> T:
    """For a function, or for the methods that a class defines."""
    for function in vars(subject).values() if isinstance(subject, type) else [subject]:
        if isinstance(function, FunctionType):
            set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
            vars(function)["_torchdynamo_disable"] = True  # So that no caller inlines it.
    return subject
