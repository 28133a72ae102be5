"""The collectives of a model's forward pass, as methods and as operators for `torch.compile`."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait.runtime.communicator import Communicator

Counts = Sequence[int] | None


class Collectives:
    """All split and concatenate along axis 0. `rows` are the result's, and `counts` each rank's."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def all_reduce(self, x: Tensor) -> None:
        self._comm.all_reduce(x)

    def all_gather(self, x: Tensor, rows: int, counts: Counts) -> Tensor:
        out = _result(x, rows)
        self._comm.all_gather(x, out=out, counts=counts)
        return out

    def reduce_scatter(self, x: Tensor, rows: int, counts: Counts) -> Tensor:
        out = _result(x, rows)
        self._comm.reduce_scatter(x, out=out, counts=counts)
        return out

    def all_to_all(self, x: Tensor, rows: int, sent: Counts, received: Counts) -> Tensor:
        out = _result(x, rows)
        self._comm.all_to_all(x, out=out, send_counts=sent, recv_counts=received)
        return out


def _result(x: Tensor, rows: int, *counts: Counts) -> Tensor:
    return x.new_empty((rows, *x.shape[1:]))


# Each operator's schema, and what stands for it while a graph is traced.
_OPERATORS: dict[str, tuple[str, Any]] = {
    "all_reduce": ("(Tensor(a!) x) -> ()", lambda x: None),
    "all_gather": ("(Tensor x, SymInt rows, SymInt[]? counts) -> Tensor", _result),
    "reduce_scatter": ("(Tensor x, SymInt rows, SymInt[]? counts) -> Tensor", _result),
    "all_to_all": ("(Tensor x, SymInt rows, SymInt[]? sent, SymInt[]? got) -> Tensor", _result),
}


class Operators:
    """The methods of `collectives` as operators, which exist for as long as this object.

    Each group has its own, named after it so that a cached graph finds them in the next run. An
    argument that named the group would add a microsecond to each call, and
    `torch.library.custom_op` several layers of Python.
    """

    def __init__(self, group: str, collectives: Collectives) -> None:
        namespace = "plait_vllm_" + re.sub(r"\W", "_", group)
        library: Any = torch.library.Library
        self._library = library(namespace, "DEF")
        for name, (schema, fake) in _OPERATORS.items():
            self._library.define(name + schema)
            self._library.impl(name, getattr(collectives, name), "CPU")
            torch.library.register_fake(f"{namespace}::{name}", fake, lib=self._library)
            setattr(self, name, getattr(getattr(torch.ops, namespace), name))
