"""MACs on what a communicator decodes, so that only what a member has sent is ever unpickled.

Each holds for one sender and call. Shared memory needs none, as no stranger can write there.
"""

from __future__ import annotations

import hmac
from itertools import count
from typing import Any, NamedTuple

from plait.bootstrap.macs import MAC_BYTES, mac
from plait.errors import MismatchError


class ObjectMacs:
    def __init__(self, key: bytes | None) -> None:
        self._key = key
        self._calls = count()

    def for_call(self) -> CallMac:
        """Every rank calls this for each collective, before anything that may fail on one alone."""
        return CallMac(self._key, next(self._calls))


class CallMac(NamedTuple):
    key: bytes | None
    call: int

    def add(self, rank: int, data: bytes) -> bytes:
        return data + self._mac(self.key, rank, data) if self.key else data

    def remove(self, rank: int, signed: Any) -> memoryview:
        view = memoryview(signed)
        if not self.key:
            return view
        data, code = view[:-MAC_BYTES], view[-MAC_BYTES:]
        if not hmac.compare_digest(code, self._mac(self.key, rank, data)):
            raise MismatchError(
                f"an object from rank {rank} was altered on its way, and has not been loaded",
                [rank],
            )
        return data

    def _mac(self, key: bytes, rank: int, data: bytes | memoryview) -> bytes:
        return mac(key, b"object", b"%d %d" % (self.call, rank), data)
