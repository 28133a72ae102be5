"""Timed batches of small calls through `torch.distributed`, and of small steps of DDP."""

import time
from collections.abc import Callable
from functools import partial
from itertools import repeat

import torch
import torch.distributed as dist

from ranks.frameworks import collectives, idle

WIDTH, LAYERS, BATCH = 32, 4, 8


class Rank(collectives.Rank):
    def __init__(self, rank: int, size: int, backend: str) -> None:
        idle.register()
        super().__init__(rank, size, backend)
        self.is_checked = backend != "idle"
        self.together = dist.new_group(backend="plait")  # The idle backend's barrier holds nobody.
        self.models = {
            "compute": layers(),
            "ddp": torch.nn.parallel.DistributedDataParallel(layers()),
        }

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        call, reset, is_right = self.prepare_small(nbytes // 4 // self.size * self.size, form)
        spans = []
        for _ in range(batches):
            reset()
            call()
            if self.is_checked and not is_right():
                raise AssertionError(f"wrong result of {form} on {nbytes} bytes")
            dist.barrier(self.together)
            start = time.monotonic_ns()
            for _ in repeat(None, calls):
                call()
            spans.append((start, time.monotonic_ns()))
        return spans

    def prepare_small(self, count: int, form: str) -> tuple[Callable, Callable, Callable]:
        """The call, what must precede one that is checked, and the check."""
        if form in self.models:
            return self.prepare_step(self.models[form], form == "ddp")
        if form == "barrier":
            return dist.barrier, lambda: None, lambda: True
        call, out, expected = self.prepare(count, form)  # A broadcast, for a form that it lacks.
        own, is_root = self.inputs[self.rank], self.rank == 0
        block, start = count // self.size, partial(dist.all_reduce, out, async_op=True)
        parts = list(self.inputs[0].clone().chunk(self.size)) if is_root else None
        match form:
            case "all_reduce":
                call, expected = partial(dist.all_reduce, out), self.inputs.sum(0)
            case "async all_reduce, wait":
                call, expected = lambda: start().wait(), self.inputs.sum(0)
            case "async all_reduce, future":
                call, expected = lambda: start().get_future().wait(), self.inputs.sum(0)
            case "reduce":
                call, expected = (
                    partial(dist.reduce, out, 0),
                    self.inputs.sum(0) if is_root else own,
                )
            case "gather":
                parts = list(out.chunk(self.size)) if is_root else None
                call = partial(dist.gather, own[:block].clone(), parts, 0)
                expected = self.inputs[:, :block].flatten() if is_root else own
            case "scatter":
                out, expected = out[:block], self.inputs[0].chunk(self.size)[self.rank]
                call = partial(dist.scatter, out, parts, 0)
        return call, lambda: out.copy_(own[: len(out)]), lambda: out.equal(expected)

    def prepare_step(self, model: torch.nn.Module, averages: bool) -> tuple[Callable, ...]:
        x, bias = torch.ones(BATCH, WIDTH), list(model.parameters())[-1]
        scale = torch.full((BATCH, WIDTH), 1.0 + self.rank)
        expected = BATCH * ((1 + self.size) / 2 if averages else 1 + self.rank)
        return (
            lambda: model(x).backward(scale),
            model.zero_grad,
            lambda: bias.grad.eq(expected).all(),
        )


def layers() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
