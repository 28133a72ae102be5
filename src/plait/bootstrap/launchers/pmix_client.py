"""PMIx's name service through ctypes, with the numbers and layouts of its standard.

As a program, this publishes the first line of its input, and answers each further line, a rank,
with what that rank has published. It imports nothing of Plait, so that it starts quickly.
"""

import ctypes
import sys

# In place of a rank, these ask how many there are in the job, and on this host.
SIZE = -1
LOCAL_SIZE = -2

_STRING = 3
_WILDCARD = (1 << 32) - 2  # The rank that stands for the whole job.
_NOT_FOUND = -46
_ONE = ctypes.c_size_t(1)
_NO_INFO = (None, ctypes.c_size_t(0))


class _Process(ctypes.Structure):
    _fields_ = (("job", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint16),
        ("string", ctypes.c_char_p),
        ("rest", ctypes.c_char * 16),
    )


class _Number(ctypes.Structure):
    """A value that holds 32 bits. The union that holds them is aligned for a pointer."""

    _fields_ = (
        ("type", ctypes.c_uint16),
        ("union", ctypes.c_void_p * 0),
        ("number", ctypes.c_uint32),
    )


class _Info(ctypes.Structure):
    _fields_ = (("key", ctypes.c_char * 512), ("flags", ctypes.c_uint32), ("value", _Value))


class _Published(ctypes.Structure):
    _fields_ = (("author", _Process), ("key", ctypes.c_char * 512), ("value", _Value))


class Client:
    def __init__(self, library: str, text: str) -> None:
        self._library = ctypes.CDLL(library)
        self._library.PMIx_Error_string.restype = ctypes.c_char_p
        self._own = _Process()
        self._call("PMIx_Init", ctypes.byref(self._own), *_NO_INFO)
        if text:
            entry = _Info(self._key(self._own.rank), 0, _Value(_STRING, text.encode()))
            self._call("PMIx_Publish", ctypes.byref(entry), _ONE)

    def look_up(self, rank: int) -> str:
        """Empty until that rank has published."""
        if rank in (SIZE, LOCAL_SIZE):
            key = b"pmix.job.size" if rank == SIZE else b"pmix.local.size"
            job, size = _Process(self._own.job, _WILDCARD), ctypes.POINTER(_Number)()
            asked = (ctypes.byref(job), key, *_NO_INFO, ctypes.byref(size))
            self._call("PMIx_Get", *asked, allowed=0 if rank == SIZE else _NOT_FOUND)
            return str(size.contents.number if size else 0)
        found = _Published(key=self._key(rank))
        self._call("PMIx_Lookup", ctypes.byref(found), _ONE, *_NO_INFO, allowed=_NOT_FOUND)
        text = found.value.string if found.value.type == _STRING else None
        return (text or b"").decode(errors="replace")

    def close(self) -> None:
        self._library.PMIx_Finalize(*_NO_INFO)

    def _key(self, rank: int) -> bytes:
        return b"plait-%s-%d" % (self._own.job, rank)

    def _call(self, name: str, *arguments: object, allowed: int = 0) -> None:
        if (status := getattr(self._library, name)(*arguments)) not in (0, allowed):
            raise OSError(f"{name} failed with {self._library.PMIx_Error_string(status).decode()}")


if __name__ == "__main__":
    try:
        client = Client(sys.argv[1], input())
        for line in sys.stdin:
            print(client.look_up(int(line)), flush=True)
        client.close()
    except OSError as error:
        sys.exit(str(error))
