"""FSDP2 with its communication buffers in shared memory."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import plait.torch
from plait.integrations.torch import _compat, operations
from tests.frameworks.training.model import WIDTH, assert_trained, make_optimizer, train, weights
from tests.support.patching import patch


def wide_model(mesh, is_shared, **options):
    """Even half of the middle layer is long enough to be shared."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 801), nn.Linear(801, 703), nn.Linear(703, WIDTH))
    for module in (*model.double(), model):
        fully_shard(module, mesh=mesh, **options)
    if is_shared:
        plait.torch.share_fsdp_buffers(model)
    return model


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:plait" in line
    raise AssertionError("the tensor is mapped")


def trained(model, rank, size):
    return train(model, rank, size, make_optimizer(model.parameters(), lr=0.001), range(3))


def same_results(rank, size):
    meshes = [
        DeviceMesh("cpu", range(size)),
        DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu"),
    ]
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.float32, torch.float64, torch.float64)}
    for mesh, options in [(meshes[0], {}), (meshes[0], mixed), (meshes[1], {})]:
        models = [trained(wide_model(mesh, each, **options), rank, size) for each in (True, False)]
        assert all(weight.isfinite().all() for weight in weights(models[0]))
        assert_trained(*models, tolerance=0)


def only_buffers_are_shared(rank, size):
    seen = set()

    def noting(name):
        operation = getattr(operations, name)

        def note(comm, out, x, *rest):
            seen.add((name, is_shared(out), is_shared(x)))
            return operation(comm, out, x, *rest)

        patch(operations, name, note)

    noting("all_gather"), noting("reduce_scatter")
    model = wide_model(DeviceMesh("cpu", range(size)), True)
    model[1].register_forward_pre_hook(lambda layer, _: seen.add(is_shared(layer.weight)))
    trained(model, rank, size)
    shared = {("all_gather", True, True), ("reduce_scatter", False, True)}
    ordinary = {False, ("all_gather", False, False), ("reduce_scatter", False, False)}
    assert seen == (ordinary | shared if _compat.has_known_fsdp_hooks() else ordinary)

    tensors = [x.to_local().detach() for p in model.parameters() for x in (p, p.grad)]
    before = [x.clone() for x in tensors]
    if not (child := os.fork()):
        for x in tensors:
            x.numpy().fill(7)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert all(map(torch.equal, tensors, before))


def test_results_are_the_same_and_no_tensor_of_the_program_is_shared(on_ranks):
    on_ranks(2, same_results, only_buffers_are_shared)


def test_a_model_that_is_not_sharded_is_refused():
    with pytest.raises(ValueError, match="call `fully_shard`"):
        plait.torch.share_fsdp_buffers(nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not list"):
        plait.torch.share_fsdp_buffers([])
