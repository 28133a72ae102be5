"""The collectives of a model's forward pass, which `torch.compile` can put in a graph.

A graph cannot hold a communicator, so each operator takes a group's name. All of them split and
concatenate along axis 0, and `counts` are each rank's rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.runtime.communicator import Communicator

communicators: dict[str, Communicator] = {}

Counts = Sequence[int] | None

# `torch.library.custom_op` would add several layers of Python to every call.
_library = torch.library.Library("plait_vllm", "DEF")  # type: ignore[no-untyped-call]


def all_reduce(x: Tensor, group: str) -> None:
    communicators[group].all_reduce(x)


def all_gather(x: Tensor, group: str, rows: int, counts: Counts) -> Tensor:
    out = _result(x, group, rows)
    communicators[group].all_gather(x, out=out, counts=counts)
    return out


def reduce_scatter(x: Tensor, group: str, rows: int, counts: Counts) -> Tensor:
    out = _result(x, group, rows)
    communicators[group].reduce_scatter(x, out=out, counts=counts)
    return out


def all_to_all(x: Tensor, group: str, rows: int, sent: Counts, received: Counts) -> Tensor:
    out = _result(x, group, rows)
    communicators[group].all_to_all(x, out=out, send_counts=sent, recv_counts=received)
    return out


def _result(x: Tensor, group: str, rows: int, *counts: Counts) -> Tensor:
    return x.new_empty((rows, *x.shape[1:]))


def _define(function: Callable[..., Any], schema: str, fake: Callable[..., Any]) -> None:
    name = function.__name__
    _library.define(name + schema)  # type: ignore[no-untyped-call]
    _library.impl(name, function, "CPU")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"plait_vllm::{name}", fake, lib=_library)


_COMMON = "Tensor x, str group, SymInt rows"
_define(all_reduce, "(Tensor(a!) x, str group) -> ()", lambda x, group: None)
_define(all_gather, f"({_COMMON}, SymInt[]? counts) -> Tensor", _result)
_define(reduce_scatter, f"({_COMMON}, SymInt[]? counts) -> Tensor", _result)
_define(all_to_all, f"({_COMMON}, SymInt[]? sent, SymInt[]? received) -> Tensor", _result)
