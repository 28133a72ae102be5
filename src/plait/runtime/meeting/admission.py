"""A caller and rank 0 prove to each other that they belong to one job, and send no secret.

    caller   the meeting's label, a nonce
    rank 0   the label, a nonce
    caller   its rank and size, and a proof over these and both nonces
    rank 0   a seed, and a proof over it and all of the above; or an empty frame, which refuses

The caller proves itself first, so a stranger gets nothing to test guesses of the token against.
"""

import os
import socket
import struct
from _blake2 import blake2b
from collections.abc import Callable, Container

from plait.errors import PlaitError
from plait.runtime.gate import Interview
from plait.runtime.proofs import mac, same
from plait.runtime.sockets import no_delay, receive_exactly

_SEED_BYTES = 32
_NONCE_BYTES = 16
_PLACE = struct.Struct("<II")
_LENGTH = struct.Struct("<H")
_LONGEST_FRAME = 1024


class Membership:
    """What members know and strangers do not.

    `job` is what the launcher has told all ranks alike, which may or may not be secret. The label
    that follows from it tells apart jobs that come to the same port.
    """

    credentials = "PLAIT_TOKEN"
    remedy = "Every rank must have the same PLAIT_TOKEN, and no other job may use that port"

    def __init__(self, token: str, job: str = "") -> None:
        self.label = b"plait 1 " + mac(b"", b"plait label", os.fsencode(job))[:8]
        self._key = mac(blake2b(os.fsencode(token)).digest(), b"plait key", os.fsencode(job))

    def prove(self, statement: bytes) -> bytes:
        return mac(self._key, b"plait proof", statement)

    def believes(self, statement: bytes, proof: bytes) -> bool:
        return same(proof, self.prove(statement))

    def secret(self, seed: bytes) -> bytes:
        return mac(self._key, b"plait secret", seed)


class Doorkeeper:
    """Rank 0's side."""

    def __init__(self, membership: Membership) -> None:
        self.seed = os.urandom(_SEED_BYTES)
        self.refused = 0
        self.only: Container[int] | None = None  # If given, other ranks get no answer.
        self._membership = membership

    def interview(self, connection: socket.socket) -> Interview[tuple[int, int]]:
        """Finds the caller's rank, and the size that it believes in."""
        membership, nonce = self._membership, os.urandom(_NONCE_BYTES)
        if (yield len(membership.label)) != membership.label:
            return None
        nonces = (yield _NONCE_BYTES) + nonce
        no_delay(connection).sendall(membership.label + nonce)
        (length,) = _LENGTH.unpack((yield _LENGTH.size))
        if not _PLACE.size < length <= _LONGEST_FRAME:
            return None
        frame = yield length
        place, proof = frame[: _PLACE.size], frame[_PLACE.size :]
        if not membership.believes(b"caller" + nonces + place, proof):
            self.refused += 1
            _send_frame(connection, b"")
            return None
        rank, size = _PLACE.unpack(place)
        if self.only is not None and rank not in self.only:
            return None
        _send_frame(
            connection, self.seed + membership.prove(b"keeper" + nonces + place + self.seed)
        )
        return rank, size


def knock(connection: socket.socket, membership: Membership, wait: Callable[[], object]) -> bytes:
    """Both nonces. Up to here a caller may give up and try elsewhere, unnoticed by rank 0."""
    nonce = os.urandom(_NONCE_BYTES)
    no_delay(connection).sendall(membership.label + nonce)
    if receive_exactly(connection, len(membership.label), wait) != membership.label:
        raise EOFError
    return nonce + receive_exactly(connection, _NONCE_BYTES, wait)


def enter(
    connection: socket.socket,
    membership: Membership,
    nonces: bytes,
    rank: int,
    size: int,
    wait: Callable[[], object],
) -> bytes:
    """Rank 0's seed."""
    peer, place = connection.getpeername(), _PLACE.pack(rank, size)
    where = "{} port {}".format(*peer) if isinstance(peer, tuple) else "the Unix socket"
    _send_frame(connection, place + membership.prove(b"caller" + nonces + place))
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size, wait))
    if not length:
        raise PlaitError(f"rank {rank} was turned away at {where}. {membership.remedy}")
    frame = receive_exactly(connection, length, wait) if length <= _LONGEST_FRAME else b""
    seed, proof = frame[:_SEED_BYTES], frame[_SEED_BYTES:]
    if not membership.believes(b"keeper" + nonces + place + seed, proof):
        raise PlaitError(
            f"the listener at {where} cannot prove to rank {rank} that it is this job's rank 0. "
            + membership.remedy
        )
    return seed


def _send_frame(connection: socket.socket, body: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(body)) + body)
