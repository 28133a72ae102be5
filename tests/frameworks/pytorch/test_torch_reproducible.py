"""PLAIT_REPRODUCIBLE through torch.distributed."""

import math
from functools import reduce
from itertools import product

import pytest
import torch
import torch.distributed as dist

from plait.integrations.torch import _compat

OVER_TCP = {"PLAIT_TRANSPORT": "tcp", "PLAIT_TUNING": "off"}
SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG


def random(seed, *shape, dtype=torch.float32):
    wide = dtype if dtype.itemsize >= 4 else torch.float32
    return torch.randn(shape, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(dtype)


def folded(tensors, op=SUM):
    dtype = tensors[0].dtype
    total = reduce(torch.add, [x.float() if dtype.itemsize < 4 else x for x in tensors])
    return (total / len(tensors) if op == AVG else total).to(dtype)


def same(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def dense(rank, size):
    for dtype, op in product([torch.float32, torch.bfloat16], [SUM, AVG]):
        rows = [[random(r, n * size, dtype=dtype) for r in range(size)] for n in (3, 70_001)]
        for tensors in rows:
            x, expected = tensors[rank], folded(tensors, op)
            dist.all_reduce(total := x.clone(), op)
            assert same(total, expected)
            dist.reduce(total := x.clone(), 1, op)
            assert rank != 1 or same(total, expected)
            share = x.new_empty(len(x) // size)
            dist.reduce_scatter(share, list(x.chunk(size)), op)
            assert same(share, expected.chunk(size)[rank])
        totals = [tensors[rank].clone() for tensors in rows]
        with dist._coalescing_manager():
            for total in totals:
                dist.all_reduce(total, op)
        assert all(same(a, folded(tensors, op)) for a, tensors in zip(totals, rows, strict=True))


def sparse(rank, size):
    """Also where a rank has no entry, where all have -0.0, and where the sum is NaN."""
    types = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
    has_complex = _compat.version() >= (2, 11)  # Before, `dist.all_reduce` itself fails on them.
    if has_complex:
        types.append(torch.complex64)
    for dtype, op, row in product(types, [SUM, AVG], [(), (3,)]):
        x = random(rank, 5000, *row, dtype=dtype)
        x[::5], x[::7] = -0.0, math.inf * (-1) ** rank
        (present,) = (random(rank + size, 5000) > -1).nonzero(as_tuple=True)
        total = torch.sparse_coo_tensor(present[None], x[present], x.shape, check_invariants=True)
        expected = torch.zeros_like(x)
        expected[present] = x[present]
        dist.all_reduce(total, op)
        dist.all_reduce(expected, op)
        assert same(total.values(), expected[total.indices()[0]]), (dtype, op, row)
    if not has_complex:
        return
    with torch.inference_mode():
        x = torch.sparse_coo_tensor([[rank]], [1 + 2j], [size], check_invariants=True)
        with pytest.raises(TypeError, match="inference mode"):
            dist.all_reduce(x)
        dist.all_reduce(total := torch.view_as_real(x).clone())
        assert total.to_dense().tolist() == [[1, 2]] * size


def infer(rank, size, x, multiply):
    """Three layers of a perceptron whose hidden units are split over the ranks."""
    for layer in range(3):
        up = random(2 * layer, x.shape[1], 8 * size).chunk(size, 1)[rank] / 16
        down = random(2 * layer + 1, 8 * size, x.shape[1]).chunk(size)[rank] / 4
        part = multiply(multiply(x, up).relu(), down)
        dist.all_reduce(part)
        x = x + part
    return x


def row_by_row(x, weight):
    """PyTorch's product may add in another order for another batch size. This one cannot."""
    return torch.stack([row.clone() @ weight for row in x])


def batching_changes(rank, size):
    batch = random(99, 256, 512)
    together = infer(rank, size, batch, row_by_row)
    alone = torch.cat([infer(rank, size, row[None], row_by_row) for row in batch[::32]])
    torch.testing.assert_close(together[::32], alone, atol=1e-4, rtol=1e-4)
    return not same(together[::32], alone)


def batched_agrees(rank, size):
    assert not batching_changes(rank, size)


def batched_differs(rank, size):
    assert batching_changes(rank, size)


@pytest.mark.parametrize(("size", "where"), [(3, {}), (4, OVER_TCP)], ids=["shm", "tcp"])
def test_every_form_of_a_sum_has_the_same_bits(on_ranks, size, where):
    on_ranks(size, dense, sparse, batched_agrees, env=where | {"PLAIT_REPRODUCIBLE": "1"})


def test_without_the_setting_batching_changes_the_result(on_ranks):
    on_ranks(4, batched_differs, env=OVER_TCP)
