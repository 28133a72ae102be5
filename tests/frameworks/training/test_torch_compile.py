"""Functional collectives, which reach a group from C++, eagerly and under `torch.compile`."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from tests.frameworks.pytorch.spellings import HAS_BACKEND, gathered, reduce_scattered
from tests.frameworks.pytorch.tensors import everyone, values
from tests.frameworks.training.model import assert_trained, make_model, train
from tests.frameworks.training.test_torch_sharding import mesh_of, split

operators = torch.ops._c10d_functional


def collectives(x):
    world = dist.group.WORLD
    in_place = x * 2
    dist.all_reduce(in_place)
    return [
        in_place,
        functional.all_reduce(x + 1, "avg", world) * 2,
        gathered(x, 0, world) + 1,
        reduce_scattered(x, "max", 0, world) + 1,
        functional.all_to_all_single(x, None, None, world) + 1,
        functional.broadcast(x, 1, world) + 1,
        *(y + 1 for y in functional.all_reduce_coalesced([x, x[0] * 3], "sum", world)),
    ]


def check_collectives(function, rank, size):
    both = everyone(size, size, 4)
    expected = [both.sum(0) * 2, (both.mean(0) + 1) * 2, both.flatten(0, 1) + 1]
    expected += [both.amax(0)[rank : rank + 1] + 1, both[:, rank] + 1, both[1] + 1]
    expected += [both.sum(0) + 1, both.sum(0)[0] * 3 + 1]
    torch.testing.assert_close(function(values(rank, size, 4)), expected)


def eager(rank, size):
    check_collectives(collectives, rank, size)


def operators_that_bypass_python(rank, size):
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        x, out = values(rank, 300_000), torch.zeros(size * 300_000)
        operators.all_gather_into_tensor_out(x, size, group.group_name, out=out)
        assert operators.wait_tensor(out).equal(everyone(size, 300_000).flatten())

        if not hasattr(operators, "batch_p2p_ops"):
            continue
        peers, out = [1 - rank] * 2, torch.zeros(300_000)
        pending = operators.batch_p2p_ops(
            ["isend", "irecv"], peers, [0, 0], [x, out], group.group_name
        )
        assert [*map(operators.wait_tensor, pending)][1].equal(values(1 - rank, 300_000))


def eager_calls_may_be_waited_for_as_tensors(rank, size):
    unwaited = torch._C._distributed_c10d._get_work_registry_size
    before = unwaited()
    time.sleep(0.2 * rank)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := values(rank, 5), async_op=True)
        assert operators.wait_tensor(x).equal(everyone(size, 5).sum(0))
        dist.all_reduce(x, async_op=True).wait()
    assert unwaited() == before


def raw_operators_fail_loudly(rank, size):
    if HAS_BACKEND:  # There they work.
        return
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        torch.ops.c10d.barrier(torch.ones(1), dist.group.WORLD.boxed(), [])


def test_eager(on_ranks):
    on_ranks(
        2,
        *(eager, eager_calls_may_be_waited_for_as_tensors),
        *(operators_that_bypass_python, raw_operators_fail_loudly),
    )


def compiled_collectives(rank, size):
    for compiler in ("aot_eager", "inductor"):
        check_collectives(torch.compile(collectives, backend=compiler, fullgraph=True), rank, size)


def calls_that_break_the_graph(rank, size):
    @torch.compile(backend="aot_eager")
    def step(x):
        y = x * 2
        work = dist.all_reduce(y, async_op=True)
        z = x + 1
        work.wait()
        dist.broadcast(z, 0, async_op=True).get_future().wait()
        dist.barrier()
        return y + z

    assert step(values(rank, 4)).equal(everyone(size, 4).sum(0) * 2 + values(0, 4) + 1)


def compiled_training(rank, size):
    model = split(make_model(), mesh_of(size))
    assert_trained(train(torch.compile(model, backend="aot_eager", fullgraph=True)))
    model = DistributedDataParallel(make_model())
    assert_trained(train(torch.compile(model, backend="aot_eager"), rank, size))


@pytest.mark.long
def test_compiled(on_ranks):
    on_ranks(2, compiled_collectives, calls_that_break_the_graph, compiled_training)
