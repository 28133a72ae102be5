"""Files in memory, also on a Python built against an old C library, as conda-forge's is."""

import os

_MFD_CLOEXEC = 1


def create(name: str) -> int:
    """The descriptor of a new, empty file. Programs that this process starts do not inherit it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes  # The launcher has no other use for it.

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
