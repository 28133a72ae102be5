"""The ways in which a rank can prove to another that both belong to one owner.

Each method ends with a key that both ranks have and no stranger has.

    token      PLAIT_TOKEN. A rank that has one uses and accepts nothing else.
    user       The kernel says that both ends of a Unix socket are one user, so the key is empty.
    launcher   A secret that the launcher has given to all ranks.
    munge      A random key, which MUNGE carries between processes of one user.
    file       The key in the user's configuration folder.
    trust      PLAIT_TRUST_NETWORK, on both ranks. The key is empty, so it cannot serve TLS.
    none       Never accepted. It tells rank 0 of a rank that has nothing to show.
"""

import hmac
import os
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from plait.bootstrap import sockets
from plait.bootstrap.auth import keyfile
from plait.bootstrap.macs import MAC_BYTES, mac
from plait.errors import MismatchError, name_ranks
from plait.settings import Settings

METHODS = ("token", "user", "launcher", "munge", "file", "trust", "none")

_TRUST = (
    "On a network with no strangers, PLAIT_TRUST_NETWORK=1 on every rank does without a secret."
)
_NO_TRUST = "PLAIT_ENCRYPT=1 takes its keys from the secret, so PLAIT_TRUST_NETWORK does not count."


class Proof(NamedTuple):
    method: str
    text: str
    key: bytes  # Never sent.


class Credentials:
    def __init__(self, settings: Settings, launchers_secret: str = "") -> None:
        self._token = os.fsencode(settings.token)
        self._launchers = os.fsencode(launchers_secret)
        self._trusts = settings.trust_network and not settings.encrypt
        self._encrypts = settings.encrypt
        self._file_trouble = ""

    def prove(self, statement: bytes, same_user: bool = False) -> Iterator[Proof]:
        """One for each method at hand. Each is made only once those before it have been refused."""
        for method in METHODS:
            if method == "none":
                yield Proof(method, "", b"")
            elif method == "munge" and not self._token:
                from plait.bootstrap.auth import munge

                key = os.urandom(MAC_BYTES)
                if sealed := munge.seal(key + mac(key, b"proof", statement)):
                    yield Proof(method, sealed.decode(), key)
            elif (shared := self._key(method, same_user)) is not None:
                yield Proof(method, mac(shared, b"proof", statement).hex(), shared)

    def verify(
        self, statement: bytes, method: str, text: str, same_user: bool = False
    ) -> bytes | None:
        """The key of a proof that is right."""
        key, shown = self._key(method, same_user), text.encode(errors="replace")
        if method == "munge" and not self._token:
            from plait.bootstrap.auth import munge

            if payload := munge.unseal(shown):
                key, shown = payload[:MAC_BYTES], payload[MAC_BYTES:].hex().encode()
        if key is None:
            return None
        right = mac(key, b"proof", statement).hex().encode()
        return key if hmac.compare_digest(shown, right) else None

    def refusal(self, ranks: Collection[int]) -> MismatchError:
        """For ranks none of whose proofs rank 0 has accepted."""
        if self._token:
            here = "Every rank must have the same PLAIT_TOKEN, or none. mpirun passes it with -x."
        else:
            unusable = f"That file is unusable here: {self._file_trouble}. "
            here = (
                f"Or give every host the same {keyfile.path()}, with mode 600. "
                f"{unusable if self._file_trouble else ''}"
                f"{_NO_TRUST if self._encrypts else _TRUST}"
            )
        return MismatchError(
            f"rank 0 has no secret in common with {name_ranks(ranks)}. "
            "Make one token, and pass that value to every rank on every host:\n"
            "    export PLAIT_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')\n"
            + here,
            ranks,
        )

    def _key(self, method: str, same_user: bool) -> bytes | None:
        if self._token:
            return self._token if method == "token" else None
        if (method == "user" and same_user) or (method == "trust" and self._trusts):
            return b""
        if method == "launcher":
            return self._launchers or None
        return self._file_key if method == "file" else None

    @cached_property
    def _file_key(self) -> bytes | None:
        try:
            return keyfile.load()
        except OSError as error:
            if sockets.lacks_descriptors(error):
                raise
            self._file_trouble = error.strerror or str(error)
            return None


def is_same_user(connection: socket.socket) -> bool:
    """Whether the kernel vouches that the other end is a process of this user."""
    if connection.family != socket.AF_UNIX:
        return False
    user = sockets.credentials(connection)[1] % (1 << 32)
    return user == os.geteuid() and user != _unmapped_user()


@cache
def _unmapped_user() -> int | None:
    """In a user namespace, the one number under which all users outside it appear."""
    with suppress(OSError):
        if Path("/proc/self/uid_map").read_text().split() != ["0", "0", str((1 << 32) - 1)]:
            return int(Path("/proc/sys/kernel/overflowuid").read_text())
    return None
