"""Pickles a plain tensor with its storage as an out-of-band buffer.

PyTorch's own way writes the storage with `torch.save`, and so copies it several times. The same
tensor arrives either way: a view of a new storage, which has all of the old one's bytes.
"""

import pickle
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np


def reduce(tensor: Any) -> Any:
    """A `reducer_override`. The first argument that it returns is the storage's buffer."""
    torch = sys.modules.get("torch")
    if not torch or type(tensor) is not torch.Tensor or not _is_plain(tensor, torch):
        return NotImplemented
    try:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError:  # It is a wrapper, as under `torch.vmap`.
        return NotImplemented
    if not address or not storage.nbytes():
        return NotImplemented
    # `Tensor.numpy` would forbid the storage ever to be resized.
    interface = {"data": (address, False), "shape": (storage.nbytes(),), "typestr": "|u1"}
    data: Any = np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage))
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return rebuild, (pickle.PickleBuffer(data), tensor.dtype, *view)


def allocate_storage(nbytes: int) -> Any:
    import torch

    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def rebuild(data: Any, dtype: Any, *view: Any) -> Any:
    """`data` comes from `allocate_storage`, or is a bytearray if it was short."""
    import torch

    if isinstance(data, bytearray):
        data = torch.frombuffer(data, dtype=torch.uint8).clone()
    return torch.empty(0, dtype=dtype, device="cpu").set_(data.untyped_storage(), *view)


def _is_plain(tensor: Any, torch: Any) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg())
        and not (vars(tensor) or any(getattr(tensor, "names", ())))
    )
