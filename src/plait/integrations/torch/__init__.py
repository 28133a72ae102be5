"""The `torch.distributed` backend named "plait".

Every `import torch` ends by loading this module and calling `register`. So it imports nothing
heavy, and nothing of PyTorch's at the top: that would be circular for whoever imports it first.
"""

import logging
from collections import UserList
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from plait._util.text import may_be_on
from plait.integrations.torch import _compat
from plait.integrations.torch.names import DEVICE_TYPES, NAME


class _Devices(UserList[str]):
    """Those that the backend claims. Parts of PyTorch put their tensors on any GPU listed here.

    Counting the GPUs loads a vendor's library, so it waits until a program asks for Plait.
    """

    def __init__(self, devices: Iterable[str] | None = None) -> None:
        if devices is not None:  # As for a slice.
            super().__init__(devices)

    @cached_property
    def data(self) -> list[str]:  # type: ignore[override]
        import torch

        return list(DEVICE_TYPES) if torch.cuda.device_count() else ["cpu"]


def register() -> None:
    """Make `init_process_group("plait")` work, and apply PLAIT_REPLACE_GLOO if it is set.

    Without that setting it only adds the name. It never raises, as that would fail the import.
    """
    try:
        import torch.distributed as dist

        if not dist.is_available():
            return
        if NAME not in dist.Backend.backend_list:
            _compat.register_backend(NAME, _create)
            dist.Backend.backend_capability[NAME] = _Devices()  # type: ignore[assignment]
            if not _compat.has_backend_class():
                _compat.defer_plugin(NAME, _review_requests)
        # A bad value counts as set, so that the first group reports it.
        if may_be_on("PLAIT_REPLACE_GLOO"):
            from plait.integrations.torch.groups import replace_gloo

            replace_gloo(announce=True)
    except Exception as error:
        # Not `warnings.warn`, which a filter can turn into an exception.
        logging.getLogger(__name__).warning("PyTorch refused the %r backend: %r", NAME, error)


def _review_requests() -> None:
    from plait.integrations.torch.groups import review_requests

    review_requests()


def _create(given: Any, options: object) -> Any:
    from plait.integrations.torch.groups import create

    return create(given, options)
