"""Message authentication codes, which also derive one key from another."""

import hmac
import struct

MAC_BYTES = 32

_LENGTH = struct.Struct("<Q")


def mac(key: bytes, purpose: bytes, *parts: bytes | memoryview) -> bytes:
    """HMAC-SHA-256. Lengths go in too, so that no two lists of parts make one message."""
    code = hmac.new(key, digestmod="sha256")
    for part in (purpose, *parts):
        code.update(_LENGTH.pack(len(part)))
        code.update(part)
    return code.digest()
