"""The launches of an all-to-all whose counts are on the GPU."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

from plait._native import GpuCall
from plait.gpu import layout
from plait.gpu.source import find_arithmetic
from plait.gpu.steps import routing
from plait.runtime.gpus.kernels import Kernels, Launch, stamp_of
from plait.runtime.gpus.operands import Operands, as_tensor, may_be_on_gpu


def run_routed(kernels: Kernels, launch: Launch, call: GpuCall, operands: Operands) -> None:
    combines, ranks = call.name == "all_to_all_combine", len(kernels.memories)
    capacity = (call.x if combines else call.out).shape[1]
    packed = operands.output if combines else operands.input
    row_bytes = call.element_bytes * torch.Size(call.x.shape[1 + combines :]).numel()
    rows, table = len(packed) // row_bytes, kernels.memory.own.data_ptr()
    given_sent, given_received, given_indices = call.routing
    sent = _integers(given_sent, packed.device)
    received = _integers(given_received, packed.device) if combines else sent
    indices = None if given_indices is None else _integers(given_indices, packed.device)
    is_indexed = indices is not None and len(indices) > 0
    prepare, add_rows = kernels.helper(routing.prepare), None
    if combines and is_indexed:
        arithmetic = find_arithmetic(call.type, "sum")
        assert arithmetic
        add_rows = kernels.helper(
            routing.add_rows, TYPE=getattr(tl, arithmetic.type), OP=arithmetic.op
        )

    source, target = operands.input, operands.output
    if indices is not None and is_indexed:
        if combines:
            target = packed.new_empty(len(indices) * row_bytes)
        elif rows:  # An index that is out of range is a flaw, and then no row is sent.
            source = _as_rows(packed, rows).index_select(0, indices.clamp(0, rows - 1))
    stamp = stamp_of(call.issue(launch.digest), call.digest + launch.digest)
    counts = sent.data_ptr(), received.data_ptr(), 0 if indices is None else indices.data_ptr()
    sizes = rows if indices is None else len(indices), rows, capacity, row_bytes
    prepare(1, 1, stamp, table, kernels.places[0], kernels.rank, ranks, combines, *counts, *sizes)
    kernels.run(launch, stamp, source.data_ptr(), target.data_ptr(), call.longest)
    if add_rows and indices is not None:
        targets, origins = indices.sort(stable=True)
        arrays = (each.data_ptr() for each in (target, packed, targets, origins))
        add_rows(len(indices), 1, table, *arrays, len(indices))
    if not combines:
        heard = kernels.memory.own[layout.COUNTS : layout.COUNTS + 8 * ranks]
        as_tensor(given_received).copy_(heard.view(torch.int64))


def _integers(given: Any, device: torch.device) -> torch.Tensor:
    tensor = (
        as_tensor(given) if may_be_on_gpu(given) else torch.from_numpy(np.array(given, np.int64))
    )
    return tensor.to(device, torch.int64).contiguous()


def _as_rows(data: torch.Tensor, rows: int) -> torch.Tensor:
    """In the widest elements that fit, which PyTorch copies fastest."""
    bits = data.data_ptr() | int(data.storage_offset()) | len(data) // rows
    widest = next(
        each for each in (torch.int64, torch.int16, torch.uint8) if not bits % each.itemsize
    )
    return data.view(widest).view(rows, -1)
