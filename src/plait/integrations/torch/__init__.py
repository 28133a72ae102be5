"""The `torch.distributed` backend named "plait".

Every `import torch` ends by loading this module and calling `register`. So it imports nothing
heavy, and nothing of PyTorch's at the top: that would be circular for whoever imports it first.
"""

import logging
import os
from typing import TYPE_CHECKING, Any

from plait.integrations.torch import _compat
from plait.integrations.torch.names import DEVICE_TYPES, NAME

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The spellings of the settings table, which is too heavy to load with every `import torch`.
_OFF = ("", "0", "false", "no", "off")


def register() -> None:
    """Make `init_process_group("plait")` work, and apply PLAIT_REPLACE_GLOO if it is set.

    Without that setting it only adds the name. It never raises, as that would fail the import.
    """
    try:
        import torch
        import torch.distributed as dist

        if not dist.is_available():
            return
        if NAME not in dist.Backend.backend_list:
            # Asking whether there is a GPU would start its driver, which forks cannot then use.
            has_cuda = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
            devices = list(DEVICE_TYPES) if has_cuda else ["cpu"]
            dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=devices)
            _compat.defer_plugin(NAME, _review_requests)
        # A bad value counts as set, so that the first group reports it.
        if os.environ.get("PLAIT_REPLACE_GLOO", "").strip().lower() not in _OFF:
            from plait.integrations.torch.selection import heed_replace_gloo

            heed_replace_gloo()
    except Exception as error:
        # Not `warnings.warn`, which a filter can turn into an exception.
        logging.getLogger(__name__).warning("PyTorch refused the %r backend: %r", NAME, error)


def _review_requests() -> None:
    from plait.integrations.torch.selection import review_requests

    review_requests()


def _create_group(request: Any, _options: object) -> "ProcessGroup":
    from plait.integrations.torch.selection import refuse_mixed, review_requests
    from plait.runtime.engine import require_engine

    _compat.require(_compat.MIN_FOR_BACKEND, f'The "{NAME}" backend')
    review_requests()
    refuse_mixed(_compat.backend_being_made())  # This request may have begun before the review.
    require_engine()
    from plait.integrations.torch import detours
    from plait.integrations.torch.group import PlaitGroup

    detours.install()
    return PlaitGroup(request)
