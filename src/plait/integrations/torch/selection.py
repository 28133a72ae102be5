"""Reads the backend string of each new group, which PyTorch does not show to a backend.

All groups are made by one private function of PyTorch's. This wraps it, but only once the program
has named Plait or set PLAIT_REPLACE_GLOO.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from plait.integrations.torch import _compat
from plait.integrations.torch.names import DEVICE_TYPES, NAME

_announced: set[str] = set()
_heeds_setting = False


@functools.cache
def review_requests() -> None:
    _compat.wrap("make_group", _with_review)


def heed_replace_gloo() -> None:
    """Apply PLAIT_REPLACE_GLOO from now on.

    `review_requests` alone does not: only a group's members may have called it, and all ranks must
    choose alike.
    """
    global _heeds_setting
    _heeds_setting = True
    review_requests()


def refuse_mixed(asked: str) -> None:
    """PyTorch would let a backend that is written in Python take the others' devices too."""
    if ":" not in asked or NAME not in asked:
        return
    by_device = _compat.backends_by_device(asked)
    if NAME not in by_device.values():
        return
    if set(by_device.values()) != {NAME}:
        raise ValueError(
            f'The "{NAME}" backend cannot share a group with another backend, as "{asked}" '
            f'asks. Use "{NAME}" alone, or give each its own group: for example, start with '
            f'"nccl", and pass new_group(backend="{NAME}") to the calls on CPU tensors.'
        )
    if not by_device.keys() <= set(DEVICE_TYPES):
        raise ValueError(f'The "{NAME}" backend serves "cpu" and "cuda", and not "{asked}"')


def _with_review(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def review_and_create(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(create).bind(*arguments, **named)
        if not _compat.uses_torchcomms():  # Its backends do share a group, by device.
            call.arguments["backend"] = _choose(call.arguments["backend"], call.arguments)
        group, store = create(*call.args, **call.kwargs)
        _compat.restore_default_backend(group, call.arguments["backend"], NAME)
        return group, store

    return review_and_create


def _choose(asked: str, request: dict[str, Any]) -> str:
    refuse_mixed(asked)  # Here, ranks outside the group refuse it too.
    if not ((asked == "undefined" or "gloo" in asked) and _replaces_gloo()):
        return asked
    by_device = _compat.backends_by_device(asked)
    if by_device.get("cpu") != "gloo":
        return asked
    if set(by_device.values()) != {"gloo"}:
        _announce(f'PLAIT_REPLACE_GLOO does not apply to "{asked}", which keeps Gloo', request)
        return asked
    _compat.require(_compat.MIN_FOR_BACKEND, "PLAIT_REPLACE_GLOO")
    _announce("PLAIT_REPLACE_GLOO is set, so Plait serves the requests for Gloo", request)
    return NAME


def _replaces_gloo() -> bool:
    if not (_heeds_setting and os.environ.get("PLAIT_REPLACE_GLOO")):
        return False
    from plait.settings import read_settings

    return read_settings().replace_gloo


def _announce(news: str, request: dict[str, Any]) -> None:
    if news not in _announced and request["group_rank"] == 0:
        print(f"plait: {news}", file=sys.stderr, flush=True)
    _announced.add(news)
