"""Faults that users of other backends have met, each through `torch.distributed`."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import plait
from tests.frameworks.pytorch import spellings
from tests.frameworks.pytorch.tensors import both_ways, everyone, total, values
from tests.support import startup_clock
from tests.support.shell import wait_until


@both_ways
def a_column(rank, size, call):
    for collective, arguments, column in [
        (dist.all_reduce, (), everyone(size, 4, 3).sum(0)[:, 0]),
        (dist.broadcast, (1,), values(1, 4, 3)[:, 0]),
        (dist.reduce, (0,), (values(rank, 4, 3) if rank else everyone(size, 4, 3).sum(0))[:, 0]),
    ]:
        x, expected = values(rank, 4, 3), values(rank, 4, 3)
        expected[:, 0] = column
        call(collective, x[:, 0], *arguments)
        assert x.equal(expected)


@both_ways
def one_rank_transposed(rank, size, call):
    x = values(rank, 4, 3).T.contiguous().T if rank == 1 else values(rank, 4, 3)
    call(dist.all_reduce, x)
    assert x.equal(everyone(size, 4, 3).sum(0))


@both_ways
def bools_and_nans(rank, size, call):
    x = torch.tensor([True, False, rank == 0])
    call(dist.all_reduce, x)
    assert x.view(torch.uint8).tolist() == [1, 0, 1]
    for op in (dist.ReduceOp.MAX, dist.ReduceOp.MIN):
        x = torch.ones(size + 1)
        x[rank] = torch.nan
        call(dist.all_reduce, x, op)
        assert x.isnan().tolist() == [True] * size + [False]


@both_ways
def unusual_types(rank, size, call):
    integers = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
    for dtype in (*integers, torch.float8_e4m3fn, torch.float8_e5m2):
        x, out = values(rank, 5, dtype=dtype), torch.zeros(size, 5, dtype=dtype)
        call(spellings.all_gather_single, out, x)
        assert out.float().equal(everyone(size, 5))
        call(dist.all_to_all_single, out, out.clone())
        assert out.float().equal(values(rank, 5).expand(size, 5))
        call(dist.all_reduce, x)
        assert x.float().equal(everyone(size, 5).sum(0).to(dtype).float())
        x = values(rank, 5, dtype=dtype)
        call(dist.broadcast, x, 1)
        assert x.float().equal(values(1, 5))
    x = torch.tensor([3 * rank])
    call(dist.all_reduce, x, dist.ReduceOp.AVG)
    assert x.item() == 3 * (size - 1) // 2


def the_same_bits_everywhere(rank, size):
    x = torch.tensor([1e8, 1, -1e8]).roll(rank)
    dist.all_reduce(x)
    sums = torch.zeros(size, 3)
    spellings.all_gather_single(sums, x)
    assert sums.view(torch.int32).equal(x.view(torch.int32).expand(size, 3))


def few_elements_back_to_back(rank, size):
    for turn in range(300):
        x = torch.full((turn % 4,), turn + rank)
        dist.all_reduce(x)
        assert x.tolist() == [turn * size + size * (size - 1) // 2] * (turn % 4)


def polling_a_receive(rank, size):
    x = torch.tensor([rank])
    if rank == 0:
        wait_until(dist.irecv(x, 1).is_completed)
        assert x.item() == 1
    elif rank == 1:
        dist.send(x, 0)


def use_in_a_forked_child(rank, size):
    if (child := os.fork()) == 0:
        try:
            total(1)
        except plait.PlaitError as error:
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and total(1) == size


def test_values(on_ranks):
    on_ranks(
        3,
        *(a_column, one_rank_transposed, bools_and_nans, unusual_types, the_same_bits_everywhere),
        *(few_elements_back_to_back, polling_a_receive, use_in_a_forked_child),
    )


def odd_length_and_start(rank, size):
    x = torch.full((10_556_588,), 1.0 + rank)
    dist.all_reduce(x[1:])
    assert x[0] == 1 + rank and x[1:].eq(size * (size + 1) / 2).all()


def over_two_gibibytes(rank, size):
    x = torch.full((2**31 + 5,), 1 + rank, dtype=torch.uint8)
    dist.all_reduce(x)
    assert x.min() == x.max() == 3


@pytest.mark.long
@pytest.mark.parametrize(("size", "check"), [(8, odd_length_and_start), (2, over_two_gibibytes)])
def test_sizes(on_ranks, size, check):
    on_ranks(size, check)


def disagreements(rank, size):
    ones, ops = torch.ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX]

    def caught_by_one_rank(group):
        if rank == 0:
            with pytest.raises(ValueError):
                dist.all_to_all_single(ones, ones, [1, 1], [1, 1], group)
        dist.all_reduce(ones, group=group)

    for shown, call in [
        (
            r"(?s)float32\[4\].*float32\[8\]",
            lambda g: dist.all_reduce(ones.repeat(1 + rank), group=g),
        ),
        (r"float32\[8\]", lambda g: dist.broadcast(ones.repeat(1 + rank), 0, g)),
        ("int32", lambda g: dist.all_reduce(ones.int() if rank else ones, group=g)),
        ("max", lambda g: dist.all_reduce(ones, ops[rank], g)),
        ("root 1", lambda g: dist.broadcast(ones, rank, g)),
        ("barrier", lambda g: dist.barrier(g) if rank else dist.all_reduce(ones, group=g)),
        ("sparse", lambda g: dist.all_reduce(ones.to_sparse() if rank else ones, group=g)),
        ("1 of 2", lambda g: g.allreduce_coalesced([ones.clone() for _ in range(1 + rank)]).wait()),
        ("refused", caught_by_one_rank),
    ]:
        group = dist.new_group()
        with pytest.raises(plait.MismatchError, match=shown):
            call(group)
            dist.barrier(group)  # A rank that only had to send learns of it in its next call.


def bad_arguments(rank, size):
    x, pair, group = torch.ones(2), [torch.ones(2), torch.ones(2)], dist.group.WORLD
    for cause, call in [
        ("not defined", lambda: dist.all_reduce(x.int(), spellings.premul_sum(2.0))),
        ("not defined", lambda: dist.all_reduce(x, dist.ReduceOp.BAND)),
        ("not defined", lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX)),
        ("not a dense array", lambda: spellings.cpu_backend().broadcast([x.to_sparse()])),
        ("device 'meta'", lambda: spellings.cpu_backend().allgather([[x, x.to("meta")]], [x])),
        ("root 2", lambda: dist.broadcast(x, group_src=size)),
        ("list of 1", lambda: dist.all_gather(pair[:1], x)),
        ("share memory", lambda: dist.all_gather(list(torch.ones(3).unfold(0, 2, 1)), x)),
        ("3 elements", lambda: dist.all_gather([torch.ones(3), torch.ones(3)], x)),
        ("5 elements", lambda: spellings.all_gather_single(torch.ones(5), x)),
        ("type int32", lambda: spellings.all_gather_single(torch.ones(4, dtype=torch.int32), x)),
        ("3 elements", lambda: spellings.reduce_scatter_single(x, torch.ones(6))),
        ("3 rows", lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2))),
        ("one tensor", lambda: group.allreduce(pair)),
        ("tag", lambda: dist.isend(x, 1 - rank, tag=-1)),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    assert total(1) == size and torch.cat([x, *pair]).eq(1).all()


def a_sleeping_rank(rank, size):
    startup_clock.no_timeout()
    group = dist.new_group(timeout=timedelta(seconds=0.5))
    if rank == 0:
        with pytest.raises(plait.StallError, match=r"waited 0\.5 s for rank 1") as caught:
            total(1, group)
        assert caught.value.ranks == [1]
    dist.barrier()


def ctrl_c(rank, size):
    def backward(group):
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(2, 1), process_group=group
        )
        loss = model(torch.ones(2)).sum()
        return lambda: (loss.backward(), model)  # A model that is dropped reduces nothing.

    x = torch.ones(1)
    for prepare in (lambda g: lambda: total(1, g), lambda g: lambda: dist.recv(x, 1, g), backward):
        call = prepare(group := dist.new_group())
        dist.barrier()
        if rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.5)
                call()
            group.abort()
        dist.barrier()


def a_killed_rank(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        wait_until(Path("ready").exists)
        time.sleep(0.2)
        os._exit(0)
    Path("ready").touch()
    with pytest.raises(plait.PeerLostError) as caught:
        loss.backward()
    assert caught.value.ranks == [1]


def test_failures(on_ranks):
    on_ranks(2, disagreements, bad_arguments, a_sleeping_rank, ctrl_c, a_killed_rank, may_die=[1])


def a_dropped_send(rank, size):
    for length in (1, 1_000_000):
        if rank == 0:
            dist.isend(torch.full((length,), 7), 1)
        else:
            time.sleep(0.3)
            dist.recv(x := torch.zeros(length, dtype=torch.int64), 0)
            assert x.eq(7).all()


def test_a_dropped_send_is_delivered_when_its_group_is_destroyed(on_ranks):
    on_ranks(2, a_dropped_send)


def test_a_dropped_send_is_delivered_at_exit(shell):
    script = shell.script(f"""
        import torch.distributed as dist
        from {__name__} import a_dropped_send
        dist.init_process_group("plait")
        a_dropped_send(rank, 2)
    """)
    done = shell.run("run", "-n", 2, script)
    assert done.returncode == 0, done.stderr.decode()
