"""The values that the back end's collectives give, blocking and asynchronous."""

import functools

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed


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


@both_ways
def operators(rank, size, call):
    for op, combine in [
        (dist.ReduceOp.SUM, torch.add),
        (dist.ReduceOp.PRODUCT, torch.mul),
        (dist.ReduceOp.MIN, torch.minimum),
        (dist.ReduceOp.MAX, torch.maximum),
        (dist.ReduceOp.BAND, torch.bitwise_and),
        (dist.ReduceOp.BOR, torch.bitwise_or),
        (dist.ReduceOp.BXOR, torch.bitwise_xor),
    ]:
        x = values(rank, 50, dtype=torch.int32)
        call(dist.all_reduce, x, op)
        assert x.equal(functools.reduce(combine, everyone(size, 50, dtype=torch.int32))), op
    x = values(rank, 50)
    call(dist.all_reduce, x, dist.ReduceOp.AVG)
    torch.testing.assert_close(x, everyone(size, 50).mean(0))


@both_ways
def types_and_shapes(rank, size, call):
    for dtype in (torch.float64, torch.bfloat16, torch.int16, torch.complex64):
        for shape in ((), (0,), (3, 5), (300_001,)):
            x = values(rank, *shape, dtype=dtype)
            call(dist.all_reduce, x)
            assert x.equal(everyone(size, *shape, dtype=dtype).sum(0).to(dtype)), (dtype, shape)


@both_ways
def layouts(rank, size, call):
    x, expected = values(rank, 4, 3), values(rank, 4, 3)
    expected[:, 1] = everyone(size, 4, 3).sum(0)[:, 1]
    call(dist.all_reduce, x[:, 1])
    assert x.equal(expected)

    # Ranks may differ in strides, and in shape.
    for other in (lambda x: x.T.contiguous().T, torch.flatten):
        x = other(values(rank, 4, 3)) if rank else values(rank, 4, 3)
        call(dist.all_reduce, x)
        assert x.flatten().equal(everyone(size, 12).sum(0))


@both_ways
def broadcast(rank, size, call):
    for root in range(size):
        x = torch.nn.Parameter(values(rank, 7, 2))
        call(dist.broadcast, x, root)
        assert x.equal(values(root, 7, 2))


@both_ways
def all_gather(rank, size, call):
    parts = [torch.zeros(2, 3, requires_grad=True) for _ in range(size)]
    call(dist.all_gather, parts, values(rank, 2, 3).requires_grad_())
    assert torch.stack(parts).equal(everyone(size, 2, 3))

    parts = [torch.zeros(peer, 2) for peer in range(size)]
    call(dist.all_gather, parts, values(rank, rank, 2))
    assert all(part.equal(values(peer, peer, 2)) for peer, part in enumerate(parts))


@both_ways
def all_gather_single(rank, size, call):
    for out in (torch.zeros(size * 2, 3), torch.zeros(size, 2, 3), torch.zeros(3, size * 2).T):
        call(dist.all_gather_single, out, values(rank, 2, 3))
        assert out.flatten().equal(everyone(size, 2, 3).flatten())

    out = torch.zeros(size)
    call(dist.all_gather_single, out, values(rank))
    assert out.equal(everyone(size))

    out = torch.zeros(size, 5)
    out[rank] = values(rank, 5)
    call(dist.all_gather_single, out, out[rank])
    assert out.equal(everyone(size, 5))


@both_ways
def reduce_scatter_single(rank, size, call):
    inputs = everyone(size, size, 2, 3)
    for x in (inputs[rank], inputs[rank].flatten(0, 1)):
        for out in (torch.zeros(2, 3), torch.zeros(3, 2).T):
            call(dist.reduce_scatter_single, out, x, dist.ReduceOp.MAX)
            assert out.equal(inputs.amax(0)[rank])

    x = inputs[rank].clone()
    call(dist.reduce_scatter_single, x[rank], x)
    assert x[rank].equal(inputs.sum(0)[rank])


def objects(rank, size):
    gathered = [None] * size
    dist.all_gather_object(gathered, "x" * rank)
    assert gathered == ["x" * peer for peer in range(size)]
    box = [{"from": rank}]
    dist.broadcast_object_list(box, size - 1)
    assert box == [{"from": size - 1}]


def handles(rank, size):
    x, parts = values(rank, 9), [torch.zeros(9) for _ in range(size)]
    gathering = dist.all_gather(parts, x.clone(), async_op=True)
    summing = dist.all_reduce(x, async_op=True)
    assert summing.get_future().wait()[0].equal(everyone(size, 9).sum(0))
    while not gathering.is_completed():
        pass
    assert torch.stack(parts).equal(everyone(size, 9))
    parts[0].zero_()
    gathering.wait()
    assert not parts[0].any()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_values(on_ranks, size):
    on_ranks(
        size,
        objects,
        handles,
        operators,
        types_and_shapes,
        layouts,
        broadcast,
        all_gather,
        all_gather_single,
        reduce_scatter_single,
    )


def data_parallel(rank, size):
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    for _ in range(3):  # DDP rebuilds its buckets after the first step.
        model.zero_grad()
        model(values(rank, 3)).sum().backward()
        torch.testing.assert_close(model.module.weight.grad[0], everyone(size, 3).mean(0))
    torch.manual_seed(0)
    assert model.module.weight.equal(torch.nn.Linear(3, 1).weight)


def functional(rank, size):
    from torch.distributed import _functional_collectives as collectives

    total = collectives.all_reduce(values(rank, 4), "sum", dist.group.WORLD)
    assert total.wait().equal(everyone(size, 4).sum(0))


def test_callers_in_cpp(on_ranks):
    on_ranks(2, data_parallel, functional)
