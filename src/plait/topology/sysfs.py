"""Reads the kernel's small text files, any of which may be missing, denied or odd."""

import os
import re
from pathlib import Path

_MAX_CPUS = 1 << 16


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def numbered(folder: Path, stem: str) -> dict[int, Path]:
    """Entries such as node0 and node1, by number."""
    try:
        names = os.listdir(folder)
    except OSError:
        return {}
    matches = (re.fullmatch(rf"{stem}([0-9]+)", name) for name in names)
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def cpu_list(path: Path) -> list[int]:
    """The CPUs in a file that reads like "0-3,8"."""
    return [
        cpu
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", read(path))
        for cpu in range(int(first), min(int(last or first) + 1, _MAX_CPUS))
    ]


def size(path: Path) -> int | None:
    """The bytes in a file that reads like "512K"."""
    match = re.fullmatch(r"([0-9]+)([KMG]?)", read(path))
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]] if match else None
