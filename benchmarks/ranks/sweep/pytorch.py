"""Calls through `torch.distributed`. Each one's plain form is the communicator's own call."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np

from ranks import libraries
from ranks.sweep import asynchronous, objects, strided, trials
from ranks.sweep.trials import (
    LONG,
    ROOT,
    SHORT,
    UNSIZED,
    Call,
    Case,
    Check,
    Trial,
    returns,
    total,
    values,
    writes,
)

SIZES = (SHORT, LONG)
GROUP = "torch.distributed"


class Rank(trials.Rank):
    def __init__(self, rank: int, size: int, backend: str) -> None:
        super().__init__(CASES, rank, size, backend)
        self.tensor, self.dist = self.library.torch.from_numpy, self.library.torch.distributed
        if backend == "plait":
            self.comm = import_module("plait").init()

    def connect(self, library: str) -> libraries.Library:
        return libraries.TorchDistributed(library)


def on_both(call: Call, check: Check) -> Trial:
    return Trial(call, check, {"same": call})


def at_once(rank: Rank, nbytes: int) -> Trial:
    dist, (array, check) = rank.dist, rank.summand(nbytes // 4)
    x = rank.tensor(array)
    return on_both(lambda: dist.all_reduce(x, async_op=True).wait(), check)


def in_a_row(is_coalesced: bool, rank: Rank, nbytes: int) -> Trial:
    dist, (arrays, check) = rank.dist, asynchronous.rows(rank, nbytes)
    xs = [rank.tensor(x) for x in arrays]
    if is_coalesced:
        return on_both(lambda: dist.all_reduce_coalesced(xs), check)
    return on_both(lambda: wait([dist.all_reduce(x, async_op=True) for x in xs]), check)


def wait(works: list) -> None:
    for work in works:
        work.wait()


def exchange(is_batch: bool, rank: Rank, nbytes: int) -> Trial:
    dist, other, array = rank.dist, rank.other, rank.empty(nbytes // 4)
    x, out = rank.tensor(rank.input(array.size)), rank.tensor(array)
    check = writes(array, values(other, array.size))
    if is_batch:
        batch = [dist.P2POp(dist.irecv, out, other), dist.P2POp(dist.isend, x, other)]
        return on_both(lambda: wait(dist.batch_isend_irecv(batch)), check)
    return on_both(lambda: wait([dist.irecv(out, other), dist.isend(x, other)]), check)


def of_objects(name: str, make: objects.Make, rank: Rank, nbytes: int) -> Trial:
    dist, everyone = rank.dist, [make(each, nbytes) for each in range(2)]
    x, is_root = everyone[rank.rank], rank.is_root

    def broadcast() -> object:
        dist.broadcast_object_list(found := [x], ROOT)
        return found[0]

    def all_gather() -> list:
        dist.all_gather_object(found := [None, None], x)
        return found

    def gather() -> list | None:
        dist.gather_object(x, found := [None, None] if is_root else None, ROOT)
        return found

    call, expected = {
        "broadcast_object": (broadcast, everyone[ROOT]),
        "all_gather_object": (all_gather, everyone),
        "gather_object": (gather, everyone if is_root else None),
    }[name]
    return on_both(call, returns(expected))


def not_contiguous(layout: strided.Layout, rank: Rank, nbytes: int) -> Trial:
    """Gloo ignores strides, so it is given a copy of a tensor that has gaps."""
    dist, array = rank.dist, layout(rank, nbytes // 4)
    x, copy = rank.tensor(array), rank.tensor(rank.empty(array.size).reshape(array.shape))
    first, sums = (a.reshape(x.shape) for a in (values(rank.rank, array.size), total(array.size)))
    check = writes(array, sums, first)
    if np.shares_memory(array, array.ravel("K")):  # It has no gaps, so `ravel` made no copy.
        return on_both(lambda: dist.all_reduce(x), check)
    ways = {"copies": lambda: (dist.all_reduce(copy.copy_(x)), x.copy_(copy))}
    return Trial(lambda: dist.all_reduce(x), check, ways)


OWN = {
    f"own {name}": replace(case, sizes=())
    for table in (asynchronous, objects, strided)
    for name, case in table.CASES.items()
}
ROW = asynchronous.IN_A_ROW
CALLS = {
    "async all_reduce, wait": (at_once, SIZES, asynchronous.AT_ONCE),
    f"{ROW} async all_reduces, wait": (partial(in_a_row, False), (SHORT,), asynchronous.MANY),
    f"all_reduce_coalesced of {ROW}": (partial(in_a_row, True), (SHORT,), asynchronous.MANY),
    "irecv, isend, wait": (partial(exchange, False), SIZES, asynchronous.EXCHANGE),
    "batch_isend_irecv, wait": (partial(exchange, True), SIZES, asynchronous.EXCHANGE),
}
for kind, sizes in (("a small dict", UNSIZED), ("an array in a dict", (LONG,))):
    for call in ("broadcast_object", "all_gather_object", "gather_object"):
        name = f"{call}, {kind}"
        CALLS[name] = (partial(of_objects, call, objects.OBJECTS[kind][0]), sizes, name)
for kind in ("transposed", "channels last", "every other element"):
    name = f"all_reduce, {kind}"
    CALLS[name] = (partial(not_contiguous, strided.LAYOUTS[kind]), SIZES, name)
CASES = OWN | {
    name: Case(prepare, sizes, GROUP, f"own {own}") for name, (prepare, sizes, own) in CALLS.items()
}
