"""What a sandbox or a batch system does to a rank, for a rank to do to itself."""

import ctypes
import mmap
import resource
import signal
import struct
import sys
from pathlib import Path

_CAPABILITIES_VERSION_3 = 0x20080522
_M_ARENA_MAX = -8


def drop_capabilities():
    """Make root as weak as any user. It holds for this thread, and those that it starts later."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_VERSION_3, 0))
    assert ctypes.CDLL(None).capset(header, ctypes.create_string_buffer(24)) == 0


def _limit(which, value):
    resource.setrlimit(which, (value, resource.getrlimit(which)[1]))


def limit_file_size(nbytes):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, but not where embedded.
    sys.dont_write_bytecode = True
    _limit(resource.RLIMIT_FSIZE, nbytes)


def use_one_arena():
    """Or glibc reserves 64 MiB of address space for a thread, whenever that first allocates."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def limit_address_space(spare):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    _limit(resource.RLIMIT_AS, mapped + spare)
