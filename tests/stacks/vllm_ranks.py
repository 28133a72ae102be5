"""Ranks that use vLLM's groups with no model: `python -m ... PROGRAM RANK SIZE FOLDER`."""

import os
import pickle
import signal
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import plait


def load_plugins():
    from vllm.plugins import load_general_plugins

    load_general_plugins()


@contextmanager
def world(rank, size, file):
    from vllm.distributed import parallel_state

    parallel_state.init_distributed_environment(size, rank, f"file://{file}", rank, "gloo")
    yield parallel_state
    parallel_state.destroy_distributed_environment()


@contextmanager
def group_of_all(rank, size, file, **options):
    with world(rank, size, file) as state:
        everyone = [list(range(size))]
        group = state.init_model_parallel_group(everyone, rank, "gloo", group_name="tp", **options)
        yield group
        group.destroy()


def share(rank, *shape):
    """Small integers, which every type adds exactly."""
    return torch.randint(-20, 20, shape, generator=torch.Generator().manual_seed(rank)).bfloat16()


def operations(rank, size, folder):
    load_plugins()
    held = []
    for attempt in range(2):
        with group_of_all(rank, size, folder / f"store{attempt}") as group, torch.inference_mode():
            check_collectives(group.device_communicator, rank, size, lambda call: call)
            check_rooted_calls_and_messages(group, rank, size)
        group.device_communicator.destroy()  # A second time.
        # `group` is still alive, so it is `destroy` that must have closed the communicator.
        with pytest.raises(plait.PlaitError, match="closed"):
            group.device_communicator.broadcast(torch.ones(1))
        held.append(len(os.listdir("/proc/self/fd")))
    assert held[0] == held[1]


def compiled(rank, size, folder):
    def as_graph(call):
        torch.compiler.reset()
        return torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)

    load_plugins()
    with group_of_all(rank, size, folder / "store") as group:
        check_collectives(group.device_communicator, rank, size, as_graph)


def check_collectives(comm, rank, size, wrap):
    ranks, shape = range(size), (2 * size, size, 4 * size)
    everyone = [share(each, *shape) for each in ranks]
    mine, total = everyone[rank], sum(everyone)
    assert_close(wrap(lambda x: comm.all_reduce(x + 1) * 2)(mine), (total + size) * 2)
    assert_close(wrap(lambda x: comm.all_reduce(x.clone().mT))(mine), total.mT)

    for dim in (0, 1, -1):
        gathered = wrap(comm.all_gather)(mine, dim)
        assert_close(gathered, torch.cat(everyone, dim), check_stride=True)
        assert_close(wrap(comm.reduce_scatter)(mine, dim), total.chunk(size, dim)[rank])

    for dim in (0, -1):
        sizes = [0, *[1] * (size - 2), shape[dim] - size + 2]
        parts = [everyone[each].split(sizes, dim)[each] for each in ranks]
        whole = torch.cat(parts, dim)
        pair = [parts[rank], parts[rank].int()]
        assert_close(wrap(comm.all_gatherv)(pair, dim, sizes), [whole, whole.int()])
        assert_close(wrap(comm.reduce_scatterv)(mine, dim, sizes), total.split(sizes, dim)[rank])
    assert_close(wrap(comm.all_gatherv)(mine), torch.cat(everyone))

    exchanged = torch.cat([each.chunk(size)[rank] for each in everyone])
    assert_close(wrap(comm.all_to_all_single)(mine), exchanged)
    assert_close(wrap(comm.all_to_all_single)(mine, [2] * size), exchanged)
    sizes = [0, *[1] * (size - 2), size + 2]
    exchanged = torch.cat([each.split(sizes)[rank] for each in everyone])
    assert_close(wrap(comm.all_to_all_single)(mine, [sizes[rank]] * size, sizes), exchanged)


def check_rooted_calls_and_messages(group, rank, size):
    comm, last = group.device_communicator, size - 1
    everyone = [share(each, 2, 3) for each in range(size)]
    mine, before = everyone[rank], everyone[rank - 1]
    assert_close(group.gather(mine, last), torch.cat(everyone, -1) if rank == last else None)
    assert_close(comm.broadcast(mine.clone(), last), everyone[last])

    if rank != last:
        group.send(mine)
    if rank:
        assert_close(group.recv(mine.shape, mine.dtype), before)

    inbox = torch.empty_like(mine)
    receive = SimpleNamespace(op=dist.irecv, tensor=inbox, group_peer=(rank - 1) % size)
    send = SimpleNamespace(op=dist.isend, tensor=mine, group_peer=(rank + 1) % size)
    comm.batch_isend_irecv([receive, send])
    assert_close(inbox, before)

    tensors = {"long": share(0, 1000, 768).T, "none": torch.ones(0, 3), "one": torch.tensor(7)}
    if rank == 0:
        group.send_tensor_dict({"step": "five"} | tensors, last)
    if rank == last:
        received = group.recv_tensor_dict(0)
        assert list(received) == ["step", *tensors]
        assert received.pop("step") == "five"
        assert_close(received, tensors)


def death(rank, size, folder):
    load_plugins()
    with group_of_all(rank, size, folder / "store") as group:
        group.all_reduce(torch.ones(4))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        group.all_reduce(torch.ones(4))


def start_only(rank, size, folder):
    load_plugins()
    with world(rank, size, folder / "store"):
        pass


def cpu_groups_of_a_gpu(rank, size, folder):
    """What a GPU deployment does on its CPU groups, under a platform that is not the CPU's."""
    from vllm import platforms
    from vllm.distributed import parallel_state, utils

    class Accelerator(platforms.Platform):
        _enum = platforms.PlatformEnum.UNSPECIFIED
        device_type = "cpu"

    platforms.current_platform = Accelerator()
    own = platforms.current_platform.get_device_communicator_cls()
    load_plugins()
    assert platforms.current_platform.get_device_communicator_cls() == own

    options = {"use_device_communicator": False, "use_message_queue_broadcaster": True}
    with group_of_all(rank, size, folder / "store", **options) as group, torch.inference_mode():
        assert parallel_state.in_the_same_node_as(group.cpu_group) == [True] * size
        assert group.broadcast_object(rank) == 0
        assert_close(group.broadcast_tensor_dict({"x": share(rank, 77)}), {"x": share(0, 77)})
        if rank == 0:
            group.send_tensor_dict({"x": share(0, 78)})
        else:
            assert_close(group.recv_tensor_dict(), {"x": share(0, 78)})
        if hasattr(utils, "cpu_all_reduce_"):  # From 0.36.
            assert group.cpu_all_reduce_(torch.ones(1)) == size
            utils.set_gloo_backend_timeout(group.cpu_group, timedelta(seconds=60))
        group.barrier()


def write_config(rank, size, folder):
    """As the process that starts data-parallel engines."""
    from vllm.config import ParallelConfig
    from vllm.ray.ray_env import get_env_vars_to_copy

    load_plugins()
    assert {"PLAIT_VLLM", "PLAIT_TOKEN", "MINE_TOO"} <= get_env_vars_to_copy()
    (folder / "config").write_bytes(pickle.dumps(ParallelConfig(data_parallel_size=2)))


def engine(rank, size, folder):
    """As a spawned engine, which makes its stateless group before it loads any plug-in."""
    from vllm.distributed.utils import stateless_destroy_torch_distributed_process_group

    config = pickle.loads((folder / "config").read_bytes())
    config.data_parallel_rank = rank
    group = config.stateless_init_dp_group()
    assert config.has_unfinished_dp(group, rank == 1)
    assert config.sync_kv_cache_memory_size(group, 100 + rank) == 100
    stateless_destroy_torch_distributed_process_group(group)


if __name__ == "__main__":
    program, rank, size, folder = sys.argv[1:]
    globals()[program](int(rank), int(size), Path(folder))
