"""What running kernels takes. There are two of these: a GPU, and Triton's interpreter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import torch

from plait.gpu.requirements import require_triton

# Launches a grid of two axes on the current stream, with arguments that are 64-bit integers or
# tuples of them.
Launcher = Callable[..., None]


class PeerMemory(Protocol):
    """Zeroed memory that other processes can map, and the mappings of theirs."""

    own: torch.Tensor

    def offer(self) -> Any:
        """Something that goes as JSON, for one peer."""

    def accept(self, offer: Any) -> int:
        """Map a peer's memory, and return its address. Raises RuntimeError or OSError if not."""

    def close(self) -> None:
        """This rank's kernels must have ended or been stopped. The peers' need not."""


class Device(ABC):
    torch_device: torch.device
    vendor: str
    bus: str  # Its PCI address.
    identity: str  # The same in all processes that use it.
    multiprocessors: int  # Each has room for a block of any kernel that can be loaded.
    unrolling = 1  # Multiplies the accesses in a round of a kernel's loops.

    def require_compiler(self) -> None:
        require_triton()

    @abstractmethod
    def allocate(self, nbytes: int) -> PeerMemory: ...

    @abstractmethod
    def reaches(self, identity: str) -> bool:
        """False if it is known that this device cannot map that one's memory."""

    @abstractmethod
    def host_memory(self, nbytes: int) -> torch.Tensor:
        """Which kernels and copies reach without the host's help. It is not cleared."""

    @abstractmethod
    def load(self, function: Any, **constants: object) -> Launcher:
        """For a function of `triton.jit`. The first time, it may wait for all the GPU's kernels."""

    @abstractmethod
    def current_stream(self) -> Any:
        """None for a device on which a launch has ended when it returns."""

    @abstractmethod
    def new_stream(self) -> Any: ...

    def stream_number(self) -> int:
        """Tells the current stream from others, and quickly."""
        return 0

    def is_capturing(self) -> bool:
        return False
