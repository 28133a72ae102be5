"""A GPU of NVIDIA's or AMD's, through PyTorch, which calls both "cuda"."""

import uuid
from functools import cache, cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

from plait.gpu import _compat, layout
from plait.gpu.device import Device, Launcher, PeerMemory


class Gpu(Device):
    def __init__(self, number: int) -> None:
        self.torch_device, self._number = torch.device("cuda", number), number
        self.vendor = "amd" if torch.version.hip else "nvidia"
        facts: Any = torch.cuda.get_device_properties(number)
        self.bus = f"{facts.pci_domain_id:04x}:{facts.pci_bus_id:02x}:{facts.pci_device_id:02x}.0"
        self.identity, self.multiprocessors = str(facts.uuid), facts.multi_processor_count
        self._raw_stream = _compat.raw_stream_getter()

    def allocate(self, nbytes: int) -> PeerMemory:
        return _SharedBuffer(self.torch_device, nbytes)

    def reaches(self, identity: str) -> bool:
        for other in range(torch.cuda.device_count()):
            if str(torch.cuda.get_device_properties(other).uuid) == identity:
                return other == self._number or torch.cuda.can_device_access_peer(
                    self._number, other
                )
        return True  # It is hidden from this process, so only mapping its memory will tell.

    def host_memory(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def load(self, function: Any, **constants: object) -> Launcher:
        kernel = _load(self._number, function, **constants)
        # What `kernel[grid]` passes, less the hooks of Triton's profiler.
        run = kernel.run
        fixed = kernel.function, kernel.packed_metadata, None, None, None
        number, raw_stream = self._number, self._raw_stream
        current = _compat.current_device_getter()
        trailing = tuple(constants.values())

        def launch(columns: int, rows: int, *arguments: int) -> None:
            if current() == number:
                run(columns, rows, 1, raw_stream(number), *fixed, *arguments, *trailing)
            else:
                with torch.cuda.device(number):
                    launch(columns, rows, *arguments)

        return launch

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._number)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self._number, priority=-1)  # type: ignore[no-untyped-call]

    def stream_number(self) -> int:
        return self._raw_stream(self._number)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self._number):
            return torch.cuda.is_current_stream_capturing()


@cache
def _load(number: int, function: Any, **constants: object) -> Any:
    """Once for a process. Triton unloads a kernel that is dropped, which a graph may still use."""
    import triton

    from plait.gpu.compiling import compile_for

    with torch.cuda.device(number):
        target = triton.runtime.driver.active.get_current_target()
        kernel = compile_for(function, target, **constants)
        kernel[1, 1, 1]  # This loads it, and raises if a multiprocessor has no room for a block.
    return kernel


# A buffer outlasts its communicator until no peer's kernel can write to it any more.
_orphans: list[tuple[torch.Tensor, int]] = []

_offered: WeakValueDictionary[str, torch.Tensor] = WeakValueDictionary()


class _SharedBuffer:
    """Each peer says in the buffer itself when it has released it."""

    @torch.inference_mode(False)  # Or else it could be written only in that mode.
    def __init__(self, device: torch.device, nbytes: int) -> None:
        _free_orphans()
        self.own = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        torch.cuda.current_stream(device).synchronize()
        self._name, self._offers = uuid.uuid4().hex, 0
        self._mapped: list[tuple[torch.Tensor, int]] = []
        _offered[self._name] = self.own

    @cached_property
    def _handle(self) -> tuple[str, int, int]:
        handle, nbytes, offset = _compat.export_storage(self.own.untyped_storage())
        return handle.hex(), nbytes, offset

    def offer(self) -> Any:
        offer = self._name, self._offers, *self._handle
        self._offers += 1
        return offer

    @torch.inference_mode(False)
    def accept(self, offer: Any) -> int:
        name, number, handle, nbytes, offset = offer
        # A process cannot open its own handle, so ranks that are threads take the buffer itself.
        if (buffer := _offered.get(name)) is None:
            # It is opened on this rank's device and not the owner's, which turns on peer access.
            where = self.own.device.index, bytes.fromhex(handle), nbytes, offset
            buffer = self.own.new_empty(0).set_(_compat.import_storage(*where))
        elif buffer.device != self.own.device:
            raise RuntimeError("ranks on different GPUs need a process each")
        self._mapped.append((buffer, number))
        return buffer.data_ptr()

    def close(self) -> None:
        torch.cuda.synchronize(self.own.device)
        for buffer, number in self._mapped:
            buffer[layout.RELEASED + number].fill_(1)
        torch.cuda.current_stream(self.own.device).synchronize()
        self._mapped.clear()
        _orphans.append((self.own, self._offers))
        self.own = self.own.new_empty(0)
        _free_orphans()


def _free_orphans() -> None:
    _orphans[:] = [
        (buffer, offers)
        for buffer, offers in _orphans
        if not buffer[layout.RELEASED :][:offers].cpu().all()
    ]


def forget_buffers() -> None:
    """At exit. The driver keeps memory for as long as another process has it mapped."""
    if _orphans:
        _orphans.clear()
        torch.cuda.ipc_collect()  # type: ignore[no-untyped-call]
