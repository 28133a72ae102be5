"""Keyed digests. hashlib and hmac have the same, but load megabytes of OpenSSL."""

import struct
from _blake2 import blake2b
from _operator import _compare_digest

_LENGTH = struct.Struct("<I")


def mac(key: bytes, purpose: bytes, *parts: bytes) -> bytes:
    """32 bytes that only a holder of `key` can compute. `purpose` has at most 16 bytes."""
    message = b"".join(_LENGTH.pack(len(part)) + part for part in parts)
    return blake2b(message, digest_size=32, key=key, person=purpose).digest()


def same(one: bytes, other: bytes) -> bool:
    """Takes a time that does not depend on where they differ."""
    return _compare_digest(one, other)
