"""Making and destroying groups, their timeouts, and living beside Gloo."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import plait
from tests.frameworks.pytorch import spellings
from tests.frameworks.pytorch.tensors import total
from tests.support import startup_clock

GPU = torch.device("cuda", 0)


def subgroups(rank, size):
    for members, backend in (
        ([0, 2], None),
        ([2, 1], "cpu:plait"),
        ([1], None),
        ([0, 1], "gloo"),
        ([0, 1], "cpu:gloo"),
    ):
        order = {"sort_ranks": False} if spellings.KEEPS_ORDER_OF_RANKS else {}
        group = dist.new_group(members, backend=backend, group_desc="some", **order)
        members = members if order else sorted(members)
        if rank in members:
            assert group.name() == (backend or "plait").removeprefix("cpu:")
            assert (group.rank(), group.group_desc) == (members.index(rank), "some")
            assert total(10**rank, group) == sum(10**member for member in members)
            x = torch.tensor([rank])
            dist.broadcast(x, members[-1], group)
            assert x.item() == members[-1]
            dist.monitored_barrier(group) if backend != "cpu:gloo" else None
            dist.destroy_process_group(group)
        assert total(1) == size


def a_group_that_only_its_members_make(rank, size):
    if rank:
        assert total(rank, dist.new_group([1, 2], use_local_synchronization=True)) == 3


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


def mixed_strings_need_a_backend(rank, size):
    mixed = ("cpu:plait,cuda:nccl", "cuda:gloo,cpu:plait", "cpu:gloo,cuda:plait")
    for asked in () if spellings.HAS_BACKEND else (*mixed, "cpu:plait,xpu:plait"):
        with pytest.raises(ValueError, match=f'(cannot share a group|and not).*"{asked}"'):
            dist.new_group([0, 1], backend=asked)
    assert total(1, dist.new_group()) == size


def groups_may_name_a_gpu(rank, size):
    assert total(1, dist.new_group(backend="cpu:plait,cuda:plait")) == size
    assert total(1, dist.new_group([0, 1, 2], None, "cpu:plait,cuda:plait", device_id=GPU)) == size
    if not spellings.HAS_BACKEND:  # Such a group serves the CPU, whatever it was asked for.
        assert total(1, dist.new_group(backend="cuda:plait")) == size
        assert total(1, dist.new_group(device_id=GPU)) == size


def test_groups(on_ranks):
    on_ranks(
        3,
        subgroups,
        destroying_releases_descriptors,
        starting_again,
        mixed_strings_need_a_backend,
        groups_may_name_a_gpu,
        a_group_that_only_its_members_make,
    )


def meshes(rank, size):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "along"))
    assert [group.name() for group in mesh.get_all_groups()] == ["plait"] * 2
    assert total(rank, mesh.get_group("across")) == (2, 4)[rank % 2]
    assert total(rank, mesh.get_group("along")) == (1, 5)[rank // 2]
    assert total(rank, mesh._flatten().get_group()) == 6


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_meshes(on_ranks, transport):
    on_ranks(4, meshes, env={"PLAIT_TRANSPORT": transport})


def barrier_waits(rank, size):
    if rank == 1:
        time.sleep(0.2)
        Path("arrived").touch()
    dist.barrier()
    assert Path("arrived").exists()


def stalls_name_the_missing(rank, size):
    brief = timedelta(seconds=0.2)
    startup_clock.no_timeout()

    def shortened(group):
        group.set_timeout(brief)
        total(1, group)

    for limit, call in [
        (brief, lambda group: total(1, group)),
        (None, shortened),
        (None, lambda group: spellings.barrier(group, timeout=brief)),
        (None, lambda group: spellings.barrier(group, async_op=True, timeout=brief).wait()),
        (None, lambda group: dist.monitored_barrier(group, brief)),
    ]:
        dist.barrier()
        group = dist.new_group([0, 2], timeout=limit)
        if rank == 0:
            with pytest.raises(plait.StallError, match="whole job, its rank 1 is rank 2") as caught:
                call(group)
            assert caught.value.ranks == [1]
            dist.destroy_process_group(group)


def a_call_may_outwait_its_group(rank, size):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.1))
    time.sleep(rank * 0.5)
    spellings.barrier(group, timeout=timedelta(seconds=60))
    dist.barrier()
    if rank == 0:
        with pytest.raises(plait.StallError, match=r"waited 0\.1 s"):
            dist.barrier(group)
    dist.barrier()


def the_setting_replaces_only_the_default(rank, size):
    startup_clock.no_timeout()
    os.environ["PLAIT_TIMEOUT"] = "0.5"
    default, chosen = dist.new_group(), dist.new_group(timeout=timedelta(seconds=60))
    if rank == 0:
        with pytest.raises(plait.StallError, match=r"waited 0\.5 s"):
            dist.barrier(default)
    dist.barrier(chosen)


def test_timeouts(on_ranks):
    on_ranks(
        3,
        *(barrier_waits, stalls_name_the_missing),
        *(a_call_may_outwait_its_group, the_setting_replaces_only_the_default),
    )


@pytest.mark.long
def test_torchrun_restarts_a_job_that_died_while_joining(shell, torchrun):
    script = shell.script("""
        import torch, torch.distributed as dist
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if rank == attempt == 0:
            time.sleep(1.5)
            sys.exit(1)
        dist.init_process_group("plait")
        x = torch.ones(1)
        dist.all_reduce(x)
        print(f"attempt {attempt} summed {x.item()}")
    """)
    done = torchrun(2, "--max-restarts", 1, script, env={"PLAIT_TIMEOUT": "60"})
    assert done.stdout.count(b"attempt 1 summed 2.0") == 2
