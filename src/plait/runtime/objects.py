"""Collectives on Python objects: first the lengths of their pickles, then the pickles."""

import json
import pickle
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from plait import _native
from plait.errors import MismatchError
from plait.runtime.calls import checking, then
from plait.runtime.object_macs import CallMac
from plait.runtime.state import BaseCommunicator


def _pickled(comm: BaseCommunicator, name: str, value: object) -> bytes:
    with checking(comm, name):
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"{name} cannot pickle its argument: {error}") from error


def _open(comm: BaseCommunicator, call_mac: CallMac, rank: int, signed: Any) -> memoryview:
    try:
        return call_mac.remove(rank, signed)
    except MismatchError as error:
        _native.abort(comm, str(error))  # Its connections can no longer be trusted.
        raise


def broadcast(
    comm: BaseCommunicator, value: object, root: int, async_op: bool, algorithm: object
) -> Any:
    call_mac, is_root = comm.internal.object_macs.for_call(), comm.rank == root
    data = call_mac.add(root, _pickled(comm, "broadcast_object", value)) if is_root else b""
    call = partial(
        comm.broadcast, root=root, algorithm=algorithm, _label=f"broadcast_object(root {root})"
    )
    length = call(np.array([len(data)]))[0]

    def unpack(signed: Any) -> object:
        return value if is_root else pickle.loads(_open(comm, call_mac, root, signed))

    return then(partial(call, bytearray(data or length)), unpack, async_op)


def gather(
    comm: BaseCommunicator,
    name: str,
    value: object,
    root: int | None = None,
    async_op: bool = False,
    algorithm: object = None,
) -> Any:
    """To the root, or without one to all."""
    encode = partial(_pickled, comm, name, value)
    return _gather(comm, name, encode, pickle.loads, root, async_op, algorithm)


def exchange(comm: BaseCommunicator, name: str, value: object) -> Any:
    """Every rank's value, for Plait's own needs. It goes as JSON, so that nothing is unpickled."""
    return _gather(comm, name, json.dumps(value).encode, lambda data: json.loads(bytes(data)))


def _gather(
    comm: BaseCommunicator,
    name: str,
    encode: Callable[[], bytes],
    decode: Callable[[memoryview], object],
    root: int | None = None,
    async_op: bool = False,
    algorithm: object = None,
) -> Any:
    call_mac = comm.internal.object_macs.for_call()
    data = np.frombuffer(call_mac.add(comm.rank, encode()), np.uint8)
    label = name if root is None else f"{name}(root {root})"
    lengths = comm.all_gather(np.array([data.size]), _label=label).tolist()
    method: Callable[..., Any] = (
        comm.all_gather if root is None else partial(comm.gather, root=root)
    )

    def unpack(joined: Any) -> list[Any]:
        spans = enumerate(pairwise(accumulate(lengths, initial=0)))
        opened = [_open(comm, call_mac, rank, joined[start:end]) for rank, (start, end) in spans]
        return [decode(each) for each in opened]

    call = partial(method, data, counts=lengths, algorithm=algorithm, _label=label)
    return then(call, unpack, async_op)
