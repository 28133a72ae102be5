"""`split`: each rank reserves a context in its parent's pool, and one exchange tells the others."""

from plait import _native
from plait.runtime import objects
from plait.runtime.pools import Group
from plait.runtime.state import Comm, Derive


def split(
    parent: Comm, color: int | str | None, key: int, name: str, derive: Derive[Comm]
) -> Comm | None:
    pool, processes = parent.internal.pool, parent.internal.pool_ranks
    if color is None:
        objects.exchange(parent, "split", [None])
        return None
    try:
        reservation = pool.native.reserve()
    except OSError as error:
        _native.abort(parent, str(error))  # The peers are in the call, and must learn why.
        raise
    if reservation is None:
        _native.raise_if_failed(parent)
    assert reservation is not None  # A communicator that is open keeps its pool open.
    try:
        choices = objects.exchange(parent, "split", [color, key, *reservation.context])
        ranks = [rank for rank, choice in enumerate(choices) if choice[0] == color]
        ranks.sort(key=lambda rank: choices[rank][1])
        members = [(processes[rank], choices[rank][2], choices[rank][3]) for rank in ranks]
        return derive(name, ranks, Group(pool, reservation, members))
    finally:
        reservation.cancel()  # Unless the new communicator has taken it over.
