"""GPU tensors through `torch.distributed` and Torchcomms.

Each test is one job of many checks. A check that fails is noted, and the rest run on a new group.
"""

import sys
import traceback
import warnings
from contextlib import nullcontext, suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

from plait.integrations.torchcomms.adapter import Adapter
from tests.multiprocess.gpu import ranks

SIZE, STEPS = 2, 3
SLEEP_CYCLES = 400_000_000  # A fifth of a second at 2 GHz.


class Rank:
    def __init__(self, rank, path):
        self.rank, self.peer, self.device = rank, 1 - rank, ranks.device(rank)
        self.on_gpu = self.device.type == "cuda"
        self.store = dist.FileStore(path, -1)
        self.store.set_timeout(timedelta(seconds=60))
        self.failures = []
        # Every rank's input. Small integers, whose sums are exact in any order.
        self.both = torch.arange(SIZE * SIZE * 6.0, device=self.device).reshape(SIZE, SIZE, 6)
        self.total = self.both.sum(0)

    def mine(self):
        return self.both[self.rank].clone()

    def blank(self, *shape):
        return torch.full(shape, -1.0, device=self.device)

    def late(self):
        """This rank's input, written so late that a stream which does not wait would miss it."""
        x = self.blank(SIZE, 6)
        if self.on_gpu:
            torch.cuda._sleep(SLEEP_CYCLES * (1 + self.rank))
        return x.copy_(self.both[self.rank])

    def another_stream(self):
        return torch.cuda.stream(torch.cuda.Stream()) if self.on_gpu else nullcontext()

    def expect(self, what, got, wanted, tolerance=0):
        """Does not raise, so that the ranks stay in step."""
        try:
            torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)
        except AssertionError as error:
            self.fail(what, error)

    def expect_host_ahead(self, what):
        if self.on_gpu and torch.cuda.current_stream().query():
            self.fail(what, "the host has waited for the GPU")

    def fail(self, what, why):
        self.failures.append(f"rank {self.rank}, {what}: {why}")
        print(self.failures[-1], file=sys.stderr, flush=True)  # In case a later check hangs.

    def start(self, name):
        store = dist.PrefixStore(name, self.store)
        bound = self.device if self.on_gpu else None
        dist.init_process_group(
            "plait", store=store, rank=self.rank, world_size=SIZE, device_id=bound
        )

    def both_succeed(self, check):
        succeeded = True
        try:
            check(self)
            dist.barrier()
        except Exception:
            self.fail(check.__name__, traceback.format_exc())
            succeeded = False
            with suppress(Exception):
                dist.group.WORLD.abort()  # The peer may be waiting in a call.
        self.store.set(f"{check.__name__} {self.rank}", str(succeeded))
        return self.store.get(f"{check.__name__} {self.peer}") == b"True" and succeeded


def run_checks(rank, path, checks):
    warnings.simplefilter("default")  # Some of these calls go through the host, and say so.
    warnings.filterwarnings("error", r".*because rank \d")  # But not because start-up has failed.
    me = Rank(rank, path)
    me.start("first")
    for check in checks:
        if not me.both_succeed(check):
            dist.destroy_process_group()
            me.start(f"after {check.__name__}")
    dist.destroy_process_group()
    return me.failures


def run(tmp_path, *checks):
    failures = ranks.run(SIZE, run_checks, str(tmp_path / "store"), checks, init=False)
    assert not any(failures), "\n".join(failure for own in failures for failure in own)


def reductions(me):
    dist.all_reduce(x := me.mine())
    me.expect("all_reduce", x, me.total)
    dist.all_reduce(x := me.mine().bfloat16(), dist.ReduceOp.AVG)
    me.expect("AVG of bfloat16", x, (me.total / SIZE).bfloat16())
    dist.all_reduce((x := me.mine())[:, 1], dist.ReduceOp.MAX)
    wanted = me.mine()
    wanted[:, 1] = me.both[1, :, 1]
    me.expect("MAX of a column", x, wanted)
    dist.reduce(x := me.mine(), 1)
    me.expect("reduce", x, me.total if me.rank == 1 else me.mine())
    dist.reduce_scatter(out := me.blank(6), list(me.mine()))
    me.expect("reduce_scatter", out, me.total[me.rank])
    dist.group.WORLD.reduce_scatter_single(out := me.blank(6), me.mine()).wait()
    me.expect("reduce_scatter_single", out, me.total[me.rank])


def movements(me):
    dist.broadcast(x := me.mine(), 1)
    me.expect("broadcast", x, me.both[1])
    uneven = [me.both[rank, 0, : rank + 2] for rank in range(SIZE)]
    dist.all_gather(out := [me.blank(2), me.blank(3)], uneven[me.rank])
    me.expect("uneven all_gather", out, uneven)
    dist.gather(me.mine(), out := list(me.blank(SIZE, SIZE, 6)) if me.rank == 0 else None, 0)
    me.expect("gather", out, list(me.both) if me.rank == 0 else None)
    dist.scatter(out := me.blank(6), list(me.mine()) if me.rank == 1 else None, 1)
    me.expect("scatter", out, me.both[1, me.rank])
    dist.all_to_all(out := list(me.blank(SIZE, 6)), list(me.mine()))
    me.expect("all_to_all", out, list(me.both[:, me.rank]))
    kept = me.rank + 1
    dist.all_to_all_single(out := me.blank(SIZE * kept), me.mine()[0, :3], [kept] * SIZE, [1, 2])
    me.expect("uneven all_to_all", out, me.both[:, 0, me.rank : me.rank + kept].flatten())
    dist.all_gather_object(names := [None] * SIZE, {"rank": me.rank})
    me.expect("objects", names, [{"rank": 0}, {"rank": 1}])


def scaled_sums(me):
    factor = torch.tensor([2.0 + me.rank], device=me.device)
    wanted = 2 * me.both[0] + 3 * me.both[1]
    dist.all_reduce(x := me.mine(), dist._make_nccl_premul_sum(2.0 + me.rank))
    me.expect("PREMUL_SUM by a number", x, wanted)
    dist.all_reduce(x := me.mine(), dist._make_nccl_premul_sum(factor))
    me.expect("PREMUL_SUM by a tensor", x, wanted)
    dist.all_reduce(x := me.late(), dist._make_nccl_premul_sum(factor))
    me.expect_host_ahead("PREMUL_SUM")
    me.expect("PREMUL_SUM of a late input", x, wanted)


def works_and_futures(me):
    dist.all_reduce(x := me.mine(), async_op=True).get_future().wait()
    me.expect("a first future", x * 2, me.total * 2)  # Loading a kernel may wait for the GPU.

    dist.all_reduce(x := me.late(), async_op=True).wait()
    me.expect_host_ahead("wait")
    me.expect("wait", x, me.total)

    work = dist.all_reduce(x := me.late(), async_op=True)
    work.wait(timedelta(seconds=30))
    me.expect("wait with a timeout", (x, work.is_completed()), (me.total, True))

    future = dist.all_reduce(me.late(), async_op=True).get_future()
    with me.another_stream():
        (x,) = future.wait()
        me.expect_host_ahead("a future")
        me.expect("a future on another stream", x, me.total)

    future = dist.all_reduce(me.late(), async_op=True).get_future()
    me.expect("a callback", future.then(lambda done: done.value()[0] * 2).wait(), me.total * 2)


def coalescing(me):
    x, y = me.late(), me.mine()[0]
    dist.group.WORLD.allreduce_coalesced([x, y, x]).get_future().wait()
    me.expect("allreduce_coalesced", (x, y), (me.total, me.total[0]))
    x = me.late()
    with dist._coalescing_manager(device=me.device, async_ops=True) as batch:
        dist.broadcast(x, 1, async_op=True)
    batch.works[0].get_future().wait()
    me.expect("the future of a batch", x, me.both[1])


def messages(me):
    receiving = dist.irecv(me.blank(SIZE, 6), me.peer)
    doubled = receiving.get_future().then(lambda done: done.value()[0] * 2)
    dist.send(me.late(), me.peer)
    me.expect("the future of a receive", doubled.wait(), me.both[me.peer] * 2)


def sparse_sums(me):
    dist.all_reduce(x := me.mine().to_sparse())
    me.expect("a sparse sum", x.to_dense(), me.total)
    (x,) = dist.all_reduce(me.mine().to_sparse(), async_op=True).get_future().wait()
    me.expect("the future of a sparse sum", x.to_dense(), me.total)


def functional_collectives(me):
    group, operators = dist.group.WORLD, torch.ops._c10d_functional
    me.expect("functional all_reduce", functional.all_reduce(me.late(), "sum", group) + 0, me.total)
    name, gathered = group.group_name, me.both.flatten(0, 1)
    out = operators.all_gather_into_tensor(me.mine(), SIZE, name)
    me.expect("functional all_gather", operators.wait_tensor(out), gathered)
    out = operators.all_gather_into_tensor_out(me.mine(), SIZE, name, out=me.blank(SIZE * SIZE, 6))
    me.expect("functional all_gather with out", operators.wait_tensor(out), gathered)
    out = operators.reduce_scatter_tensor(me.mine(), "sum", SIZE, name)
    me.expect("functional reduce_scatter", operators.wait_tensor(out)[0], me.total[me.rank])
    out = torch.ops._dtensor.shard_dim_alltoall(me.mine(), 0, 1, name)
    me.expect("DTensor's all-to-all", out, gathered.chunk(SIZE, 1)[me.rank])


def torchcomms_adapter(me):
    comm, add = Adapter(), SimpleNamespace(type=SimpleNamespace(name="SUM"))
    store = dist.PrefixStore("torchcomms", me.store)
    comm.init(
        me.device, "tp", SimpleNamespace(store=store, timeout=timedelta(seconds=30), hints={})
    )
    try:
        comm.all_reduce(x := me.mine(), add, False)
        me.expect("Torchcomms' all_reduce", x, me.total)
        comm.all_gather_single(out := me.blank(SIZE, SIZE, 6), me.late(), True).wait()
        me.expect("Torchcomms' all_gather", out, me.both)
        comm.barrier(False)
    finally:
        comm.finalize()


def a_cuda_graph(me):
    if not me.on_gpu:
        return
    x, graph = me.mine(), torch.cuda.CUDAGraph()

    def sum_twice():
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()

    sum_twice()
    with torch.cuda.graph(graph):
        sum_twice()
    for _ in range(2):
        x.copy_(me.mine())
        graph.replay()
        me.expect("a replayed graph", x, me.total * SIZE)


def test_calls(tmp_path):
    run(
        tmp_path,
        *(reductions, movements, scaled_sums, works_and_futures, coalescing, messages),
        *(sparse_sums, functional_collectives, torchcomms_adapter, a_cuda_graph),
    )


def make_model(me):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 8)).to(me.device)


def train(me, model, rank=0, size=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        data = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(step))
        x, y = data.to(me.device).chunk(size, 1)[rank]
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        if me.on_gpu:  # Rank 0 would apply gradients that it has not waited for.
            torch.cuda._sleep(SLEEP_CYCLES // 10 * rank)
        loss.backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def expect_trained(me, what, model, tolerance=1e-5):
    me.expect(what, train(me, model, me.rank, SIZE), train(me, make_model(me)), tolerance)


def ddp(me):
    model = nn.parallel.DistributedDataParallel(make_model(me), bucket_cap_mb=0.0005)
    expect_trained(me, "DDP", model)


def ddp_with_a_hook(me):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = nn.parallel.DistributedDataParallel(make_model(me), find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    expect_trained(me, "DDP with a hook", model, 2e-4)


def fsdp2(me):
    from torch.distributed.fsdp import fully_shard

    model, mesh = make_model(me), dist.init_device_mesh(me.device.type, (SIZE,))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    expect_trained(me, "FSDP2", model)


def dtensor(me):
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    # With two axes, the mesh makes groups of its own.
    mesh = dist.init_device_mesh(me.device.type, (1, SIZE), mesh_dim_names=("dp", "tp"))["tp"]
    columns = distribute_tensor(me.mine(), mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    me.expect("resharding", columns.to_local() + 0, me.both[0].chunk(SIZE, 1)[me.rank])
    total = DTensor.from_local(me.mine(), mesh, [Partial()]).full_tensor()
    me.expect("a partial sum", total, me.total)


def test_training(tmp_path):
    run(tmp_path, ddp, ddp_with_a_hook, fsdp2, dtensor)
