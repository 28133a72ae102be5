"""Reads the back-end string of each new group, which PyTorch does not show to a back end.

All groups are made by one private function of PyTorch's, and this wraps it. It is loaded by
`import torch`.
"""

import functools
import inspect
import os
import sys
from typing import Any

from plait.integrations.torch import DEVICE_TYPES, NAME

_announced: set[str] = set()


def review_requests(c10d: Any) -> None:
    create = c10d._new_process_group_helper
    if hasattr(create, "reviewed_by_plait"):
        return

    @functools.wraps(create)
    def review_and_create(*arguments: Any, **named: Any) -> Any:
        if c10d._use_torchcomms_enabled():  # Its back ends do share a group, by device.
            return create(*arguments, **named)
        call = inspect.signature(create).bind(*arguments, **named)
        call.arguments["backend"] = _choose(c10d, call.arguments["backend"], call.arguments)
        group, store = create(*call.args, **call.kwargs)
        _restore_default(c10d, group, call.arguments["backend"])
        return group, store

    review_and_create.reviewed_by_plait = True  # type: ignore[attr-defined]
    c10d._new_process_group_helper = review_and_create


def _choose(c10d: Any, asked: str, request: dict[str, Any]) -> str:
    replaces = (asked == "undefined" or "gloo" in asked) and _replaces_gloo()
    if not replaces and not (":" in asked and NAME in asked):
        return asked
    by_device = c10d.BackendConfig(asked).get_device_backend_map()
    if NAME in by_device.values():
        # PyTorch would let a back end that is written in Python take the others' devices too.
        if set(by_device.values()) != {NAME}:
            raise ValueError(
                f'The "{NAME}" back end cannot share a group with another back end, as "{asked}" '
                f'asks. Use "{NAME}" alone, or give each its own group: for example, start with '
                f'"nccl", and pass new_group(backend="{NAME}") to the calls on CPU tensors.'
            )
        if not by_device.keys() <= set(DEVICE_TYPES):
            raise ValueError(f'The "{NAME}" back end serves "cpu" and "cuda", and not "{asked}"')
    elif replaces and by_device.get("cpu") == "gloo":
        if set(by_device.values()) == {"gloo"}:
            _announce("PLAIT_REPLACE_GLOO is set, so Plait serves the requests for Gloo", request)
            return NAME
        _announce(f'PLAIT_REPLACE_GLOO does not apply to "{asked}", which keeps Gloo', request)
    return asked


def _replaces_gloo() -> bool:
    if not os.environ.get("PLAIT_REPLACE_GLOO"):
        return False
    from plait.runtime.settings import read_settings

    return read_settings().replace_gloo


def _announce(news: str, request: dict[str, Any]) -> None:
    if news not in _announced and request["group_rank"] == 0:
        print(f"plait: {news}", file=sys.stderr, flush=True)
    _announced.add(news)


def _restore_default(c10d: Any, group: Any, asked: str) -> None:
    """Once any outside back end is registered, PyTorch 2.13 leaves "cpu:gloo" without a default."""
    plain = type(group) is c10d.ProcessGroup
    if plain and ":gloo" in asked and group.name() == "undefined":
        group._set_default_backend(c10d.ProcessGroup.BackendType.GLOO)
