"""MACs on what a communicator decodes, so that only what a member has sent is ever unpickled.

Each holds for one subject: the numbers that name a call or a message, and its sender. Shared memory
needs none, as no stranger can write there.
"""

import hmac
import threading
from collections import Counter, defaultdict

from plait.bootstrap.macs import mac
from plait.errors import MismatchError

Subject = tuple[int, ...]
Parts = list[bytes | memoryview]


class ObjectMacs:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._lock = threading.RLock()  # A signal handler may make a call.
        self._sent: Counter[int] = Counter()
        # Tags let messages be received out of order. For each sender: the serial number below which
        # all have been accepted, and those that have been accepted above it.
        self._awaited: Counter[int] = Counter()
        self._early: defaultdict[int, set[int]] = defaultdict(set)

    def sign(self, subject: Subject, parts: Parts) -> bytes:
        return mac(self._key, b"object", repr(subject).encode(), *parts)

    def check(self, sender: int, subject: Subject, parts: Parts, code: bytes) -> None:
        if not hmac.compare_digest(code, self.sign(subject, parts)):
            raise _refusal(sender, "was altered on its way")

    def next_serial(self, receiver: int) -> int:
        with self._lock:
            serial = self._sent[receiver]
            self._sent[receiver] = serial + 1
        return serial

    def accept_serial(self, sender: int, serial: int) -> None:
        """Raises for a message that has been received before."""
        with self._lock:
            early = self._early[sender]
            if serial < self._awaited[sender] or serial in early:
                raise _refusal(sender, "has come twice")
            early.add(serial)
            while (awaited := self._awaited[sender]) in early:
                self._awaited[sender] = awaited + 1
                early.remove(awaited)


def _refusal(sender: int, why: str) -> MismatchError:
    return MismatchError(f"an object from rank {sender} {why}, and has not been loaded", [sender])
