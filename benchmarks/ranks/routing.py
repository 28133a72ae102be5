"""Timed and checked dispatches of rows, each to a random rank, with new counts at every call."""

import time
from collections.abc import Callable
from itertools import cycle, islice

import numpy as np

from ranks.all_reduce import connect

WIDTH = 1024
CAPACITY = 64
ROUTINGS = 16

Dispatch = Callable[[int], None]


class Rank:
    """A form is the bytes of an element, and "sorted" or "indexed": where the rows to send lie."""

    def __init__(self, rank: int, size: int, library: str) -> None:
        self.rank, self.size, self.is_mpi = rank, size, library == "mpi"
        self.library = connect(rank, library)
        self.cases: dict[tuple[int, str], tuple[Dispatch, Callable[[], bool]]] = {}

    def burst(self, rows: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """When each batch began and ended, in nanoseconds of the clock that all ranks share."""
        if (rows, form) not in self.cases:
            self.cases[rows, form] = self._case(rows, *form.split())
        run, is_right = self.cases[rows, form]
        barrier, spans = self.library.barrier, []
        for _ in range(batches):
            run(max(1, calls // 10))
            barrier()
            start = time.monotonic_ns()
            run(calls)
            spans.append((start, time.monotonic_ns()))
            barrier()
        if not is_right():
            raise AssertionError(f"wrong dispatch of {rows} rows, {form}")
        return spans

    def _case(self, rows: int, element: str, layout: str) -> tuple[Dispatch, Callable[[], bool]]:
        rank, size, dtype = self.rank, self.size, np.dtype(f"u{element}")

        def empty(*shape: int) -> np.ndarray:
            words = self.library.empty(np.prod(shape) * WIDTH * dtype.itemsize // 4)
            return words.view(dtype).reshape(*shape, WIDTH)

        rng = np.random.default_rng(rows)
        values = rng.integers(1, 1 << 16, (size, rows, WIDTH)).astype(dtype)
        homes = rng.integers(size, size=(ROUTINGS, size, rows))
        if layout == "sorted":
            homes.sort()
        x, out, received = empty(rows), empty(size, CAPACITY), np.zeros(size, np.int32)
        x[:] = values[rank]
        counts = [np.bincount(each[rank], minlength=size).astype(np.int32) for each in homes]
        orders = [
            None if layout == "sorted" else each[rank].argsort(kind="stable") for each in homes
        ]
        make = self._with_mpi if self.is_mpi else self._with_plait
        run = make(x, out, received, list(zip(counts, orders, strict=True)), empty(rows))

        def is_right() -> bool:
            out.fill(0)
            run(1)
            return all(
                np.array_equal(out[peer, : received[peer]], values[peer, homes[0, peer] == rank])
                for peer in range(size)
            )

        return run, is_right

    def _with_plait(self, x, out, received, routings, _) -> Dispatch:
        dispatch = self.library.comm.all_to_all_dynamic

        def run(calls: int) -> None:
            for counts, order in islice(cycle(routings), calls):
                dispatch(x, counts, out=out, recv_counts=received, indices=order)

        return run

    def _with_mpi(self, x, out, received, routings, packed) -> Dispatch:
        """MPI gets its displacements and its descriptions of the arrays for nothing."""
        mpi = self.library.mpi
        row = mpi.BYTE.Create_contiguous(x[0].nbytes).Commit()
        exchange, dispatch, take = mpi.COMM_WORLD.Alltoall, mpi.COMM_WORLD.Alltoallv, x.take
        starts, learnt = [CAPACITY * peer for peer in range(self.size)], [received, mpi.INT]
        prepared = []
        for counts, order in routings:
            layout = counts.tolist(), (counts.cumsum() - counts).tolist()
            prepared.append(
                ([counts, mpi.INT], order, [x if order is None else packed, layout, row])
            )

        def run(calls: int) -> None:
            for counts, order, source in islice(cycle(prepared), calls):
                exchange(counts, learnt)
                if order is not None:
                    take(order, 0, packed, "clip")  # The usual mode copies twice.
                dispatch(source, [out, (received.tolist(), starts), row])

        return run

    def close(self) -> None:
        self.library.close()
