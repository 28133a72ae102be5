"""Timed and checked batches of any collective, with Plait, an MPI, Gloo or the bare copy."""

import time
from collections.abc import Callable
from itertools import repeat

import numpy as np

from ranks import libraries
from ranks.all_reduce import PERIOD, SMALLEST
from ranks.bare_copy import ROOT, BareCopy

IN_PLACE = ("all_reduce", "reduce", "broadcast")  # The only form that `torch.distributed` has.

Call = Callable[[], object]


def there_and_back(rank: int, send: Callable, receive: Callable, x: object, out: object) -> Call:
    """The form "send", between two ranks."""
    if rank == ROOT:
        return lambda: (send(x, 1), receive(out, 1))
    return lambda: (receive(out, ROOT), send(x, ROOT))


def after_writing(x: np.ndarray, source: np.ndarray, call: Call) -> Call:
    """By arithmetic, as a program would: a long `memcpy` goes round the cache."""
    return lambda: (np.positive(source, x), call())


def looped(call: Call) -> Callable[[int], None]:
    def run(calls: int) -> None:
        for _ in repeat(None, calls):
            call()

    return run


class Plait(libraries.Plait):
    def call(self, collective: str, x: np.ndarray, out: np.ndarray, algorithm: str) -> Call:
        if collective == "send":
            return there_and_back(self.comm.rank, self.comm.send, self.comm.recv, x, out)
        method, by = getattr(self.comm, collective), algorithm or None
        if collective in IN_PLACE:
            return (lambda: method(x, algorithm=by)) if by else lambda: method(x)
        if self.comm.rank != ROOT:
            x, out = None if collective == "scatter" else x, None if collective == "gather" else out
        return (lambda: method(x, out=out, algorithm=by)) if by else lambda: method(x, out=out)


class Mpi(libraries.Mpi):
    def call(self, collective: str, x: np.ndarray, out: np.ndarray, _: str) -> Call:
        world = self.mpi.COMM_WORLD
        here, source, target = self.mpi.IN_PLACE, [x, self.mpi.FLOAT], [out, self.mpi.FLOAT]
        if collective == "send":
            return there_and_back(world.rank, world.Send, world.Recv, source, target)
        method, first, second = {
            "all_reduce": (world.Allreduce, here, source),
            "reduce": (world.Reduce, *((here, source) if world.rank == ROOT else (source, None))),
            "broadcast": (world.Bcast, source, ROOT),
            "all_gather": (world.Allgather, source, target),
            "gather": (world.Gather, source, target),
            "reduce_scatter": (world.Reduce_scatter_block, source, target),
            "scatter": (world.Scatter, source, target),
            "all_to_all": (world.Alltoall, source, target),
        }[collective]
        return lambda: method(first, second)


class Gloo(libraries.TorchDistributed):
    def call(self, collective: str, x: np.ndarray, out: np.ndarray, _: str) -> Call:
        dist = self.torch.distributed
        source, target = self.torch.from_numpy(x), self.torch.from_numpy(out)
        sources, targets = (
            list(tensor.chunk(dist.get_world_size())) if dist.get_rank() == ROOT else None
            for tensor in (source, target)
        )
        # Older versions of PyTorch have only the second names.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return {
            "all_reduce": lambda: dist.all_reduce(source),
            "reduce": lambda: dist.reduce(source, ROOT),
            "broadcast": lambda: dist.broadcast(source, ROOT),
            "all_gather": lambda: gather(target, source),
            "gather": lambda: dist.gather(source, targets, ROOT),
            "reduce_scatter": lambda: scatter(target, source),
            "scatter": lambda: dist.scatter(target, sources, ROOT),
            "all_to_all": lambda: dist.all_to_all_single(target, source),
        }[collective]


class Rank:
    """A form is a collective's name, perhaps with a space and an algorithm's or a bare copy's.

    With the argument "fresh", a call first writes its input.
    """

    def __init__(self, rank: int, size: int, library: str, *arguments: str) -> None:
        self.rank, self.size, self.fresh = rank, size, arguments == ("fresh",)
        self.library = {
            "plait": Plait,
            "mpi": Mpi,
            "gloo": lambda: Gloo("gloo"),
            "bare": lambda: BareCopy(rank, *arguments),
        }[library]()
        self.arrays: dict[int, list[np.ndarray]] = {}
        # One period of each rank's input. Sums are exact, and stay finite through a batch.
        periods = np.arange(1, PERIOD + 1) * np.arange(1, size + 1)[:, None] % 509 + 1.0
        self.periods = (periods * SMALLEST).astype(np.float32)

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """As for all-reduce. `nbytes` is the length of the longer of a call's arrays."""
        call, reset, check = self._prepare(nbytes, form)
        run = call if isinstance(self.library, BareCopy) else looped(call)
        barrier, spans = self.library.barrier, []
        for _ in range(batches):
            reset()
            run(max(1, calls // 10))
            barrier()
            start = time.monotonic_ns()
            run(calls)
            spans.append((start, time.monotonic_ns()))
            barrier()
        # Gloo's reduce changes the other ranks' inputs, so only a first call has a known result.
        reset()
        call()
        if wrong := check():
            raise AssertionError(f"{wrong} wrong elements from {form} of {nbytes} bytes")
        return spans

    def wrong(self, nbytes: int, form: str) -> int:
        """How many elements one call gets wrong."""
        call, reset, check = self._prepare(nbytes, form)
        reset()
        call()
        return check()

    def accepts(self, form: str) -> bool:
        """Whether the algorithm is one for this layout."""
        call, reset, _ = self._prepare(4, form)
        reset()
        try:
            call()
        except ValueError:
            return False
        return True

    def _prepare(self, nbytes: int, form: str) -> tuple[Call, Call, Callable[[], int]]:
        collective, _, algorithm = form.partition(" ")
        block = max(1, nbytes // 4 // self.size)
        count = max(1, nbytes // 4) if collective in (*IN_PLACE, "send") else block * self.size
        if count not in self.arrays:
            self.arrays[count] = [self.library.empty(count) for _ in range(2)]
        x, out = self.arrays[count]
        x = x[:block] if collective in ("all_gather", "gather") else x
        out = out[:block] if collective in ("reduce_scatter", "scatter") else out
        result = x if collective in IN_PLACE else out

        def reset() -> None:
            for piece in _pieces(x):
                piece[:] = self.periods[self.rank, : piece.shape[-1]]
            out.fill(0)

        def check() -> int:
            expected = self._expected(collective, block)
            return sum(
                int(np.count_nonzero(piece != period[: piece.shape[-1]]))
                for part, period in zip(result.reshape(len(expected), -1), expected, strict=True)
                for piece in _pieces(part)
            )

        call = self.library.call(collective, x, out, algorithm)
        if self.fresh:
            reset()
            has_input = collective not in ("broadcast", "scatter") or self.rank == ROOT
            source = self.library.empty(x.size * has_input)
            source[:] = x[: source.size]
            call = after_writing(x[: source.size], source, call)
        idle = collective in ("reduce", "gather") and self.rank != ROOT
        return call, reset, (lambda: 0) if idle else check

    def _expected(self, collective: str, block: int) -> np.ndarray:
        """The first period of each of the result's equal parts."""
        periods = self.periods
        if collective == "send":
            return periods[[1 - self.rank]]
        if collective in ("reduce_scatter", "scatter", "all_to_all"):
            periods = np.roll(periods, -self.rank * block, axis=1)
        if "reduce" in collective:
            return periods.sum(axis=0, keepdims=True)
        return periods[[ROOT]] if collective in ("broadcast", "scatter") else periods

    def close(self) -> None:
        self.library.close()


def _pieces(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The whole periods as rows, and the rest."""
    whole = x.size - x.size % PERIOD
    return x[:whole].reshape(-1, PERIOD), x[whole:]
