"""Scalars and pickled objects, against mpi4py's lowercase methods and `mpi4py.util.pkl5`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ranks.sweep import trials
from ranks.sweep.trials import LONG, ROOT, UNSIZED, Call, Case, Trial, returns, values

SCALARS, SMALL, LARGE = "Scalars", "Small objects", "Large objects"

Make = Callable[[int, int], object]  # A rank's object of a size.


def both_ways(rank: trials.Rank, bind: Callable[[object], Call]) -> dict[str, Call]:
    if not rank.mpi:
        return {}
    from mpi4py.util import pkl5

    return {"pickle": bind(rank.world), "pkl5": bind(pkl5.Intracomm(rank.world))}


def scalar(call: str, kind: type, rank: trials.Rank, _: int) -> Trial:
    comm, x = rank.comm, kind(rank.rank + 1)
    plait, bind, expected = {
        "all_reduce": (lambda: comm.all_reduce(x), lambda world: lambda: world.allreduce(x), 3),
        "broadcast": (lambda: comm.broadcast(x), lambda world: lambda: world.bcast(x), 1),
        "all_gather": (
            lambda: comm.all_gather(x),
            lambda world: lambda: world.allgather(x),
            [1, 2],
        ),
    }[call]
    return Trial(plait, returns(expected), both_ways(rank, bind))


def broadcast(make: Make, rank: trials.Rank, nbytes: int) -> Trial:
    comm, expected = rank.comm, make(ROOT, nbytes)
    x = expected if rank.is_root else None
    ways = both_ways(rank, lambda world: lambda: world.bcast(x))
    return Trial(lambda: comm.broadcast_object(x), returns(expected), ways)


def all_gather(make: Make, rank: trials.Rank, nbytes: int) -> Trial:
    comm, everyone = rank.comm, [make(each, nbytes) for each in range(2)]
    x = everyone[rank.rank]
    ways = both_ways(rank, lambda world: lambda: world.allgather(x))
    return Trial(lambda: comm.all_gather_object(x), returns(everyone), ways)


def gather(make: Make, rank: trials.Rank, nbytes: int) -> Trial:
    comm, everyone = rank.comm, [make(each, nbytes) for each in range(2)]
    x = everyone[rank.rank]
    ways = both_ways(rank, lambda world: lambda: world.gather(x))
    return Trial(lambda: comm.gather_object(x), returns(everyone if rank.is_root else None), ways)


def scatter(make: Make, rank: trials.Rank, nbytes: int) -> Trial:
    comm, everyone = rank.comm, [make(each, nbytes) for each in range(2)]
    xs = everyone if rank.is_root else None
    ways = both_ways(rank, lambda world: lambda: world.scatter(xs))
    return Trial(lambda: comm.scatter_object(xs), returns(everyone[rank.rank]), ways)


def there_and_back(make: Make, rank: trials.Rank, nbytes: int) -> Trial:
    comm, other, x = rank.comm, rank.other, make(rank.rank, nbytes)

    def bind(world: object) -> Call:
        return rank.round_trip(lambda: world.send(x, other), lambda: world.recv(source=other))

    plait = rank.round_trip(lambda: comm.send_object(x, other), lambda: comm.recv_object(other))
    return Trial(plait, returns(make(other, nbytes)), both_ways(rank, bind))


def small_dict(rank: int, _: int) -> dict:
    return {"rank": rank, "step": 1200, "loss": 0.25, "phase": "train"}


def with_bytes(rank: int, nbytes: int) -> dict:
    return {"rank": rank, "data": values(rank, nbytes // 4).tobytes()}


def with_array(rank: int, nbytes: int) -> dict:
    return {"rank": rank, "weights": values(rank, nbytes // 4)}


def small_arrays(rank: int, _: int) -> list:
    return [row.copy() for row in values(rank, 25_000).reshape(1000, -1)]


CALLS = {
    "broadcast_object": broadcast,
    "all_gather_object": all_gather,
    "gather_object": gather,
    "scatter_object": scatter,
    "send_object and back": there_and_back,
}
OBJECTS = {
    "a small dict": (small_dict, UNSIZED, SMALL),
    "bytes in a dict": (with_bytes, (1_000, 100_000), SMALL),
    "an array in a dict": (with_array, (32 << 20,), LARGE),
    "1,000 small arrays": (small_arrays, UNSIZED, LARGE),
}
CASES = {
    f"{call}, {kind.__name__}": Case(partial(scalar, call, kind), UNSIZED, SCALARS)
    for call in ("all_reduce", "broadcast", "all_gather")
    for kind in (float, int, np.float32)
} | {
    f"{call}, {name}": Case(partial(prepare, make), sizes, group)
    for name, (make, sizes, group) in OBJECTS.items()
    for call, prepare in CALLS.items()
}
# mpi4py takes long over the largest object, so two of the calls cover a middle size instead.
for name in ("gather_object, an array in a dict", "scatter_object, an array in a dict"):
    CASES[name] = replace(CASES[name], sizes=(LONG,))

Rank = partial(trials.Rank, CASES)
