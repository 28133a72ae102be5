"""The launches of an all-to-all whose counts are on the GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from plait._native import GpuCall
from plait.gpu import layout
from plait.gpu.device import Launcher
from plait.gpu.executor.kernels import Kernels, Launch, stamp_of
from plait.gpu.executor.operands import Operands, as_tensor, may_be_on_gpu
from plait.gpu.primitives import routing
from plait.gpu.variants import find_arithmetic


class Routing(NamedTuple):
    """A dynamic call's arguments. Counts and indices are contiguous int64 on the device."""

    combines: bool
    type: str
    capacity: int
    row_bytes: int
    sent: torch.Tensor
    received: torch.Tensor  # A dispatch writes it, in whatever stride and integer type.
    indices: torch.Tensor | None


def run_dynamic(kernels: Kernels, launch: Launch, call: GpuCall, operands: Operands) -> None:
    combines, device = call.name == "all_to_all_combine", operands.input.device
    sent, received, indices = call.routing
    arguments = Routing(
        combines,
        call.type,
        (call.x if combines else call.out).shape[1],
        call.element_bytes * torch.Size(call.x.shape[1 + combines :]).numel(),
        _integers(sent, device),
        _integers(received, device) if combines else as_tensor(received),
        None if indices is None else _integers(indices, device),
    )

    def issue() -> int:
        return stamp_of(call.issue(launch.digest), call.digest + launch.digest)

    launch_dynamic(kernels, launch, arguments, operands.input, operands.output, issue)


def load_helpers(kernels: Kernels, summed: str | None) -> tuple[Launcher, Launcher | None]:
    """The kernel that runs before the plan's, and the one that adds rows of a type after it."""
    prepare = kernels.helper(routing.prepare)
    if not (arithmetic := summed and find_arithmetic(summed, "sum")):
        return prepare, None
    kind = getattr(tl, arithmetic.type)
    return prepare, kernels.helper(routing.add_rows, TYPE=kind, OP=arithmetic.op)


def launch_dynamic(
    kernels: Kernels,
    launch: Launch,
    call: Routing,
    source: torch.Tensor,
    target: torch.Tensor,
    issue: Callable[[], int],
) -> None:
    """On arrays of bytes. `issue` gives the stamp, once the kernels are loaded."""
    combines, indices, row_bytes = call.combines, call.indices, call.row_bytes
    packed, ranks = target if combines else source, len(kernels.memories)
    rows, table = len(packed) // row_bytes, kernels.memory.own.data_ptr()
    is_indexed = indices is not None and len(indices) > 0
    prepare, add_rows = load_helpers(kernels, call.type if combines and is_indexed else None)

    if indices is not None and is_indexed:
        if combines:
            target = packed.new_empty(len(indices) * row_bytes)
        elif rows:  # An index that is out of range is an error, and then no row is sent.
            source = _as_rows(packed, rows).index_select(0, indices.clamp(0, rows - 1))
    stamp, received = issue(), call.received if combines else call.sent
    counts = call.sent.data_ptr(), received.data_ptr(), 0 if indices is None else indices.data_ptr()
    sizes = rows if indices is None else len(indices), rows, call.capacity, row_bytes
    prepare(
        1, 1, stamp, table, kernels.status_address, kernels.rank, ranks, combines, *counts, *sizes
    )
    kernels.run(launch, stamp, source.data_ptr(), target.data_ptr(), call.capacity * row_bytes)
    if add_rows and indices is not None:
        targets, origins = indices.sort(stable=True)
        arrays = (each.data_ptr() for each in (target, packed, targets, origins))
        add_rows(len(indices), 1, table, *arrays, len(indices))
    if not combines:
        heard = kernels.memory.own[layout.COUNTS : layout.COUNTS + 8 * ranks]
        call.received.copy_(heard.view(torch.int64))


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
