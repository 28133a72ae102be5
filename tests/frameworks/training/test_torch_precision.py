"""PLAIT_PRECISION under `torch.distributed`, on two hosts."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.frameworks.training.model import train, weights

LONG, WIDTH, BOUND = 1 << 20, 1024, 0.012


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_quantized(result, exact, bound=BOUND):
    assert 1e-3 < (result - exact).norm() / exact.norm() < bound


def by_broadcast(x, size):
    """Every rank's `x`, by a collective that has no precision."""
    copies = [x.detach().clone() for _ in range(size)]
    for rank, copy in enumerate(copies):
        dist.broadcast(copy, rank)
    return copies


def reduced(x, op=dist.ReduceOp.SUM):
    dist.all_reduce(x := x.clone(), op)
    return x


def long_sums_are_quantized(rank, size):
    terms = normal(size, LONG)
    assert_quantized(total := reduced(terms[rank]), terms.sum(0))
    assert torch.equal(*by_broadcast(total, size))
    dist.all_reduce(mean := terms[rank].clone(), dist.ReduceOp.AVG, async_op=True).wait()
    assert_quantized(mean, terms.mean(0))
    dist.reduce_scatter_tensor(share := torch.empty(LONG // size), terms[rank])
    assert_quantized(share, terms.sum(0).chunk(size)[rank])


def the_rest_is_exact(rank, size):
    terms = normal(size, LONG)
    for each in ((terms * 1e6).int(), terms.double(), terms[:, :1]):
        assert reduced(each[rank]).equal(each.sum(0, dtype=each.dtype))
    assert reduced(terms[rank], dist.ReduceOp.MAX).equal(terms.amax(0))
    rows = terms.view(size, WIDTH, -1)
    assert reduced(rows[rank].to_sparse(1)).to_dense().equal(rows.sum(0))
    dist.all_gather_object(objects := [None] * size, terms[rank])
    assert torch.stack(objects).equal(terms)


def make_model():
    torch.manual_seed(0)
    return nn.Linear(WIDTH, WIDTH, bias=False)


def batch(step, rank=0, size=1):
    return [each.chunk(size)[rank] for each in normal(2, 8, WIDTH, seed=step)]


def assert_trained_quantized(model):
    start, exact = make_model().weight, train(make_model(), data=batch).weight
    assert_quantized(weights(model)[0] - start, exact - start, 2 * BOUND)


def ddp_trains_and_sees_an_overflow(rank, size):
    model = train(DistributedDataParallel(make_model()), rank, size, data=batch)
    assert_trained_quantized(model)
    weight = model.module.weight
    before, other = by_broadcast(weight, size)
    assert before.equal(other)

    scaler, optimizer = torch.amp.GradScaler("cpu", 4.0), torch.optim.SGD([weight], 0.1)
    spoilt = torch.zeros_like(weight)
    spoilt[700, 5] = torch.inf if rank else 0
    weight.register_hook(lambda gradient: gradient + spoilt)
    optimizer.zero_grad()
    scaler.scale(model(batch(0, rank, size)[0]).sum()).backward()
    assert (~weight.grad.isfinite()).nonzero().tolist() == [[700, 5]]
    scaler.step(optimizer)
    scaler.update()
    assert weight.equal(before) and scaler.get_scale() == 2


def fsdp_saves_its_own_bits(rank, size):
    model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (size,)))
    assert_trained_quantized(train(model, rank, size, data=batch))
    whole = torch.cat(by_broadcast(model.weight.to_local(), size))
    options = states.StateDictOptions(full_state_dict=True)
    assert states.get_model_state_dict(model, options=options)["weight"].equal(whole)
    checkpoint.save(states.get_model_state_dict(model), checkpoint_id="saved")
    checkpoint.load(loaded := {"weight": torch.empty_like(whole)}, checkpoint_id="saved")
    assert loaded["weight"].equal(whole)
    model.unshard()
    assert model.weight.equal(whole)


def test_gradients_are_quantized_and_nothing_else(cluster, on_ranks):
    on_ranks(
        2,
        *(long_sums_are_quantized, the_rest_is_exact),
        *(ddp_trains_and_sees_an_overflow, fsdp_saves_its_own_bits),
        env={"PLAIT_PRECISION": "int8"},
        places=[cluster.host(), cluster.host()],
    )
