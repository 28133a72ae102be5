"""Dictionaries of tensors, as one pipeline stage sends them to the next."""

import pickle
from typing import Any

import numpy as np
import torch

from plait.runtime.communicator import Communicator

# Plain `send` and `recv` have tag 0, so they cannot take a part of a dictionary.
_TAG = 1


def send_dict(comm: Communicator, values: dict[str, Any], dst: int) -> None:
    """Send a pickle of all but the tensors' elements, after its length, and then each tensor."""
    tensors = {key: x for key, x in values.items() if isinstance(x, torch.Tensor)}
    layouts = {key: (tuple(x.shape), x.dtype) for key, x in tensors.items()}
    header = pickle.dumps((values | dict.fromkeys(tensors), layouts))
    for part in (np.array([len(header)]), header, *tensors.values()):
        comm.send(part, dst, _TAG)


def recv_dict(comm: Communicator, src: int) -> dict[str, Any]:
    length = np.array([0])
    comm.recv(length, src, _TAG)
    header = bytearray(length[0])
    comm.recv(header, src, _TAG)
    others, layouts = pickle.loads(header)
    values: dict[str, Any] = dict(others)
    for key, (shape, dtype) in layouts.items():
        values[key] = torch.empty(shape, dtype=dtype, device="cpu")
        comm.recv(values[key], src, _TAG)
    return values
