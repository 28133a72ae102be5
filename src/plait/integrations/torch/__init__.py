"""The `torch.distributed` back end named "plait".

Every `import torch` ends by loading this module and calling `register`. So it imports nothing
heavy, and nothing of PyTorch's at the top: that would be circular for whoever imports it first.
"""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import timedelta

    from torch._C._distributed_c10d import ProcessGroup, Store

NAME = "plait"


def register() -> None:
    """Make `init_process_group("plait")` work. It never raises, as that would fail the import."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend(NAME, _create_group, devices=["cpu"])
    except Exception as error:
        # Not `warnings.warn`, which a filter can turn into an exception.
        logging.getLogger(__name__).warning("PyTorch refused the %r back end: %r", NAME, error)


def _create_group(store: "Store", rank: int, size: int, timeout: "timedelta") -> "ProcessGroup":
    from plait.integrations.torch.group import PlaitGroup

    return PlaitGroup(store, rank, size, timeout)
