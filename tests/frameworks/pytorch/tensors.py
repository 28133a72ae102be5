"""Inputs and ways of calling that the tests of the PyTorch backends share."""

import functools

import torch
import torch.distributed as dist


def values(rank, *shape, dtype=torch.float32):
    """Small positive integers, whose sums every type holds exactly."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 5, shape, generator=generator).to(dtype)


def everyone(size, *shape, dtype=torch.float32):
    return torch.stack([values(rank, *shape, dtype=dtype) for rank in range(size)])


def both_ways(check):
    """Give `check` a way to make a call: first blocking, then asynchronous."""

    def blocking(collective, *args):
        assert collective(*args) is None

    def asynchronous(collective, *args):
        work = collective(*args, async_op=True)
        assert work.wait() and work.is_completed()

    @functools.wraps(check)
    def run(rank, size):
        check(rank, size, blocking)
        check(rank, size, asynchronous)

    return run


def total(value, group=None):
    x = torch.tensor([value])
    dist.all_reduce(x, group=group)
    return x.item()
