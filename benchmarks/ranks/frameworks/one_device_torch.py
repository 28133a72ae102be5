"""Timed and checked steps of a sharded stack of MLPs, compiled with and without its collectives."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ranks.frameworks._compat import functional_collectives as functional

WIDTH = 64
LAYERS = 8

Step = Callable[[], list[torch.Tensor]]


def sharded(x, weights):
    """Each layer is split by sequence, by expert and by tensor, with a norm over all ranks."""
    world = dist.group.WORLD
    for up, down in weights:
        squares = functional.all_reduce((x * x).mean(1, keepdim=True), "sum", world)
        rows = functional.all_gather_single(x * torch.rsqrt(squares + 1e-5), 0, world)
        hidden = functional.all_to_all_single(torch.relu(rows @ up), None, None, world)
        x = x + functional.reduce_scatter_single(hidden @ down, "sum", 0, world)
    return x


def unsharded(x, weights):
    for up, down in weights:
        squares = (x * x).mean(1, keepdim=True)
        rows = x * torch.rsqrt(squares + 1e-5)
        hidden = torch.relu(rows @ up)
        x = x + hidden @ down
    return x


CONTENDERS = {
    "without": (unsharded, "inductor"),
    "plait": (sharded, "plait"),
    "inductor": (sharded, "inductor"),
}


def _step(model, nbytes: int, training: bool) -> Step:
    torch.manual_seed(0)
    x = torch.randn(max(1, nbytes // (4 * WIDTH)), WIDTH)
    flat = [torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH) for _ in range(2 * LAYERS)]
    weights, seed = list(zip(flat[::2], flat[1::2], strict=True)), torch.randn_like(x)

    def infer() -> list[torch.Tensor]:
        with torch.no_grad():
            return [model(x, weights)]

    def train() -> list[torch.Tensor]:
        y = model(x, weights)
        return [y, *torch.autograd.grad(y, flat, seed)]

    return train if training else infer


class Rank:
    """A form is a contender, and "inference" or "training". A size is that of the activations."""

    def __init__(self, rank: int, size: int) -> None:
        dist.init_process_group("plait")
        torch.compiler.config.recompile_limit = 256  # Every case is a graph of the same function.
        self.cases: dict[tuple[int, str], tuple[Step, list[torch.Tensor]]] = {}

    def burst(self, nbytes: int, form: str, calls: int, batches: int) -> list[tuple[int, int]]:
        """When each batch began and ended, in nanoseconds."""
        if (nbytes, form) not in self.cases:
            self.cases[nbytes, form] = self._case(nbytes, *form.split())
        step, expected = self.cases[nbytes, form]
        step()
        spans = []
        for _ in range(batches):
            start = time.monotonic_ns()
            for _ in range(calls):
                results = step()
            spans.append((start, time.monotonic_ns()))
        for result, right in zip(results, expected, strict=True):
            # By norm, since rounding may put an element on the other side of a ReLU's corner.
            if not (result - right).norm() <= 1e-2 * right.norm():
                raise AssertionError(f"wrong result at {nbytes} bytes, {form}")
        return spans

    def _case(self, nbytes: int, contender: str, kind: str) -> tuple[Step, list[torch.Tensor]]:
        model, backend = CONTENDERS[contender]
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
        training = kind == "training"
        return _step(compiled, nbytes, training), _step(unsharded, nbytes, training)()

    def close(self) -> None:
        dist.destroy_process_group()
