"""A call that overwrites a tensor which autograd has saved makes `backward` raise, as on Gloo."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from tests.frameworks.pytorch.spellings import all_gather_single, premul_sum, reduce_scatter_single

AVG = dist.ReduceOp.AVG


def calls(rank, size):
    """By name: the rows of the output and of the input, and a function that makes the call."""

    def rows(x):
        return list(x.split(1))

    def at_root(x):
        return None if rank else rows(x)

    def batched(call):
        def batch(out, x, group, async_op):
            with dist._coalescing_manager(group, async_ops=async_op) as manager:
                call(out, x, group=group)
            return manager if async_op else None

        return batch

    def message(out, x, group, async_op):
        sent = dist.isend(x, (rank + 1) % size, group=group)
        received = (dist.irecv if async_op else dist.recv)(out, (rank - 1) % size, group=group)
        sent.wait()
        return received if async_op else None

    def gather_out(out, x, group, async_op):
        operators = torch.ops._c10d_functional
        operators.all_gather_into_tensor_out(x, size, group.group_name, out=out)
        functional.wait_tensor(out)

    def reduce_in_place(out, x, group, async_op):
        torch.ops._c10d_functional.all_reduce_(out, "sum", group.group_name)
        functional.wait_tensor(out)

    return {
        "all_reduce": (1, 1, lambda out, x, **o: dist.all_reduce(out, **o)),
        "all_reduce, avg": (1, 1, lambda out, x, **o: dist.all_reduce(out, AVG, **o)),
        "all_reduce_coalesced": (
            1,
            1,
            lambda out, x, **o: dist.all_reduce_coalesced([out, x], **o),
        ),
        "all_reduce in a batch": (1, 1, batched(lambda out, x, **o: dist.all_reduce(out, **o))),
        "reduce": (1, 1, lambda out, x, **o: dist.reduce(out, 0, **o)),
        "reduce, avg": (1, 1, lambda out, x, **o: dist.reduce(out, 0, AVG, **o)),
        "broadcast": (1, 1, lambda out, x, **o: dist.broadcast(out, 0, **o)),
        "all_gather": (size, 1, lambda out, x, **o: dist.all_gather(rows(out), x, **o)),
        "all_gather_single": (size, 1, all_gather_single),
        "all_gather_single in a batch": (size, 1, batched(all_gather_single)),
        "all_gather_coalesced": (
            size,
            1,
            lambda out, x, **o: dist.all_gather_coalesced([[row] for row in rows(out)], [x], **o),
        ),
        "gather": (size, 1, lambda out, x, **o: dist.gather(x, at_root(out), 0, **o)),
        "scatter": (1, size, lambda out, x, **o: dist.scatter(out, at_root(x), 0, **o)),
        "reduce_scatter": (1, size, lambda out, x, **o: dist.reduce_scatter(out, rows(x), **o)),
        "reduce_scatter_single": (1, size, reduce_scatter_single),
        "reduce_scatter_single in a batch": (1, size, batched(reduce_scatter_single)),
        "all_to_all": (size, size, lambda out, x, **o: dist.all_to_all(rows(out), rows(x), **o)),
        "all_to_all_single": (size, size, dist.all_to_all_single),
        "all_to_all_single with splits": (
            size,
            size,
            lambda out, x, **o: dist.all_to_all_single(out, x, [1] * size, [1] * size, **o),
        ),
        "recv": (1, 1, message),
        "functional all_gather": (size, 1, gather_out),
        "functional all_reduce": (1, 1, reduce_in_place),
    }


def raises_in_backward(loss):
    try:
        loss.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return True
    return False


def saving(x):
    return (torch.ones((), requires_grad=True) * x).sum()


def backward_raises_where_it_does_on_gloo(rank, size):
    gloo, raising = dist.new_group(backend="gloo"), set()

    def outcome(group, out_rows, x_rows, call, async_op):
        out, x = torch.ones(out_rows, 4), torch.ones(x_rows, 4)
        before = [saving(out), saving(x)]
        if work := call(out, x, group=group, async_op=async_op):
            work.wait()
        return [raises_in_backward(loss) for loss in (*before, saving(out))]

    for (name, call), async_op in product(calls(rank, size).items(), (False, True)):
        found = outcome(dist.group.WORLD, *call, async_op)
        try:
            expected = outcome(gloo, *call, async_op)
        except RuntimeError as error:  # An older Gloo lacks some.
            assert "support" in str(error) or "Cannot use" in str(error)
            continue
        assert found == expected, (name, async_op)
        raising |= {name} if found[0] else set()
    assert "all_gather_single" in raising and "all_reduce" not in raising


def a_scaled_sum_is_seen_like_an_average(rank, size):
    loss = saving(x := torch.ones(3))
    dist.all_reduce(x, premul_sum(0.5))
    assert raises_in_backward(loss)


def a_late_wait_spoils_nothing(rank, size):
    work = all_gather_single(out := torch.empty(size), torch.ones(1), async_op=True)
    work.get_future().wait()
    loss = saving(out)
    work.wait()
    assert not raises_in_backward(loss)


def a_refused_call_spoils_nothing(rank, size):
    loss = saving(out := torch.ones(size + 1))
    with pytest.raises(ValueError, match="elements"):
        all_gather_single(out, torch.ones(1))
    assert not raises_in_backward(loss)


def inference_tensors_have_no_version(rank, size):
    with torch.inference_mode():
        out = torch.zeros(size)
        all_gather_single(out, torch.ones(1))
    dist.all_reduce(out, AVG)
    assert out.eq(1).all()


def test_versions(on_ranks):
    on_ranks(
        2,
        *(backward_raises_where_it_does_on_gloo, a_scaled_sum_is_seen_like_an_average),
        *(a_late_wait_spoils_nothing, a_refused_call_spoils_nothing),
        inference_tensors_have_no_version,
    )
