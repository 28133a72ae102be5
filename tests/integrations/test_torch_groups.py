"""Making and destroying groups, and how their calls fail."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest

import plait

torch = pytest.importorskip("torch")
dist = torch.distributed


def total(value, group=None):
    x = torch.tensor([value])
    dist.all_reduce(x, group=group)
    return x.item()


def subgroups(rank, size):
    for members, backend in (([0, 2], None), ([1, 2], None), ([1], None), ([0, 1], "gloo")):
        group = dist.new_group(members, backend=backend, group_desc="some")
        if rank in members:
            assert (group.name(), group.group_desc) == (backend or "plait", "some")
            assert total(10**rank, group) == sum(10**member for member in members)
            x = torch.tensor([rank])
            dist.broadcast(x, members[-1], group)
            assert x.item() == members[-1]
            dist.destroy_process_group(group)
        assert total(1) == size


def destroying_releases_descriptors(rank, size):
    groups, counts = [], []
    for _ in range(3):
        groups.append(dist.new_group())  # Kept, or the collector might do the closing.
        assert total(1, groups[-1]) == size
        dist.destroy_process_group(groups[-1])
        counts.append(len(os.listdir("/proc/self/fd")))
        dist.barrier()
    assert counts[-1] <= counts[0]


def starting_again(rank, size):
    """Under torchrun the store outlives a group, and the next finds the same keys in it."""
    store = dist.FileStore("second-store", size)
    for _ in range(3):
        dist.destroy_process_group()
        time.sleep(0.1 * rank)
        dist.init_process_group("plait", store=store, rank=rank, world_size=size)
        assert total(1) == size


def test_groups(on_ranks):
    on_ranks(3, subgroups, destroying_releases_descriptors, starting_again)


def barrier_waits(rank, size):
    if rank == 1:
        time.sleep(0.2)
        Path("arrived").touch()
    dist.barrier()
    assert Path("arrived").exists()
    dist.barrier(async_op=True).wait()
    dist.barrier(timeout=timedelta(seconds=30))
    dist.group.WORLD.barrier().wait()


def test_barrier(on_ranks):
    on_ranks(2, barrier_waits)


def missing_operations(rank, size):
    from torch.distributed import _functional_collectives as collectives

    x, peer, world = torch.ones(2), 1 - rank, dist.group.WORLD
    pair = [x.clone(), x.clone()]
    for name, call in [
        ("reduce", lambda: dist.reduce(x, 0)),
        ("gather", lambda: dist.gather(x, None if rank else pair)),
        ("scatter", lambda: dist.scatter(x, None if rank else pair, 0)),
        ("reduce_scatter of a list", lambda: dist.reduce_scatter(x, pair)),
        ("all_to_all", lambda: dist.all_to_all(pair, pair)),
        ("all_to_all_single", lambda: dist.all_to_all_single(x, pair[0])),
        ("send", lambda: dist.send(x, peer)),
        ("recv", lambda: dist.recv(x, peer)),
        ("recv", lambda: dist.recv(x)),
        ("coalesced all_reduce", lambda: collectives.all_reduce_coalesced(pair, "sum", world)),
        ("functional all_gather", lambda: collectives.all_gather_single(x, 0, world)),
    ]:
        with pytest.raises(NotImplementedError, match=rf"{name}\. It has"):
            call()
    assert total(1) == size


def bad_arguments(rank, size):
    x = torch.ones(2)
    for call in [
        lambda: dist.all_reduce(x, dist._make_nccl_premul_sum(2.0)),
        lambda: dist.all_reduce(x, dist.ReduceOp.BAND),
        lambda: dist.all_reduce(x.to_sparse()),
        lambda: dist.all_reduce(x.to("meta")),
        lambda: dist.broadcast(x, group_src=size),
        lambda: dist.all_gather([torch.ones(2)], x),
        lambda: dist.all_gather([torch.ones(3), torch.ones(3)], x),
        lambda: dist.all_gather_single(torch.ones(5), x),
        lambda: dist.all_gather_single(torch.ones(4, dtype=torch.int32), x),
        lambda: dist.reduce_scatter_single(x, torch.ones(6)),
    ]:
        with pytest.raises((TypeError, ValueError)):
            call()
    assert total(1) == size


def test_refusals_leave_the_group_usable(on_ranks):
    on_ranks(2, missing_operations, bad_arguments)


def disagreement(rank, size):
    with pytest.raises(plait.MismatchError):
        dist.all_reduce(torch.ones(4 + rank), group=dist.new_group())
    with pytest.raises(plait.MismatchError):
        dist.all_reduce(torch.ones(4 + rank), group=dist.new_group(), async_op=True).get_future()


def stalls(rank, size):
    brief, x = timedelta(seconds=0.2), torch.ones(1)
    for limit, call in [
        (timedelta(seconds=2), lambda group: dist.all_reduce(x, group=group)),
        (None, lambda group: dist.barrier(group, async_op=True, timeout=brief).wait()),
        (None, lambda group: dist.all_reduce(x, group=group, async_op=True).wait(brief)),
    ]:
        group = dist.new_group(timeout=limit)
        if rank == 0:
            with pytest.raises(plait.StallError):
                call(group)
            group.abort()
        dist.barrier()


def destroying_after_a_barrier_times_out(rank, size):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(plait.StallError):
            dist.barrier(group, timeout=timedelta(seconds=0.2))
        dist.destroy_process_group(group)
    dist.barrier()


def lost_peer(rank, size):
    if rank == 1:
        time.sleep(0.2)
        os._exit(0)
    with pytest.raises(plait.PeerLostError) as caught:
        total(1)
    assert caught.value.ranks == [1]


def test_failures_arrive_as_plait_errors(on_ranks):
    on_ranks(2, disagreement, stalls, destroying_after_a_barrier_times_out, lost_peer)
