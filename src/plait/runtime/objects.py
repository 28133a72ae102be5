"""Collectives on Python objects: first the lengths of their pickles, then the pickles."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from plait import _native


@contextmanager
def checking(comm: _native.Communicator, name: str) -> Iterator[None]:
    """A collective that is refused in here uses up its number, as one that the engine refuses."""
    try:
        yield
    except BaseException:
        comm._refuse(name)
        raise


def _pickled(comm: _native.Communicator, name: str, value: object) -> bytes:
    with checking(comm, name):
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(f"{name} cannot pickle its argument: {error}") from error


def broadcast(comm: _native.Communicator, value: object, root: int) -> Any:
    name = f"broadcast_object(root {root})"
    data = _pickled(comm, "broadcast_object", value) if comm.rank == root else b""
    length = comm.broadcast(np.array([len(data)]), root, _label=name)[0]
    received = comm.broadcast(data or bytearray(length), root, _label=name)
    return value if data else pickle.loads(received)


def gather(comm: _native.Communicator, name: str, value: object, root: int | None) -> Any:
    """To the root, or without one to all."""
    data = np.frombuffer(_pickled(comm, name, value), np.uint8)
    label = name if root is None else f"{name}(root {root})"
    lengths = comm.all_gather(np.array([data.size]), _label=label).tolist()
    if root is None:
        joined = comm.all_gather(data, counts=lengths, _label=label)
    elif (joined := comm.gather(data, root, counts=lengths, _label=label)) is None:
        return None
    return [pickle.loads(joined[a:b]) for a, b in pairwise(accumulate(lengths, initial=0))]
