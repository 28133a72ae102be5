"""Asynchronous calls: waited for at once, many in a row, and beside a computation."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ranks.sweep import trials
from ranks.sweep.trials import (
    LONG,
    LONGEST,
    MEDIUM,
    SHORT,
    Call,
    Case,
    Check,
    Trial,
    values,
    writes,
)

IN_A_ROW = 100
SUMS, MESSAGES, OVERLAP = "Asynchronous all-reduce", "Asynchronous messages", "Overlap"
AT_ONCE, MANY, EXCHANGE = "all_reduce, wait", f"{IN_A_ROW} all_reduces, wait", "recv, send, wait"


def blocking(rank: trials.Rank, nbytes: int) -> Trial:
    comm, (x, check) = rank.comm, rank.summand(nbytes // 4)
    return Trial(lambda: comm.all_reduce(x), check)


def at_once(rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (x, check) = rank.comm, rank.world, rank.summand(nbytes // 4)
    here, buffer = rank.in_place, rank.typed(x)
    return Trial(
        lambda: comm.all_reduce(x, async_op=True).wait(),
        check,
        {"Iallreduce": lambda: world.Iallreduce(here, buffer).Wait()},
    )


def rows(rank: trials.Rank, nbytes: int) -> tuple[list[np.ndarray], Check]:
    whole, check = rank.summand(IN_A_ROW * (nbytes // 4))
    return list(whole.reshape(IN_A_ROW, -1)), check


def blocking_row(rank: trials.Rank, nbytes: int) -> Trial:
    comm, (arrays, check) = rank.comm, rows(rank, nbytes)
    return Trial(lambda: [comm.all_reduce(x) for x in arrays], check)


def in_a_row(rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (arrays, check) = rank.comm, rank.world, rows(rank, nbytes)
    here, buffers = rank.in_place, [rank.typed(x) for x in arrays]
    return Trial(
        lambda: rank.wait_all([comm.all_reduce(x, async_op=True) for x in arrays]),
        check,
        {"Waitall": lambda: rank.wait_all([world.Iallreduce(here, x) for x in buffers])},
    )


def exchange(rank: trials.Rank, nbytes: int, is_blocking: bool = False) -> Trial:
    comm, world, other, count = rank.comm, rank.world, rank.other, nbytes // 4
    x, out, wait_all = rank.input(count), rank.empty(count), rank.wait_all
    source, target, check = rank.typed(x), rank.typed(out), writes(out, values(other, count))
    if is_blocking:
        return Trial(lambda: comm.sendrecv(x, other, out, other), check)
    return Trial(
        lambda: wait_all(
            [comm.recv(out, other, async_op=True), comm.send(x, other, async_op=True)]
        ),
        check,
        {"Waitall": lambda: wait_all([world.Irecv(target, other), world.Isend(source, other)])},
    )


def computation(rank: trials.Rank, count: int, steps: int) -> Call:
    """NumPy releases the GIL in an operation on more than 500 elements."""
    x, out = rank.empty(count), rank.empty(count)
    x[:] = np.linspace(1, 2, count)

    def compute() -> np.ndarray:
        for _ in range(steps):
            np.sin(x, out)
        return out

    return compute


def alone(make: Callable[[trials.Rank], Call], rank: trials.Rank, _: int) -> Trial:
    compute = make(rank)
    return Trial(compute, Check(lambda out: out.min() > 0.8), {"alone": compute})


def overlapped(make: Callable[[trials.Rank], Call], rank: trials.Rank, nbytes: int) -> Trial:
    comm, world, (x, check) = rank.comm, rank.world, rank.summand(nbytes // 4)
    here, buffer, compute = rank.in_place, rank.typed(x), make(rank)

    def plait() -> None:
        work = comm.all_reduce(x, async_op=True)
        compute()
        work.wait()

    def mpi() -> None:
        request = world.Iallreduce(here, buffer)
        compute()
        request.Wait()

    return Trial(plait, check, {"Iallreduce": mpi})


CASES = {
    "blocking": Case(blocking),
    "blocking row": Case(blocking_row),
    "sendrecv": Case(partial(exchange, is_blocking=True)),
    AT_ONCE: Case(at_once, (12, SHORT, MEDIUM, LONG, LONGEST), SUMS, "blocking"),
    MANY: Case(in_a_row, (12, SHORT, MEDIUM), SUMS, "blocking row"),
    EXCHANGE: Case(exchange, (12, SHORT, MEDIUM, LONG), MESSAGES, "sendrecv"),
}
for name, count, steps in (("releases the GIL", 10_000, 2), ("holds the GIL", 200, 64)):
    make = partial(computation, count=count, steps=steps)
    CASES[name] = Case(partial(alone, make))
    CASES[f"beside compute that {name}"] = Case(
        partial(overlapped, make), (SHORT, MEDIUM, LONG), OVERLAP, "blocking", less=name
    )

Rank = partial(trials.Rank, CASES)
