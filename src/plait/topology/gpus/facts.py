"""What a vendor's library says about a GPU, in terms that are the same for all vendors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Assume = Callable[[str], None]


@dataclass
class Gpu:
    """Bandwidths are in bytes a second each way, and 0 if there is no such link or no answer.

    `switched` is that of all its links to NVSwitches, and `peers` that of its direct links to each
    other GPU. `paths` has the way to each over PCIe, as `nvidia-smi` names it. Keys are addresses.
    """

    model: str = ""
    pcie: float = 0.0
    memory: float = 0.0
    switched: float = 0.0
    peers: dict[str, float] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)


def address(text: str) -> str:
    """As Linux spells a PCI address, or "" if it is none. NVML has capitals and a longer domain."""
    match = re.fullmatch(r"([0-9a-f]{1,8})(:[0-9a-f]{2}:[01][0-9a-f]\.[0-7])", text.lower())
    return f"{int(match[1], 16):04x}{match[2]}" if match else ""


class Library:
    """A vendor's module, whose functions give None where they would fail.

    Which queries exist and work depends on the package, the driver, the GPU and the hypervisor,
    and not all failures are of the package's own error classes.
    """

    def __init__(self, module: Any) -> None:
        self.module = module

    def ask(self, function: str, *arguments: object) -> Any:
        try:
            return getattr(self.module, function)(*arguments)
        except Exception:
            return None
