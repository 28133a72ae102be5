"""DistributedDataParallel and what builds on it, each against a run in one process."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.frameworks.pytorch import spellings
from tests.frameworks.training.model import (
    BATCH,
    STEPS,
    assert_trained,
    batch,
    make_model,
    make_optimizer,
    train,
)
from tests.support.shell import wait_until


def ddp(model=None, **options):
    """With a bucket for nearly every parameter."""
    return DistributedDataParallel(model or make_model(), bucket_cap_mb=0.001, **options)


def with_each_option(rank, size):
    for option in ("gradient_as_bucket_view", "find_unused_parameters", "static_graph"):
        model = make_model()
        nn.init.constant_(model[0][0].weight, 7) if rank else None  # Rank 0's must replace it.
        assert_trained(train(ddp(model, **{option: True}), rank, size))


def with_hooks(rank, size):
    for hook, tolerance in (
        (default_hooks.allreduce_hook, 1e-10),
        (default_hooks.fp16_compress_hook, 1e-3),
    ):
        model = ddp()
        model.register_comm_hook(None, hook)
        assert_trained(train(model, rank, size), tolerance=tolerance)


def with_the_built_in_hooks(rank, size):
    for hook in dist.BuiltinCommHookType.__members__.values():
        if spellings.HAS_BACKEND and hook.name == "FP16_COMPRESS":
            continue  # It cannot read a future that was completed from Python.
        model = ddp()
        model._register_builtin_comm_hook(hook)
        assert_trained(train(model, rank, size), tolerance=1e-3)


def with_collectives_in_callbacks(rank, size):
    """PowerSGD at full rank loses nothing. Each rank is late in turn, so their futures differ."""
    model = ddp()
    state = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=8, start_powerSGD_iter=2, min_compression_rate=0
    )
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def late(step, *place):
        time.sleep(0.1 * (step % size == rank))
        return batch(step, *place)

    steps = range(8)
    reference = train(make_model(), steps=steps)
    assert_trained(train(model, rank, size, steps=steps, data=late), reference, 1e-6)


def with_sparse_gradients(rank, size):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(30, 8, sparse=True), nn.Linear(8, 8)).double()

    def words(step, *place):
        x, y = batch(step, *place)
        return (x[:, 0].abs() * 10).long() % 30, y

    model = train(ddp(make()), rank, size, data=words)
    assert model.module[0].weight.grad.is_sparse
    assert_trained(model, train(make(), data=words))


def with_uneven_inputs(rank, size):
    """Only rank 0 has batches after the first, and the others shadow its collectives."""
    model = ddp(find_unused_parameters=True)
    with model.join(divide_by_initial_world_size=False):
        train(model, steps=range(1 if rank else STEPS))
    assert_trained(model)


def with_a_sharded_optimizer(rank, size):
    model = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    assert_trained(train(model, rank, size, optimizer))
    optimizer.consolidate_state_dict()
    if rank == 0:
        reference = make_model()
        train(reference, optimizer=(whole := make_optimizer(reference.parameters())))
        torch.testing.assert_close(optimizer.state_dict()["state"], whole.state_dict()["state"])


def with_forked_loaders(rank, size):
    columns = zip(*(batch(step) for step in range(STEPS)), strict=True)
    rows = TensorDataset(*map(torch.cat, columns))
    sampler = DistributedSampler(rows, shuffle=False)
    for _ in range(2):
        loader = iter(
            DataLoader(
                rows, BATCH // size, sampler=sampler, num_workers=2, multiprocessing_context="fork"
            )
        )
        assert_trained(train(ddp(), data=lambda *_, loader=loader: next(loader)))


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_training(on_ranks, size):
    on_ranks(
        size,
        *(with_each_option, with_hooks, with_collectives_in_callbacks, with_sparse_gradients),
        with_the_built_in_hooks,
        *(with_uneven_inputs, with_a_sharded_optimizer, with_forked_loaders),
    )


def the_backward_pass_runs_ahead(rank, size):
    """Rank 1 starts its backward pass only when rank 0's has reached the first layer."""
    for name, hook in (("built-in", None), ("python", default_hooks.fp16_compress_hook)):
        model = ddp()
        model.register_comm_hook(None, hook) if hook else None
        train(model, rank, size, steps=range(2))  # DDP settles its buckets first.
        loss, first = model(batch(rank)[0]).sum(), model.module[0][0].weight
        if rank == 0:
            first.register_hook(lambda _, name=name: Path(name).touch())
        else:
            wait_until(Path(name).exists)
        loss.backward()
        gradients = [torch.zeros_like(first) for _ in range(size)]
        dist.all_gather(gradients, first.grad)
        assert gradients[0].equal(gradients[1])


def futures_of_other_hooks_hold_nothing_up(rank, size):
    x, futures = torch.ones(1, requires_grad=True), []
    for _ in range(2):
        x.register_hook(
            lambda g: futures.append(dist.all_reduce(g.clone(), async_op=True).get_future())
        )
    if rank == 1:
        wait_until(Path("ended").exists)
    x.sum().backward()
    Path("ended").touch()
    assert [future.wait()[0].item() for future in futures] == [size] * 2


def test_overlap(on_ranks):
    on_ranks(2, the_backward_pass_runs_ahead, futures_of_other_hooks_hold_nothing_up)
