"""The values that the backend's collectives give, blocking and asynchronous."""

import functools
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.frameworks.pytorch import spellings
from tests.frameworks.pytorch.tensors import both_ways, everyone, values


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
        call(spellings.all_gather_single, out, values(rank, 2, 3))
        assert out.flatten().equal(everyone(size, 2, 3).flatten())

    out = torch.zeros(size)
    call(spellings.all_gather_single, out, values(rank))
    assert out.equal(everyone(size))

    out = torch.zeros(size, 5)
    out[rank] = values(rank, 5)
    call(spellings.all_gather_single, out, out[rank])
    assert out.equal(everyone(size, 5))


@both_ways
def reduce_scatter_single(rank, size, call):
    inputs = everyone(size, size, 2, 3)
    for x in (inputs[rank], inputs[rank].flatten(0, 1)):
        for out in (torch.zeros(2, 3), torch.zeros(3, 2).T):
            call(spellings.reduce_scatter_single, out, x, dist.ReduceOp.MAX)
            assert out.equal(inputs.amax(0)[rank])

    x = inputs[rank].clone()
    call(spellings.reduce_scatter_single, x[rank], x)
    assert x[rank].equal(inputs.sum(0)[rank])


@both_ways
def reduce(rank, size, call):
    for root in range(size):
        x = values(rank, 100_001)
        call(dist.reduce, x, root)
        assert x.equal(everyone(size, 100_001).sum(0) if rank == root else values(rank, 100_001))


@both_ways
def gather_and_scatter(rank, size, call):
    for root in range(size):
        columns = torch.zeros(5, size)
        parts = list(columns.unbind(1)) if rank == root else None
        call(dist.gather, values(rank, 5), parts, root)
        assert rank != root or columns.T.equal(everyone(size, 5))
        x = torch.zeros(5, 2)
        call(dist.scatter, x[:, 1], parts, root)
        assert x.T.equal(torch.stack([torch.zeros(5), values(rank, 5)]))


@both_ways
def reduce_scatter(rank, size, call):
    for rows in ([3] * size, list(range(size))):
        inputs = [everyone(size, count, 2) + peer for peer, count in enumerate(rows)]
        out = torch.zeros(rows[rank], 2)
        call(dist.reduce_scatter, out, [block[rank] for block in inputs])
        assert out.equal(inputs[rank].sum(0))


@both_ways
def all_to_all(rank, size, call):
    # With three ranks, rank 0's lengths are all alike, and the others' are not.
    for rows in (lambda source, target: 2, lambda source, target: source * target + 1):

        def block(source, target, rows=rows):
            return values(source * size + target, rows(source, target), 3)

        inputs = [block(rank, peer) for peer in range(size)]
        expected = torch.cat([block(peer, rank) for peer in range(size)])
        outputs = [torch.zeros(rows(peer, rank), 3) for peer in range(size)]
        call(dist.all_to_all, outputs, inputs)
        assert torch.cat(outputs).equal(expected)

        out, x = torch.zeros(expected.T.shape).T, torch.cat(inputs).T.contiguous().T
        splits = [list(map(len, outputs)), list(map(len, inputs))]
        call(dist.all_to_all_single, out, x, *splits)
        assert out.equal(expected)

    x = values(rank, size, 4)
    call(dist.all_to_all_single, x, x)
    assert x.equal(everyone(size, size, 4)[:, rank])

    # Only some ranks give splits, and those as arrays.
    out, splits = torch.zeros(size, 4), [np.ones(size, int) if rank else None] * 2
    call(dist.all_to_all_single, out, values(rank, size, 4), *splits)
    assert out.equal(x)

    # Only rank 0 receives, and splits its output evenly.
    out = torch.zeros(size if rank == 0 else 0, 2)
    sent = [1] + [0] * (size - 1)
    call(dist.all_to_all_single, out, values(rank, 1, 2), [] if rank == 0 else [0] * size, sent)
    assert rank != 0 or out.equal(everyone(size, 2))


@both_ways
def scaled_sums(rank, size, call):
    factors = torch.arange(1.0, size + 1).view(size, 1, 1) / 4
    for dtype in (torch.float32, torch.bfloat16):
        expected = (everyone(size, size, 3) * factors).sum(0).to(dtype)
        for factor in (factors[rank].item(), factors[rank, 0]):
            op = spellings.premul_sum(factor)
            x = values(rank, size, 3, dtype=dtype)
            out = x.new_zeros(3)
            call(spellings.reduce_scatter_single, out, x, op)
            assert out.equal(expected[rank])
            call(dist.reduce_scatter, out.zero_(), list(x), op)
            assert out.equal(expected[rank])
            call(dist.reduce, x, 0, op)
            assert x.equal(values(rank, size, 3, dtype=dtype) if rank else expected)
            x = values(rank, size, 3, dtype=dtype)
            call(dist.all_reduce, x, op)
            assert x.equal(expected)


@both_ways
def sparse(rank, size, call):
    def dense(peer, dtype):  # Rank 1 has no entries.
        return (values(peer, 6, 2) * (values(peer + 9, 6, 1) > 2) * (peer != 1)).to(dtype)

    for dtype, op, factor in [
        (torch.int64, dist.ReduceOp.SUM, 1),
        (torch.bfloat16, dist.ReduceOp.SUM, 1),
        (torch.float32, dist.ReduceOp.AVG, 1 / size),
        (torch.float32, spellings.premul_sum(0.5), 0.5),
    ]:
        for sparse_axes in (1, 2):
            x = dense(rank, dtype).to_sparse(sparse_axes)
            x = x + x  # Not coalesced.
            call(dist.all_reduce, x, op)
            assert x.is_sparse and x.is_coalesced() and x.sparse_dim() == sparse_axes
            expected = sum(dense(peer, dtype) for peer in range(size)) * 2 * factor
            torch.testing.assert_close(x.to_dense(), expected)


def coalesced(rank, size):
    shapes = [(3,), (0,), (2, 2)]
    for device in (None, torch.device("cpu")):
        for async_ops in (False, True):

            def batch(collective, *columns, device=device, async_ops=async_ops):
                with dist._coalescing_manager(None, device, async_ops) as manager:
                    for row in zip(*columns, strict=True):
                        collective(*row)
                manager.wait()

            sums = [values(rank, *shape) for shape in shapes]
            gathered = [torch.zeros(size, *shape) for shape in shapes]
            shares = [torch.zeros(shape) for shape in shapes]
            batch(spellings.all_gather_single, gathered, sums)
            batch(dist.all_reduce, sums)
            batch(spellings.reduce_scatter_single, shares, gathered)
            for shape, x, joined, share in zip(shapes, sums, gathered, shares, strict=True):
                assert joined.equal(everyone(size, *shape)) and x.equal(joined.sum(0))
                assert share.equal(values(rank, *shape) * size)

    lists = [[torch.zeros(shape) for shape in shapes] for _ in range(size)]
    inputs = [values(rank, *shape) for shape in shapes]
    dist.all_gather_coalesced(lists, inputs, async_op=True).wait()
    assert all(x.equal(values(peer, *x.shape)) for peer in range(size) for x in lists[peer])
    inputs.append(inputs[2].data)  # As a tied weight would be listed.
    assert dist.all_reduce_coalesced(inputs, async_op=True).wait()[2].equal(sums[2])


def fresh_outputs(rank, size):
    """Long enough to have their pages made beforehand, which must lose nothing that is there."""
    out = torch.empty(size, 10_000_000)
    out[rank, :5] = values(rank, 5)
    spellings.all_gather_single(out, out[rank])
    assert out[:, :5].equal(everyone(size, 5))


def objects(rank, size):
    words = ["x" * peer for peer in range(size)]
    gathered = [None] * size
    dist.all_gather_object(gathered, words[rank])
    assert gathered == words
    gathered = [None] * size if rank == 0 else None
    dist.gather_object(words[rank], gathered)
    assert rank != 0 or gathered == words
    box = [{"from": rank}]
    dist.broadcast_object_list(box, size - 1)
    assert box == [{"from": size - 1}]
    dist.scatter_object_list(box, words, 0)
    assert box == [words[rank]]
    if rank == 1:
        dist.send_object_list([{"from": 1}], 0)
    elif rank == 0 and size > 1:
        assert dist.recv_object_list(box, 1) == 1 and box == [{"from": 1}]


def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    for length in (2, 300_001):
        x, out = values(rank, length, 2), torch.zeros(length, 3)
        batch = [
            dist.P2POp(dist.isend, x[:, 0], after, tag=1),
            dist.P2POp(dist.isend, x[:, 1], rank, tag=2**31 - 1),
            dist.P2POp(dist.irecv, out[:, 1], rank, tag=2**31 - 1),
            dist.P2POp(dist.irecv, out[:, 0], before, tag=1),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert out[:, 0].equal(values(before, length, 2)[:, 0]) and out[:, 1].equal(x[:, 1])
        assert not out[:, 2].any()

    x = torch.tensor([rank])
    if rank:
        dist.send(x, 0, tag=7)
    else:
        heard = [(dist.recv(x, tag=7), x.item()) for _ in range(1, size)]
        assert sorted(heard) == [(peer, peer) for peer in range(1, size)]


def overloads(rank, size):
    """The short forms in which programs call a group directly."""
    group, top, soon = dist.group.WORLD, size - 1, timedelta(seconds=30)

    def after(method, *rest, **named):
        x = torch.tensor([rank + 1])
        assert method(x, *rest, **named).result()[0] is x
        return x.item()

    assert after(group.allreduce) == size * (size + 1) // 2
    assert after(group.allreduce, dist.ReduceOp.MAX, soon) == size
    assert after(group.allreduce, op=dist.ReduceOp.MIN) == 1
    assert after(group.broadcast, root=top, timeout=soon) == size
    assert after(group.reduce, 0, dist.ReduceOp.MAX) == (rank + 1 if rank else size)
    parts = [torch.zeros(1, dtype=torch.int64) for _ in range(size)]
    group.allgather(parts, torch.tensor([rank])).wait()
    assert after(group.scatter, parts, top) == rank
    assert after(group.reduce_scatter, parts, dist.ReduceOp.SUM) == rank * size
    group.gather([] if rank else parts, torch.tensor([-rank]), 0).wait()
    assert torch.cat(parts).equal(torch.arange(size) * (1 if rank else -1))
    group.barrier(soon).wait()


def results_of_functional_collectives(rank, size):
    """These are wrappers, which wait when the dispatcher first sees them."""
    from torch.distributed import _functional_collectives as functional

    x = functional.all_reduce(values(rank, 4), "sum", dist.group.WORLD)
    assert type(x) is not torch.Tensor
    dist.all_reduce(x)
    assert x.equal(everyone(size, 4).sum(0) * size)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_values(on_ranks, size):
    on_ranks(
        size,
        *(operators, types_and_shapes, layouts, scaled_sums, sparse, reduce, broadcast),
        *(all_gather, all_gather_single, gather_and_scatter, reduce_scatter, reduce_scatter_single),
        *(all_to_all, coalesced, fresh_outputs, objects, messages, overloads),
        results_of_functional_collectives,
    )
