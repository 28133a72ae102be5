"""Has the kernel back a new output in one call, and not with a fault for each page.

FSDP2 allocates every output afresh, and the faults took longer than the transfer.
"""

import ctypes
import mmap

from torch import Tensor, strided

_WORTH_FROM = 4 << 20  # Bytes. Below this, allocators mostly hand out memory that has been used.

_POPULATE_WRITE = 23  # From Linux 5.14. An older kernel refuses it, and the faults happen as ever.

_libc = ctypes.CDLL(None)
_libc.mincore.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p)
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def populate(out: object) -> None:
    """Changes no contents, so the call that follows is still free to refuse `out`."""
    if type(out) is not Tensor or out.layout != strided or out.nbytes < _WORTH_FROM:
        return
    if not (out.is_cpu and out.is_contiguous()):
        return
    start = out.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    middle = start + out.nbytes // 2 // mmap.PAGESIZE * mmap.PAGESIZE
    resident = ctypes.create_string_buffer(1)
    if start and _libc.mincore(middle, 1, resident) == 0 and not resident.raw[0] & 1:
        _libc.madvise(start, out.nbytes, _POPULATE_WRITE)
