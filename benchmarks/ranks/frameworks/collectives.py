"""Timed and checked batches of one collective through `torch.distributed`."""

import time
from functools import partial
from itertools import repeat

import torch
import torch.distributed as dist

from ranks import libraries
from ranks.all_reduce import PERIOD


class Rank:
    def __init__(self, rank: int, size: int, backend: str) -> None:
        self.rank, self.size = rank, size
        self.library = libraries.TorchDistributed(backend)
        self.count, self.inputs = 0, torch.empty(0)

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """As for all-reduce. `nbytes` is the length of the longer of a call's tensors."""
        call, out, expected = self.prepare(nbytes // 4 // self.size * self.size, form)
        spans = []
        for _ in range(batches):
            for _ in range(max(1, calls // 10)):
                call()
            if not (form == "broadcast" and self.rank == 0):
                out.zero_()
            dist.barrier()
            start = time.monotonic_ns()
            for _ in repeat(None, calls):
                call()
            spans.append((start, time.monotonic_ns()))
            dist.barrier()
            if not out.equal(expected):
                raise AssertionError(f"wrong result of {form} on {nbytes} bytes")
        return spans

    def prepare(self, count: int, form: str) -> tuple[partial, torch.Tensor, torch.Tensor]:
        """The call, what it writes, and what that must then hold."""
        if count != self.count:
            period = torch.arange(PERIOD * self.size, dtype=torch.float32).view(self.size, PERIOD)
            self.count, self.inputs = count, (period + 1).repeat(1, count // PERIOD + 1)[:, :count]
        blocks, rank = self.inputs.unflatten(1, (self.size, -1)), self.rank
        x, out = (torch.from_numpy(self.library.empty(count)) for _ in range(2))
        x.copy_(self.inputs[rank])
        block = count // self.size
        match form:
            case "all_gather":
                parts = list(out.chunk(self.size))
                return partial(dist.all_gather, parts, x[:block]), out, blocks[:, 0].flatten()
            case "all_gather_single":
                return partial(dist.all_gather_single, out, x[:block]), out, blocks[:, 0].flatten()
            case "reduce_scatter":
                call = partial(dist.reduce_scatter, out[:block], list(x.chunk(self.size)))
                return call, out[:block], blocks[:, rank].sum(0)
            case "reduce_scatter_single":
                call = partial(dist.reduce_scatter_single, out[:block], x)
                return call, out[:block], blocks[:, rank].sum(0)
            case "all_to_all_single":
                return partial(dist.all_to_all_single, out, x), out, blocks[:, rank].flatten()
            case "all_to_all":
                lists = (list(tensor.chunk(self.size)) for tensor in (out, x))
                return partial(dist.all_to_all, *lists), out, blocks[:, rank].flatten()
        return partial(dist.broadcast, x, 0), x, self.inputs[0]

    def close(self) -> None:
        self.library.close()
