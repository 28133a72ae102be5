"""The second executor: a Triton kernel that runs plans, on memory that the ranks' GPUs map.

Choosing a plan and writing its step table need neither Triton nor PyTorch. Running it needs both.
"""

from plait.gpu.explanation import explain

__all__ = ["explain"]
