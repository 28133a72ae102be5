"""A call's arrays as two runs of bytes on the GPU, whatever their strides and library."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from plait._native import GpuCall
from plait.language import Collective
from plait.language.collectives import COLLECTIVES


def as_tensor(array: Any) -> Tensor:
    return array.detach() if isinstance(array, Tensor) else from_dlpack(array)


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def as_bytes(tensor: Tensor) -> Tensor:
    """Of the same memory if it is plain."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def fill(tensor: Tensor, data: Tensor) -> None:
    if tensor.numel():
        tensor.copy_(data.view(tensor.dtype).view(tensor.shape))


def listed(arrays: Any) -> list[Any]:
    return [] if arrays is None else arrays if isinstance(arrays, list) else [arrays]


def may_be_on_gpu(integers: Any) -> bool:
    return hasattr(integers, "__dlpack__") and not isinstance(integers, np.ndarray)


def extent(array: Any) -> tuple[int, int]:
    """Its first address, and the bytes from there to its last."""
    tensor = as_tensor(array)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0


def arrays_of(call: GpuCall) -> list[Any]:
    others = [each for each in call.routing or () if may_be_on_gpu(each)]
    return [*listed(call.x), *listed(call.out), *others]


def results_of(call: GpuCall, rank: int) -> list[Tensor]:
    """The tensors that it writes on this rank, a dispatch's counts among them."""
    if (call.collective, call.root) == ("broadcast", rank) and call.out is None:
        return []
    counts = [call.routing[1]] if call.name == "all_to_all_dynamic" else []
    results = call.result if isinstance(call.result, list | tuple) else [call.result]
    return [each for each in (*results, *counts) if isinstance(each, Tensor)]


def contract_of(call: GpuCall, ranks: int) -> Collective:
    name, root = call.collective, call.root
    return call.algorithm.collective if name == "custom" else COLLECTIVES[name](ranks, root)


class Operands:
    """A side that the rank does not have is empty. All copies are made on the current stream."""

    def __init__(self, call: GpuCall, rank: int, ranks: int, device: torch.device) -> None:
        contract, out = contract_of(call, ranks), call.x if call.out is None else call.out
        sources = list(map(as_tensor, listed(call.x))) if contract.input_blocks(rank) else []
        targets = list(map(as_tensor, listed(out))) if contract.output_blocks(rank) else []
        self.input = _joined(sources, device)
        # These may leave parts of their output as they were.
        keeps = call.routing or call.collective == "custom"
        self._unpacks = [] if len(targets) == 1 and is_plain(targets[0]) else targets
        if keeps or not self._unpacks:
            self.output = _joined(targets, device)
        else:
            self.output = self.input.new_empty(sum(each.nbytes for each in targets))

    def spans(self) -> tuple[int, int, int, int]:
        return self.input.data_ptr(), len(self.input), self.output.data_ptr(), len(self.output)

    def separate(self) -> None:
        if overlap(*self.spans()):
            self.input = self.input.clone()

    def unpack(self) -> None:
        if self._unpacks:
            pieces = self.output.split_with_sizes([each.nbytes for each in self._unpacks])
            for tensor, piece in zip(self._unpacks, pieces, strict=True):
                fill(tensor, piece)


def overlap(first: int, first_bytes: int, second: int, second_bytes: int) -> bool:
    return max(first, second) < min(first + first_bytes, second + second_bytes)


def _joined(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.empty(0, dtype=torch.uint8, device=device)
    return as_bytes(tensors[0]) if len(tensors) == 1 else torch.cat(list(map(as_bytes, tensors)))
