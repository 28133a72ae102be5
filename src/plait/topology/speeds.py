"""The bandwidths that NCCL 2.30 and RCCL plan with, from src/graph/topo.h and topo.cc of each.

They are in bytes a second each way, and below the data sheets' because they allow for overheads.
"""

PCIE_LANE = {2.5: 0.1875e9, 5: 0.375e9, 8: 0.75e9, 16: 1.5e9, 32: 3e9, 64: 6e9}  # By GT/s.
USUAL_PCIE = 16 * PCIE_LANE[16]
AMD_SOCKETS = 16e9
USUAL_NVLINK = 20e9
USUAL_PORT = 10e9 / 8


def pcie(generation: int, lanes: int) -> float:
    """0 for a generation that is not known."""
    return lanes * dict(enumerate(PCIE_LANE.values(), 1)).get(generation, 0.0)


def nvlink(sm: int) -> float:
    """By the GPU's compute capability."""
    if sm >= 90:
        return 40.1e9 if sm >= 100 else 20.6e9
    return 12e9 if sm == 86 else 18e9 if 60 <= sm < 70 else USUAL_NVLINK


def xgmi(gcn: str) -> float:
    """Older files give the architecture as a number, in which 910 is gfx90a."""
    name = gcn.lower().removeprefix("gfx")
    return 48e9 if name.startswith(("94", "95")) else 36e9 if name[:3] in ("90a", "910") else 24e9


def between_cpus(arch: str, vendor: str, family: int, model: int) -> float:
    if arch in ("ppc64", "arm64"):
        return 32e9 if arch == "ppc64" else 6e9
    if vendor == "genuineintel":
        generations = ((0xCF, 40e9), (0x8F, 22e9), (0x55, 10e9))
        return next((rate for first, rate in generations if family == 6 and model >= first), 6e9)
    if vendor in ("centaurhauls", "shanghai"):
        return 9e9 if (family, model) == (7, 0x5B) else 6e9
    return AMD_SOCKETS
