"""The `torch.distributed` back end named "plait".

Every `import torch` ends by loading this module and calling `register`. So it imports nothing
heavy, and nothing of PyTorch's at the top: that would be circular for whoever imports it first.
"""

import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

NAME = "plait"

DEVICE_TYPES = ("cpu", "cuda")  # PyTorch calls ROCm's GPUs "cuda" too.


def register() -> None:
    """Make `init_process_group("plait")` work. It never raises, as that would fail the import."""
    try:
        import torch
        import torch.distributed as dist

        from plait.integrations.torch.selection import review_requests

        if dist.is_available():
            # Asking whether there is a GPU would start its driver, which forks cannot then use.
            devices = list(DEVICE_TYPES) if torch._C._has_cuda else ["cpu"]
            dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=devices)
            review_requests(dist.distributed_c10d)
    except Exception as error:
        # Not `warnings.warn`, which a filter can turn into an exception.
        logging.getLogger(__name__).warning("PyTorch refused the %r back end: %r", NAME, error)


def _create_group(request: Any, _options: object) -> "ProcessGroup":
    from plait.runtime.engine import require_engine

    require_engine()
    from plait.integrations.torch import detours
    from plait.integrations.torch.group import PlaitGroup

    detours.install()
    return PlaitGroup(request)
