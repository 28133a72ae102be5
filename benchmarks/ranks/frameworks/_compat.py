"""PyTorch's private names, as far as the benchmarks need them."""

import torch
from torch.distributed import ProcessGroup
from torch.distributed import _functional_collectives as functional_collectives

from plait.integrations.torch._compat import has_backend_class

# What a backend in Python inherits from.
BackendBase = torch._C._distributed_c10d.Backend if has_backend_class() else ProcessGroup

__all__ = ["BackendBase", "functional_collectives"]
