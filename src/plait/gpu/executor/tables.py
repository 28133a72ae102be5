"""Puts step tables on the GPU without making the host wait, also while a graph is captured."""

import numpy as np
import torch

from plait.errors import PlaitError
from plait.gpu import layout
from plait.gpu.device import Device
from plait.gpu.table import StepTable

_ARENA_BYTES = 1 << 20  # A built-in algorithm's table has up to 100 KiB, and most have under 8.


class TableStore:
    """Tables stay where they are until the end, since a captured graph may use any of them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._arenas: list[tuple[torch.Tensor, torch.Tensor]] = []  # On the host, and on the GPU.
        self._used = 0  # Of the last.
        self.pending: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By address.
        self._grow(0)

    def add(self, table: StepTable) -> int:
        """Its address. It gets there with `upload`."""
        data = table.words.reshape(-1).view(np.uint8)
        # Nothing can be allocated during a capture, so half an arena is kept for that.
        spare = 0 if self._device.is_capturing() else _ARENA_BYTES // 2
        if self._used + len(data) + spare > len(self._arenas[-1][0]):
            self._grow(len(data))
        source, target = (each[self._used :][: len(data)] for each in self._arenas[-1])
        self._used += -(-len(data) // layout.LINE) * layout.LINE
        source.numpy()[:] = data
        self.pending[target.data_ptr()] = source, target
        return target.data_ptr()

    def upload(self, address: int) -> None:
        """On the current stream. A captured copy happens only in replays, so it stays pending."""
        source, target = self.pending[address]
        target.copy_(source, non_blocking=True)
        if not self._device.is_capturing():
            del self.pending[address]

    @torch.inference_mode(False)  # Or else they could be written only in that mode.
    def _grow(self, nbytes: int) -> None:
        if self._device.is_capturing():
            raise PlaitError(
                "this graph has more new kinds of call than there is room for their plans. "
                "Make the calls once before the capture"
            )
        source = self._device.host_memory(nbytes + _ARENA_BYTES)
        self._arenas.append((source, torch.empty_like(source, device=self._device.torch_device)))
        self._used = 0
