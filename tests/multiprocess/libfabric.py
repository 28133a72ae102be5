"""Whether the tests can use libfabric. Only ranks load it, never the process that runs pytest."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import pytest

from plait import _native
from tests.support import job


def loaded_path():
    with open("/proc/self/maps") as maps:
        return next((line.split()[-1] for line in maps if "libfabric.so" in line), None)


def _look(_):
    try:
        offers = _native.fabric_offers(1 << 18)
    except RuntimeError as error:
        return None, str(error)
    return (loaded_path(), None) if offers else (None, "libfabric has no tcp provider")


@cache
def _found():
    return job.run(1, _look, env=job.FABRIC, init=False)[0]


def require():
    """The library's path. Skips the test if there is none."""
    path, reason = _found()
    return path or pytest.skip(reason)


def build_strict(folder):
    library, source = folder / "libfabric.so.1", Path(__file__).with_name("strict_fabric.cpp")
    options = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libfabric.so.1"]
    command = ["g++", *options, f'-DREAL_LIBRARY="{require()}"', source, "-o", library, "-ldl"]
    subprocess.run(command, check=True, timeout=120)
    return str(library)


def load_strict(path):
    """For a rank before `init`. Plait then finds a library of the right name already loaded."""
    library = ctypes.CDLL(path)
    library.opened_fabric.restype = ctypes.c_char_p
    return library
