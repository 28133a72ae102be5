"""What programs that were written for Gloo expect, beyond the results of collectives."""

import functools
import gc
import os
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import plait
import plait.torch
from tests.frameworks.pytorch import ranks, spellings
from tests.frameworks.pytorch.spellings import cpu_backend
from tests.frameworks.pytorch.tensors import total
from tests.support import startup_clock
from tests.support.shell import wait_until

BRIEF = timedelta(seconds=0.2)

needs_backend = pytest.mark.skipif(not spellings.HAS_BACKEND, reason="needs PyTorch 2.14")


def both():
    return dist.group.WORLD, dist.new_group(backend="gloo")


def a_list_may_repeat_a_tensor(rank, size):
    for group in both():
        for kind in (torch.float32, torch.complex64):
            for async_op in (False, True):
                x, same = torch.full((5,), rank + 1, dtype=kind), torch.zeros(5, dtype=kind)
                work = dist.all_gather([same] * size, x, group, async_op)
                assert (not work or work.wait()) and same.eq(size).all()
        a, b = torch.zeros(1), torch.zeros(1)
        dist.gather(torch.tensor([rank + 1.0]), None if rank else [a, a, b], 0, group)
        assert rank or (a.item(), b.item()) == (2, 3)


def a_receive_may_be_longer_than_its_message(rank, size):
    for group in both():
        for length in (3, 300_000):  # One is sent at once, and one when it has been asked for.
            if rank == 1:
                dist.send(torch.arange(length), 0, group)
            elif rank == 0:
                assert dist.recv(x := torch.full((length + 2,), -1), group=group) == 1
                assert x.tolist() == [*range(length), -1, -1]
    if rank == 1:
        dist.send(torch.arange(3), 0)
    elif rank == 0:
        dist.recv((x := torch.full((2, 4), -1))[:, :2], 1)
        assert x.tolist() == [[0, 1, -1, -1], [2, -1, -1, -1]]
    group = dist.new_group([0, 1])
    if rank == 1:
        dist.send(torch.ones(3), 0, group)
        with pytest.raises(plait.MismatchError):
            dist.barrier(group)
    elif rank == 0:
        with pytest.raises(plait.MismatchError, match=r"sent float32\[3\].*expects float32\[2\]"):
            dist.recv(torch.ones(2), 1, group)


def meta_tensors_do_not_travel(rank, size):
    if rank == 0:
        x = torch.ones(2, device="meta")
        dist.all_reduce(x)
        dist.broadcast(x, 1)
        spellings.all_gather_single(x.repeat(size), x)
        dist.all_gather([x.clone() for _ in range(size)], x, async_op=True).wait()
    assert total(1) == size


def sequence_numbers_count_collectives(rank, size):
    group = dist.new_group()
    for count in range(3):
        assert group._get_sequence_number_for_group() == count
        total(1, group)


def options_show_the_timeout(rank, size):
    group = dist.new_group([0, 2], timeout=timedelta(seconds=77))
    if rank == 1:
        return
    options = cpu_backend(group).options
    assert (options._timeout.seconds, options.global_ranks_in_group) == (77, [0, 2])
    assert (options.backend, options.group_name) == ("plait", group.group_name)
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(BRIEF, group)
    assert cpu_backend(group).options._timeout == BRIEF
    if rank == 0:
        with pytest.raises(plait.StallError, match=r"0\.2 s"):
            total(1, group)


def methods_take_every_form(rank, size):
    group, x = dist.group.WORLD, torch.tensor([rank + 1.0])
    parts = [torch.zeros(1) for _ in range(size)]
    group.allgather(output_tensors=parts, input_tensor=x).wait()
    assert torch.cat(parts).tolist() == [1, 2, 3]
    group.allreduce(tensor=x, op=dist.ReduceOp.MAX).wait()
    group.allreduce(tensors=[x], opts=dist.AllreduceOptions()).wait()
    assert x.item() == 9
    group.scatter(x, input_tensors=[] if rank else parts, root=0).wait()
    assert x.item() == rank + 1
    with pytest.raises(TypeError):
        group.allreduce(x, root=0)


def splits(rank, size):
    if not hasattr(dist.ProcessGroup, "split_group"):
        return
    group = dist.group.WORLD.split_group([2, 0], timedelta(seconds=55))
    if rank == 1:
        assert group is None
    else:
        assert (group.rank(), group.size(), spellings.served_by(group)) == (
            [2, 0].index(rank),
            2,
            "plait",
        )
        assert cpu_backend(group).options._timeout.seconds == 55
        group.allreduce([x := torch.tensor([10**rank])]).wait()
        assert x.item() == 101
        if alone := group.split_group([0]):
            assert (rank, cpu_backend(alone).options.global_ranks_in_group) == (2, [2])
            alone.shutdown()
        group.shutdown()
    with pytest.raises((ValueError, RuntimeError)):
        dist.group.WORLD.split_group([0, size])
    assert cpu_backend().options._timeout.seconds == 120 and total(1) == size


def merges(rank, size):
    if not hasattr(dist.ProcessGroup, "merge_remote_group"):
        return
    own, _ = dist.new_subgroups(1)
    merge = functools.partial(own.merge_remote_group, dist.FileStore("merge", size), size)
    if spellings.HAS_BACKEND:
        (group := merge(group_name="merged")).allreduce([x := torch.ones(1)]).wait()
        assert x.item() == size
        group.shutdown()
    else:
        with pytest.raises(NotImplementedError, match=r"needs PyTorch 2\.14"):
            merge()


def test_differences_that_are_gone(on_ranks):
    on_ranks(
        3,
        *(a_list_may_repeat_a_tensor, a_receive_may_be_longer_than_its_message),
        *(meta_tensors_do_not_travel, sequence_numbers_count_collectives),
        *(options_show_the_timeout, methods_take_every_form, splits, merges),
    )


def sharded_tensors_stay_on_the_cpu(rank, size):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    on_first = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 4, 2)
    assert on_first.device.type == on_first.to(torch.float64).device.type == "cpu"
    on_first.gather(0, whole := None if rank else torch.zeros(4, 2))
    assert rank or whole.eq(1).all()

    def make(seed):
        torch.manual_seed(seed)
        return FullyShardedDataParallel(torch.nn.Linear(4, 1), device_id=torch.device("cpu"))

    saved, loaded = make(0), make(1)
    for model in (saved, loaded):
        model.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    loaded.load_state_dict(saved.state_dict())
    assert loaded(torch.ones(4)).equal(saved(torch.ones(4)))


def a_destroyed_group_is_closed(rank, size):
    before = len(os.listdir("/proc/self/fd"))
    group = dist.new_group()
    gc.collect()
    assert total(1, group) == size
    work = dist.irecv(torch.ones(1), group=group) if rank else dist.isend(torch.ones(1), 1, group)
    wait_until(work.is_completed)
    dist.destroy_process_group(group)
    del group, work
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_parts_of_pytorch_that_look_for_gloo(on_ranks):
    on_ranks(2, sharded_tensors_stay_on_the_cpu)


def in_pytorchs_checking_wrapper(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    ranks.call_in_turn(rank, 2, [a_destroyed_group_is_closed])


def test_the_most_detailed_debugging(tmp_path):
    ranks.run(tmp_path, 2, in_pytorchs_checking_wrapper)


def in_gloos_place(rank):
    startup_clock.no_timeout()
    plait.torch.replace_gloo()
    ranks.join("store", rank, 2, "gloo")
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))(torch.ones(2)).backward()
    options = dist.ProcessGroupGloo._Options()
    options._timeout = BRIEF
    group = dist.new_group(backend="gloo", pg_options=options)
    if rank == 0:
        with pytest.raises(plait.StallError, match=r"0\.2 s"):
            total(1, group)
    dist.barrier()


def test_gloos_options_are_honoured(tmp_path):
    ranks.run(tmp_path, 2, in_gloos_place)


def from_a_store(rank):
    """With no default group, across jobs, and with the same store again."""
    os.environ["SLURM_JOB_ID"] = str(100 + rank)
    store = dist.FileStore("store", 2)
    for timeout in (None, 50, timedelta(seconds=50)):
        group = plait.torch.ProcessGroupPlait(store, rank, 2, timeout)
        assert (group.rank(), group.size(), spellings.served_by(group)) == (rank, 2, "plait")
        assert cpu_backend(group).options._timeout.seconds == (50 if timeout else 66)
        work = group.allreduce([x := torch.tensor([rank + 1.0])])
        assert work.get_future().wait()[0].item() == 3 and work.is_completed()
        dist.all_reduce(x, group=group)
        assert x.item() == 6
        group.shutdown()
    with pytest.raises(TypeError, match=r"store must be a torch\.distributed\.Store, not str"):
        plait.torch.ProcessGroupPlait("store", rank, 2)
    with pytest.raises(ValueError, match="rank"):
        plait.torch.ProcessGroupPlait(store, 2, 2)


def test_a_group_from_a_store(tmp_path):
    ranks.run(tmp_path, 2, from_a_store, env={"PLAIT_TIMEOUT": "66"})


def devices_have_their_own_backends(rank, size):
    class Other(torch._C._distributed_c10d.Backend):
        pass

    dist.Backend.register_backend("other", lambda _, r, n, __: Other(r, n), devices=["cuda"])
    served = {"gloo": dist.ProcessGroupGloo, "other": Other, "plait": type(cpu_backend())}
    for replaces in (False, True):
        for asked in ("cpu:plait,cuda:gloo", "cuda:other,cpu:plait", "cpu:gloo,cuda:other"):
            group = dist.new_group(backend=asked)
            for device, name in (pair.split(":") for pair in asked.split(",")):
                name = "plait" if replaces and name == "gloo" else name
                assert type(group._get_backend(torch.device(device))) is served[name]
            assert total(1, group) == size
            dist.all_gather_object(everyone := [None] * size, rank, group)
            assert everyone == [0, 1]
        plait.torch.replace_gloo()


def another_backend_may_wrap_plaits_works(rank, size):
    """Polling such a work must not spoil the future that it keeps."""

    class Keeping(dist.Work):
        def __init__(self, inner):
            super().__init__()
            self.get_future = functools.cache(lambda: inner.get_future())

    class Wrapping(torch._C._distributed_c10d.Backend):
        def allreduce(self, tensors, opts):
            return Keeping(dist.all_reduce(tensors[0], async_op=True))

    dist.Backend.register_backend("wrapping", lambda _, r, n, __: Wrapping(r, n), devices=["cpu"])
    work = dist.all_reduce(torch.ones(1), group=dist.new_group(backend="wrapping"), async_op=True)
    work.is_completed()
    wait_until(work.get_future().done, 20)
    assert work.get_future().value()[0].item() == size


def raw_operators(rank, size):
    group, op = dist.group.WORLD.boxed(), torch.classes.c10d.ReduceOp()
    for async_op in (True, False):
        (x,), work = torch.ops.c10d.allreduce_([torch.ones(2)], group, op, None, async_op)
        assert dist.Work.unbox(work).wait() and x.tolist() == [size] * 2


def the_flight_recorder_and_profiler_see_calls(rank, size):
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(3, 7))
    assert {"c10d::allreduce_", "plait:all_reduce"} <= {event.name for event in profile.events()}
    last = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"][-1]
    assert last["input_sizes"] == [[3, 7]] and last["profiling_name"] == "c10d:allreduce"


def memory_is_tracked_with_fake_tensors(rank, size):
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    peaks = []
    for group in both():
        with FakeTensorMode(), MemTracker() as tracker:
            spellings.all_gather_single(torch.empty(size * 1024), torch.empty(1024), group)
        peaks.append(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
    assert peaks == [(size + 1) * 4096] * 2


@needs_backend
def test_a_backend_is_reached_as_pytorchs_own_are(on_ranks):
    on_ranks(
        2,
        *(raw_operators, the_flight_recorder_and_profiler_see_calls),
        another_backend_may_wrap_plaits_works,
        *(memory_is_tracked_with_fake_tensors, devices_have_their_own_backends),
        env={"TORCH_FR_BUFFER_SIZE": "100"},
    )
