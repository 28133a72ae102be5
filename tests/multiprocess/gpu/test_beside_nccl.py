"""Plait's groups in a job that also has NCCL's. In the interpreter, Gloo stands for NCCL."""

import warnings

import pytest
import torch
import torch.distributed as dist

import plait.torch
from tests.multiprocess.gpu import ranks

SIZE = 2
OTHER = "nccl" if ranks.ON_GPU else "gloo"


def over_sockets(rank):
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    return {
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def start(rank, path, backend):
    warnings.simplefilter("default")
    warnings.filterwarnings("error", r".*because rank \d")  # Start-up must find its kernels.
    dist.init_process_group(backend, store=dist.FileStore(path, SIZE), rank=rank, world_size=SIZE)
    return ranks.device(rank)


def results(x, group):
    """Of each collective that both libraries have, on `x`."""
    dist.all_reduce(total := x.clone(), group=group)
    dist.all_reduce(largest := x.clone(), dist.ReduceOp.MAX, group=group)
    dist.broadcast(second := x.clone(), 1, group=group)
    dist.all_gather(gathered := [torch.empty_like(x) for _ in range(SIZE)], x, group=group)
    dist.reduce_scatter(share := torch.empty_like(x[0]), list(x), group=group)
    dist.all_to_all_single(exchanged := torch.empty_like(x), x, group=group)
    return total, largest, second, gathered, share, exchanged


def compare(rank, path):
    device = start(rank, path, OTHER)
    own = dist.new_group(backend="plait")
    generator = torch.Generator().manual_seed(rank)
    for dtype in torch.float32, torch.bfloat16, torch.int32:
        for count in (3, 1001, 700_001) if ranks.ON_GPU else (3,):
            # A sum of two has one order, so any values give the same bits.
            x = (torch.randn(SIZE, count, generator=generator) * 100).to(device, dtype)
            torch.testing.assert_close(results(x, own), results(x, None), rtol=0, atol=0)

    # Each library reads what the other has written, and the host waits for neither.
    x, turns = torch.ones(5000, device=device, dtype=torch.int64), 20 if ranks.ON_GPU else 1
    for _ in range(turns):
        for group in own, None:
            dist.all_reduce(x, group=group, async_op=True).wait()
    assert x.unique().tolist() == [SIZE ** (2 * turns)]
    dist.destroy_process_group()


def test_both_libraries_give_the_same_bits(tmp_path):
    ranks.run(SIZE, compare, str(tmp_path / "store"), init=False, env=over_sockets)


def use_both_devices(rank, path, backend, cpu_backend):
    plait.torch.replace_gloo()  # The ranks have imported PyTorch before they get their variables.
    device = start(rank, path, backend)
    cpu_group = dist.new_group(backend=cpu_backend) if cpu_backend else dist.group.WORLD
    dist.all_reduce(on_gpu := torch.full((3,), rank + 1.0, device=device))
    dist.all_reduce(on_cpu := torch.full((3,), rank + 1.0), group=cpu_group)
    dist.all_gather_object(names := [None] * SIZE, f"rank {rank}", group=cpu_group)
    assert (on_gpu.tolist(), on_cpu.tolist(), names) == ([3] * 3, [3] * 3, ["rank 0", "rank 1"])
    served = dist.group.WORLD._get_backend(device), cpu_group._get_backend(torch.device("cpu"))
    modules = [type(each).__module__.split(".")[0] for each in served]
    dist.destroy_process_group()
    return modules


@ranks.needs_gpu
@pytest.mark.parametrize(
    ("backend", "cpu_backend"), [("nccl", "gloo"), ("cpu:gloo,cuda:nccl", None)]
)
def test_replacing_gloo_leaves_the_gpu_to_nccl(tmp_path, backend, cpu_backend):
    shares_groups = torch.__version__ >= "2.14"
    modules = ranks.run(
        SIZE,
        use_both_devices,
        *(str(tmp_path / "store"), backend, cpu_backend),
        init=False,
        env=over_sockets,
    )
    assert modules == [["torch", "plait" if cpu_backend or shares_groups else "torch"]] * SIZE
