"""FSDP2, tensor and pipeline parallelism and checkpoints, each against a run in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.frameworks.pytorch import spellings
from tests.frameworks.training.model import (
    STEPS,
    assert_trained,
    batch,
    make_model,
    make_optimizer,
    train,
)


def mesh_of(*shape, names=None):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    assert all(spellings.served_by(group) == "plait" for group in mesh.get_all_groups())
    return mesh


def sharded(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def split(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def fsdp(rank, size):
    assert_trained(train(sharded(make_model(), mesh_of(size)), rank, size))


def fsdp_in_float32(rank, size):
    """Only here does it reduce with AVG, and with PREMUL_SUM once it is given a factor."""

    def floats(*place):
        return [tensor.float() for tensor in batch(*place)]

    for factor in (None, 4 * size):
        model = sharded(make_model().float(), mesh_of(size))
        for module in (*model, model) if factor else ():
            module.set_gradient_divide_factor(factor)
        optimizer = make_optimizer(model.parameters(), lr=0.4 if factor else 0.1)
        assert_trained(train(model, rank, size, optimizer, data=floats), tolerance=1e-5)


def fsdp_on_a_square_mesh(rank, size):
    mesh = mesh_of(2, 2, names=("replicas", "shards"))
    assert_trained(train(sharded(make_model(), mesh), rank, size))


def fsdp_over_tensor_parallelism(rank, size):
    mesh = mesh_of(2, 2, names=("data", "model"))
    assert_trained(train(sharded(split(make_model(), mesh["model"]), mesh["data"]), rank // 2, 2))


def tensor_parallelism(rank, size):
    assert_trained(train(split(make_model(), mesh_of(size))))
    whole = torch.arange(35.0).view(7, 5)
    columns = distribute_tensor(whole * (rank == 0), mesh_of(size), [Shard(0)])
    assert columns.redistribute(placements=[Shard(1)]).full_tensor().equal(whole)


def pipelines(rank, size):
    if torch.__version__.startswith("2.9."):  # Its stages send int64 into float32, on Gloo too.
        return
    reference = train(make_model())
    for schedule_class, owned in [
        (pipelining.ScheduleGPipe, [rank]),
        (pipelining.Schedule1F1B, [rank]),
        (pipelining.ScheduleInterleaved1F1B, [rank, rank + size]),
    ]:
        count = size * len(owned)
        if count > len(reference):
            continue
        length = len(reference) // count
        model = make_model()
        parts = [slice(index * length, (index + 1) * length) for index in owned]
        stages = [
            pipelining.PipelineStage(model[part], index, count, torch.device("cpu"))
            for part, index in zip(parts, owned, strict=True)
        ]
        schedule = schedule_class(stages if owned[1:] else stages[0], 4, nn.functional.mse_loss)
        optimizer = make_optimizer(model.parameters())
        for step in range(STEPS):
            x, y = batch(step)
            optimizer.zero_grad()
            schedule.step(*[x] * (rank == 0), target=y if rank == size - 1 else None)
            optimizer.step()
        for part in parts:
            assert_trained(model[part], reference[part])


def checkpoints(rank, size):
    """A run saved halfway goes on with another sharding, and ends as if it never stopped."""
    for folder, save in [
        ("blocking", checkpoint.save),
        ("background", lambda *given, **named: checkpoint.async_save(*given, **named).result()),
    ]:
        model = sharded(make_model(), mesh_of(size))
        optimizer = make_optimizer(model.parameters())
        train(model, rank, size, optimizer, range(2))
        save(dict(enumerate(states.get_state_dict(model, optimizer))), checkpoint_id=folder)

        model = split(make_model(), mesh_of(size))
        optimizer = make_optimizer(model.parameters())
        loaded = dict(enumerate(states.get_state_dict(model, optimizer)))
        checkpoint.load(loaded, checkpoint_id=folder)
        states.set_state_dict(
            model, optimizer, model_state_dict=loaded[0], optim_state_dict=loaded[1]
        )
        assert_trained(train(model, optimizer=optimizer, steps=range(2, STEPS)))


def loading_from_rank_0(rank, size):
    model, trained = sharded(make_model(), mesh_of(size)), train(make_model())
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, {} if rank else trained.state_dict(), options=options)
    assert_trained(model, trained)
    dist.barrier()


def test_two_ranks(on_ranks):
    on_ranks(
        2, fsdp, fsdp_in_float32, tensor_parallelism, pipelines, checkpoints, loading_from_rank_0
    )


@pytest.mark.slow
def test_shards_that_do_not_divide(on_ranks):
    on_ranks(3, fsdp, fsdp_in_float32, loading_from_rank_0)


@pytest.mark.slow
def test_four_ranks(on_ranks):
    on_ranks(4, fsdp_on_a_square_mesh, fsdp_over_tensor_parallelism, pipelines)
