"""Makes Plait's groups in the way of the installed PyTorch, and in Gloo's place when asked to.

PLAIT_REPLACE_GLOO loads this module with every `import torch`, so the rest is imported on demand.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from plait.integrations.torch import _compat
from plait.integrations.torch.names import NAME

_announced: set[str] = set()
_replaces_gloo = _announces = False


def implementation() -> ModuleType:
    """The module whose `create` and `standalone_group` suit this PyTorch."""
    from plait.runtime.engine import require_engine

    _compat.require(_compat.MIN_FOR_BACKEND, f'The "{NAME}" backend')
    require_engine()
    if _compat.has_backend_class():
        from plait.integrations.torch import backend

        return backend
    from plait.integrations.torch.legacy import _compat as legacy

    return legacy


def create(given: Any, options: object) -> Any:
    """What PyTorch calls for a backend that is registered with `extended_api`."""
    module = implementation()
    if not _compat.has_backend_class():
        review_requests()
    return module.create(given, options)


def replace_gloo(*, announce: bool) -> None:
    """From now on, serve the requests for Gloo. All ranks must call it, to choose alike."""
    global _replaces_gloo, _announces
    _replaces_gloo, _announces = True, _announces or announce
    if _compat.has_backend_class():
        _compat.register_backend("gloo", _create_for_gloo)
    else:
        review_requests()


def _create_for_gloo(given: Any, options: object) -> Any:
    _announce(given.group_rank)
    return create(given, options)


@functools.cache
def review_requests() -> None:
    """Before PyTorch 2.14, a backend can neither share a group nor take another's name."""

    def choose(asked: str, rank: int | None) -> str:
        if NAME in asked:  # Here, ranks outside the group refuse it too.
            implementation().refuse_mixed(asked)
        if not (_replaces_gloo and (asked == "undefined" or "gloo" in asked)):
            return asked
        _compat.require(_compat.MIN_FOR_BACKEND, "PLAIT_REPLACE_GLOO")
        chosen: str = implementation().in_place_of_gloo(asked)
        if chosen == NAME:
            _announce(rank)
        elif "cpu:gloo" in asked:
            _announce(rank, f'but "{asked}" keeps Gloo before PyTorch 2.14')
        return chosen

    _compat.choose_backends(choose, NAME)


def _announce(rank: int | None, news: str = "so Plait serves the requests for Gloo") -> None:
    """A program may have inherited the setting without knowing."""
    if _announces and rank == 0 and news not in _announced:
        print(f"plait: PLAIT_REPLACE_GLOO is set, {news}", file=sys.stderr, flush=True)
    _announced.add(news)
