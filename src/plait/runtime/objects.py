"""Collectives on Python objects: first the lengths of their pickles, then the pickles."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.runtime.calls import checking, then

if TYPE_CHECKING:  # `plait explain` imports this module, and needs no engine.
    from plait import _native


def _pickled(comm: _native.Communicator, name: str, value: object) -> bytes:
    with checking(comm, name):
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"{name} cannot pickle its argument: {error}") from error


def broadcast(
    comm: _native.Communicator, value: object, root: int, async_op: bool, algorithm: object
) -> Any:
    data = _pickled(comm, "broadcast_object", value) if comm.rank == root else b""
    call = partial(
        comm.broadcast, root=root, algorithm=algorithm, _label=f"broadcast_object(root {root})"
    )
    length = call(np.array([len(data)]))[0]
    unpack = pickle.loads if comm.rank != root else lambda _: value
    return then(partial(call, bytearray(data or length)), unpack, async_op)


def gather(
    comm: _native.Communicator,
    name: str,
    value: object,
    root: int | None = None,
    async_op: bool = False,
    algorithm: object = None,
) -> Any:
    """To the root, or without one to all."""
    return _gather(comm, name, _pickled(comm, name, value), pickle.loads, root, async_op, algorithm)


def exchange(comm: _native.Communicator, name: str, value: object) -> Any:
    """Every rank's value, for Plait's own needs. It goes as JSON, so that nothing is unpickled."""
    return _gather(comm, name, json.dumps(value).encode(), lambda data: json.loads(bytes(data)))


def _gather(
    comm: _native.Communicator,
    name: str,
    encoded: bytes,
    decode: Callable[[Any], object],
    root: int | None = None,
    async_op: bool = False,
    algorithm: object = None,
) -> Any:
    data = np.frombuffer(encoded, np.uint8)
    label = name if root is None else f"{name}(root {root})"
    lengths = comm.all_gather(np.array([data.size]), _label=label).tolist()
    method: Callable[..., Any] = (
        comm.all_gather if root is None else partial(comm.gather, root=root)
    )

    def unpack(joined: Any) -> list[Any]:
        return [decode(joined[a:b]) for a, b in pairwise(accumulate(lengths, initial=0))]

    call = partial(method, data, counts=lengths, algorithm=algorithm, _label=label)
    return then(call, unpack, async_op)
