"""Arrays that are not contiguous. For MPI, NumPy copies them to and from an array that is kept."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ranks.sweep import trials
from ranks.sweep.trials import MEDIUM, ROOT, SHORT, Case, Trial, total, values, writes

GROUP = "Strided arrays"
SIZES = (SHORT, MEDIUM, 1 << 20, 4_000_012)  # At a power of two, columns collide in the cache.
BATCH, CHANNELS = 3, 24

Layout = Callable[[trials.Rank, int], np.ndarray]  # An array of about so many elements.


def square(count: int) -> tuple[int, int]:
    rows = math.isqrt(count)
    return rows, count // rows


def dense(rank: trials.Rank, count: int) -> np.ndarray:
    return rank.empty(count)


def transposed(rank: trials.Rank, count: int) -> np.ndarray:
    rows, columns = square(count)
    return rank.empty(rows * columns).reshape(columns, rows).T


def transposed_on_root(rank: trials.Rank, count: int) -> np.ndarray:
    x = transposed(rank, count)
    return x if rank.is_root else x.T.reshape(x.shape)


def column_slice(rank: trials.Rank, count: int) -> np.ndarray:
    rows, columns = square(count)
    return rank.empty(2 * rows * columns).reshape(rows, -1)[:, 1 : columns + 1]


def channels_last(rank: trials.Rank, count: int) -> np.ndarray:
    pixels = max(1, count // (BATCH * CHANNELS))
    return rank.empty(BATCH * pixels * CHANNELS).reshape(BATCH, pixels, -1).transpose(0, 2, 1)


def all_reduce(layout: Layout, rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, x = rank.comm, rank.world, layout(rank, nbytes // 4)
    copy = rank.empty(x.size).reshape(x.shape)
    here, buffer = rank.in_place, rank.typed(copy)

    def packed() -> None:
        copy[...] = x
        world.Allreduce(here, buffer)
        x[...] = copy

    direct = rank.typed(x)
    mpi = (lambda: world.Allreduce(here, direct)) if x.flags.c_contiguous else packed
    first, expected = (a.reshape(x.shape) for a in (values(rank.rank, x.size), total(x.size)))
    return Trial(lambda: comm.all_reduce(x), writes(x, expected, first), {"copies": mpi})


def broadcast(layout: Layout, rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, x = rank.comm, rank.world, layout(rank, nbytes // 4)
    copy = rank.empty(x.size).reshape(x.shape)
    buffer = rank.typed(copy)

    def pack() -> None:
        copy[...] = x
        world.Bcast(buffer)

    def unpack() -> None:
        world.Bcast(buffer)
        x[...] = copy

    first, expected = (values(each, x.size).reshape(x.shape) for each in (rank.rank, ROOT))
    ways = {"copies": pack if rank.is_root else unpack}
    return Trial(lambda: comm.broadcast(x), writes(x, expected, first), ways)


def all_gather(layout: Layout, rank: trials.Rank, nbytes: int) -> Trial:
    """The result is dense, so for MPI the input is copied straight into its place there."""
    comm, world, x = rank.comm, rank.world, layout(rank, max(1, nbytes // 8))
    out = rank.empty(2 * x.size).reshape(2, *x.shape)
    expected = np.stack([values(each, x.size).reshape(x.shape) for each in range(2)])
    x[...] = expected[rank.rank]
    here, buffer, own = rank.in_place, rank.typed(out), out[rank.rank]

    def mpi() -> None:
        own[...] = x
        world.Allgather(here, buffer)

    return Trial(lambda: comm.all_gather(x, out=out), writes(out, expected), {"copies": mpi})


LAYOUTS: dict[str, Layout] = {
    "transposed": transposed,
    "transposed on one rank": transposed_on_root,
    "every other element": lambda rank, count: rank.empty(2 * count)[::2],
    "column slice": column_slice,
    "channels last": channels_last,
    "reversed": lambda rank, count: rank.empty(count)[::-1],
}
CALLS = {all_reduce: list(LAYOUTS), broadcast: ["column slice"], all_gather: ["transposed"]}
CASES = {call.__name__: Case(partial(call, dense)) for call in CALLS} | {
    f"{call.__name__}, {name}": Case(partial(call, LAYOUTS[name]), SIZES, GROUP, call.__name__)
    for call, names in CALLS.items()
    for name in names
}

Rank = partial(trials.Rank, CASES)
