"""One communicator for each group of JAX's processes. They meet through JAX's coordinator."""

import hashlib
from typing import Any

import jax

from plait.errors import PlaitError
from plait.integrations.jax import _compat
from plait.runtime import adapters
from plait.runtime.communicator import Communicator

_communicators: dict[tuple[int, ...], Communicator] = {}


def communicator_of(members: tuple[int, ...]) -> Communicator:
    """Its members call this together, and no other process need. Ranks are in their order."""
    if members not in _communicators:
        listed = ",".join(map(str, members))
        mark = hashlib.sha256(listed.encode()).hexdigest()[:16]
        name = "jax"
        if members != tuple(range(jax.process_count())):
            name += f" {listed if len(listed) <= len(mark) else mark}"
        rank, store = members.index(jax.process_index()), _Store(mark)
        try:
            _communicators[members] = adapters.join(
                rank, len(members), store, None, name, list(members)
            )
        except PlaitError as error:
            error.add_note(
                f"The ranks are JAX's processes {listed}, in that order. In place of init, each "
                "must call the same function of plait.jax.jit."
            )
            raise
    return _communicators[members]


class _Store:
    """The keys of one group."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._client, address = _compat.coordinator()
        self.host = address.rpartition(":")[0].removeprefix("[").removesuffix("]")

    def set(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(f"{self._prefix}/{key}", value, allow_overwrite=True)

    def get(self, key: str) -> Any:
        """None for a key that is not there yet."""
        try:
            return self._client.key_value_try_get_bytes(f"{self._prefix}/{key}")
        except jax.errors.JaxRuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            raise

    def check(self, keys: list[str]) -> bool:
        return all(self.get(key) is not None for key in keys)

    def delete_key(self, key: str) -> None:
        self._client.key_value_delete(f"{self._prefix}/{key}")
