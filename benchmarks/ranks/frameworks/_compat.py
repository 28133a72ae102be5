"""PyTorch's private names, as far as the benchmarks need them."""

from torch.distributed import _functional_collectives as functional_collectives

__all__ = ["functional_collectives"]
