"""A token is the first bytes on a connection, and says what the caller wants to reach.

It lets one port serve all that a process listens for. It proves nothing, and is no secret.
"""

from plait.bootstrap.macs import mac

PREFIX = b"plait 2 "
# A shared listener's answer to a token that nobody expects. It is as long as a token.
NO_RECEIVER = PREFIX + b"no such receiver"
TOKEN_BYTES = len(NO_RECEIVER)


def token_of(name: bytes) -> bytes:
    """`name` may be a key, which the token does not give away."""
    return (PREFIX + mac(b"", b"label", name))[:TOKEN_BYTES]
