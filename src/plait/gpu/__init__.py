"""The second executor: a plan as a Triton kernel, on memory that the ranks' GPUs map.

Choosing a plan and writing its kernel need neither Triton nor PyTorch. Running it needs both.
"""

from plait.gpu.explanation import explain

__all__ = ["explain"]
