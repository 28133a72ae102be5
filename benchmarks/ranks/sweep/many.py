"""Many tags, pending calls or shared arrays at once. A size is their number."""

import random
from functools import partial

import numpy as np

import plait
from ranks.sweep import trials
from ranks.sweep.trials import (
    LONG,
    LONGEST,
    ROOT,
    SHORT,
    Case,
    Check,
    Trial,
    returns,
    same,
    values,
    writes,
)

COUNTS = (1_000, 10_000, 100_000)
GROWTH, FRESH = "Growth", "New arrays"
ITEM = 3  # Elements of each message or array.


def messages(rank: trials.Rank, count: int) -> tuple[list[tuple[int, np.ndarray]], Check]:
    """Each message with its tag. The root sends them."""
    whole, expected = rank.empty(count * ITEM), values(ROOT, count * ITEM)
    check = writes(whole, expected, expected if rank.is_root else 0)
    return list(enumerate(whole.reshape(count, ITEM))), check


def sent_first(step: int, rank: trials.Rank, count: int) -> Trial:
    comm, (tagged, check) = rank.comm, messages(rank, count)

    def send() -> None:
        works = [comm.send(x, rank.other, tag, async_op=True) for tag, x in tagged]
        comm.barrier()
        rank.wait_all(works)

    def receive() -> None:
        comm.barrier()
        for tag, x in tagged[::step]:
            comm.recv(x, ROOT, tag)

    return Trial(send if rank.is_root else receive, check)


def posted_first(source: int | None, rank: trials.Rank, count: int) -> Trial:
    comm, (tagged, check) = rank.comm, messages(rank, count)

    def send() -> None:
        comm.barrier()
        for tag, x in reversed(tagged):
            comm.send(x, rank.other, tag)

    def receive() -> None:
        works = [comm.recv(x, source, tag, async_op=True) for tag, x in tagged]
        comm.barrier()
        rank.wait_all(works)

    return Trial(send if rank.is_root else receive, check)


def pending_sums(rank: trials.Rank, count: int) -> Trial:
    """The other rank starts only when the root has issued all, so that all are pending."""
    comm, (whole, check) = rank.comm, rank.summand(count * ITEM)
    arrays, signal = list(whole.reshape(count, ITEM)), np.zeros(1)

    def call() -> None:
        if not rank.is_root:
            comm.recv(signal, ROOT)
        works = [comm.all_reduce(x, async_op=True) for x in arrays]
        if rank.is_root:
            comm.send(signal, rank.other)
        rank.wait_all(works)

    return Trial(call, check)


def drained(rank: trials.Rank, count: int) -> Trial:
    """Each receive is dealt with as it ends, and None takes its place in the list."""
    comm, (tagged, check) = rank.comm, messages(rank, count)
    shuffled = random.Random(0).sample(tagged, count)

    def send() -> None:
        comm.barrier()
        for tag, x in shuffled:
            comm.send(x, rank.other, tag)

    def receive() -> None:
        works = [comm.recv(x, ROOT, tag, async_op=True) for tag, x in tagged]
        comm.barrier()
        for _ in range(count):
            index = plait.wait_any(works)
            works[index].wait()
            works[index] = None

    return Trial(send if rank.is_root else receive, check)


def live_arrays(rank: trials.Rank, count: int) -> Trial:
    comm, order = rank.comm, random.Random(0).sample(range(count), count)

    def call() -> bool:
        arrays = {index: comm.empty(ITEM, np.float32) for index in range(count)}
        for index, x in arrays.items():
            x[0] = index
        return [arrays.pop(index)[0] for index in order] == order

    return Trial(call, returns(True))


def new_array(is_shared: bool, rank: trials.Rank, nbytes: int) -> Trial:
    comm, count = rank.comm, nbytes // 4
    empty, own = comm.empty if is_shared else np.empty, rank.rank + 1.0

    def call() -> np.ndarray:
        x = empty(count, np.float32)
        x.fill(own)
        return comm.all_reduce(x)

    return Trial(call, Check(partial(same, b=np.full(count, 3, np.float32))))


CASES = {
    "pending sends": Case(partial(sent_first, 1), COUNTS, GROWTH),
    "tags received in reverse": Case(partial(sent_first, -1), COUNTS, GROWTH),
    "receives matched in reverse": Case(partial(posted_first, ROOT), COUNTS, GROWTH),
    "receives from any rank matched in reverse": Case(partial(posted_first, None), COUNTS, GROWTH),
    "pending all_reduces": Case(pending_sums, COUNTS, GROWTH),
    "receives drained by wait_any": Case(drained, COUNTS, GROWTH),
    "live comm.empty arrays": Case(live_arrays, COUNTS, GROWTH),
    "np.empty": Case(partial(new_array, False)),
    "comm.empty, fill, all_reduce": Case(
        partial(new_array, True), (SHORT, LONG, LONGEST), FRESH, "np.empty"
    ),
}

Rank = partial(trials.Rank, CASES)
