"""A caller and rank 0 prove to each other that they belong to one job.

    caller   the start-up's label, a nonce
    rank 0   the label, and a hello: a nonce, the name of its Unix socket, its job's identity
    caller   its rank and size, and a proof over these and all of the above
    rank 0   an empty frame, which asks for another proof; or the job's secret, and its own proof

The caller proves itself first, so a stranger gets nothing to test guesses of a token against.
The keys of the connection follow from the accepted proof's key and from all that was said, so
whoever relays the connection can alter nothing.

A rank with PLAIT_ENCRYPT adds its stance on TLS to what it says. If both have, they go on to TLS's
handshake, with the connection's key. None of the above can be encrypted, since it finds that key.
"""

import hmac
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, NamedTuple

from plait import _native
from plait.bootstrap import schema, tls
from plait.bootstrap.acceptor import Handshake
from plait.bootstrap.auth.credentials import METHODS, Credentials, is_same_user
from plait.bootstrap.launchers.environment import Identity
from plait.bootstrap.macs import MAC_BYTES, mac
from plait.bootstrap.sockets import no_delay, receive_exactly
from plait.bootstrap.tokens import NO_RECEIVER, TOKEN_BYTES, token_of
from plait.errors import PlaitError

_NONCE_BYTES = 16
_LENGTH = struct.Struct("<H")
_LONGEST_FRAME = 1024

_is_number = schema.whole(0, (1 << 32) - 1)


class Member(NamedTuple):
    """Who a rank is."""

    rank: int
    size: int
    credentials: Credentials
    job: Identity
    is_confined: bool = False  # Its launcher has put all ranks on this network namespace.
    stance: str = tls.OFF


class Hello(NamedTuple):
    """What rank 0 says to anyone. It is proved only once the caller has entered."""

    transcript: bytes
    socket_name: str
    job: Identity
    stance: str


class Admitted(NamedTuple):
    rank: int
    size: int
    key: bytes  # The connection's.
    stance: str
    session: _native.Tls | None


def label_of(name: str) -> bytes:
    """The token that tells apart start-ups that come to one port."""
    return token_of(os.fsencode(name))


class Authenticator:
    """Rank 0's side."""

    def __init__(self, member: Member, labels: Container[bytes], socket_name: str) -> None:
        self.secret = os.urandom(MAC_BYTES)  # The job's.
        self.refused: dict[int, float] = {}  # When, by the rank that a caller claimed to be.
        self.redirected = 0  # Callers that left for the Unix socket.
        self.only: Container[int] | None = None  # If given, other ranks get no answer.
        self.member = member
        self._labels = labels
        self._socket_name = socket_name

    def handshake(self, connection: socket.socket) -> Handshake[Admitted]:
        member = self.member
        if (label := (yield TOKEN_BYTES)) not in self._labels:
            return None
        theirs = yield _NONCE_BYTES
        nonce = os.urandom(_NONCE_BYTES).hex()
        hello = json.dumps(_with_stance([nonce, self._socket_name, member.job], member))
        no_delay(connection).sendall(label + _frame(hello.encode()))
        transcript, same_user = label + theirs + hello.encode(), is_same_user(connection)
        for _ in METHODS:
            (length,) = _LENGTH.unpack((yield _LENGTH.size))
            if not 0 < length <= _LONGEST_FRAME:
                self.redirected += not length
                return None
            match _parse((yield length)):
                case [rank, size, str(method), str(text), *rest] if (
                    _is_number(rank) and _is_number(size) and _is_stance(rest)
                ):
                    statement = _statement(transcript, rank, size, stance := "".join(rest))
                case _:
                    return None
            if (key := member.credentials.verify(statement, method, text, same_user)) is not None:
                if self.only is not None and rank not in self.only:
                    return None
                key = mac(key, b"connection", statement)
                masked = _mask(key, self.secret)
                connection.sendall(_frame(masked + mac(key, b"rank 0", masked)))
                session = tls.for_rendezvous(connection, key, member.stance, stance, is_server=True)
                while session and not tls.advance(session, connection):
                    yield 0
                return Admitted(rank, size, key, stance, session)
            # A confined job has no member but its own user's, so nobody else can make it fail.
            if size == member.size and (same_user or not member.is_confined):
                self.note_refusal(rank)
            connection.sendall(_frame(b""))
        return None

    def note_refusal(self, rank: int) -> None:
        if 0 < rank < self.member.size:
            self.refused.setdefault(rank, time.monotonic())


def request_hello(connection: socket.socket, label: bytes, wait: Callable[[], object]) -> Hello:
    """Up to here a caller may give up and try elsewhere. EOFError means that this is no rank 0."""
    nonce = os.urandom(_NONCE_BYTES)
    no_delay(connection).sendall(label + nonce)
    if (answer := receive_exactly(connection, len(label), wait)) == NO_RECEIVER:
        raise ConnectionRefusedError("the process that listens there is not in this start-up")
    if answer == label:
        match _parse(hello := _receive_frame(connection, wait)):
            case [str(), name, dict(job), *rest] if (
                schema.is_name(name) and all(map(schema.is_text, job.values())) and _is_stance(rest)
            ):
                return Hello(label + nonce + hello, name, job, "".join(rest))
    raise EOFError


def leave(connection: socket.socket) -> None:
    """For a caller that goes on at the Unix socket, so that it does not count as a stranger."""
    with connection, suppress(OSError):
        connection.sendall(_frame(b""))


def enter(
    connection: socket.socket, member: Member, hello: Hello, wait: Callable[[], object]
) -> tuple[bytes, bytes]:
    """The connection's key, and the job's secret."""
    peer = connection.getpeername()
    statement = _statement(hello.transcript, member.rank, member.size, member.stance)
    for proof in member.credentials.prove(statement, is_same_user(connection)):
        claim = _with_stance([member.rank, member.size, proof.method, proof.text], member)
        connection.sendall(_frame(json.dumps(claim).encode()))
        if not (answer := _receive_frame(connection, wait)):
            continue
        key, masked = mac(proof.key, b"connection", statement), answer[:MAC_BYTES]
        right = mac(key, b"rank 0", masked)
        if proof.method != "none" and hmac.compare_digest(answer[MAC_BYTES:], right):
            return key, _mask(key, masked)
        where = "{} port {}".format(*peer) if isinstance(peer, tuple) else "the Unix socket"
        raise PlaitError(
            f"the listener at {where} cannot prove to rank {member.rank} that it is this job's "
            "rank 0. No other program may use that address"
        )
    raise member.credentials.refusal([member.rank])


def _with_stance(message: list[object], member: Member) -> list[object]:
    return [*message, member.stance] if member.stance else message


def _is_stance(rest: list[object]) -> bool:
    """For what follows the other fields of a message."""
    return len(rest) < 2 and all(map(schema.matches("[ -~]+"), rest))


def _statement(transcript: bytes, rank: int, size: int, stance: str) -> bytes:
    """The transcript ends with whole JSON, so no byte can pass between it and the stance."""
    return struct.pack("<II", rank, size) + transcript + (stance and f" tls {stance}").encode()


def _mask(key: bytes, secret: bytes) -> bytes:
    """A one-time pad, and so its own inverse. `key` depends on fresh nonces, and masks once."""
    return bytes(a ^ b for a, b in zip(secret, mac(key, b"pad"), strict=True))


def _frame(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


def _receive_frame(connection: socket.socket, wait: Callable[[], object]) -> bytes:
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size, wait))
    if length > _LONGEST_FRAME:
        raise EOFError
    return receive_exactly(connection, length, wait)


def _parse(text: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
