"""Mismatches and lost ranks reach the user as Plait's errors, whatever PyTorch puts in between."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import plait
from tests.frameworks.pytorch import spellings
from tests.frameworks.pytorch.ranks import WITH_COMPILER
from tests.frameworks.pytorch.test_torchcomms import Direct
from tests.support.shell import wait_until

SIZE, ODD = 3, 2
SUM, MAX = dist.ReduceOp.SUM, dist.ReduceOp.MAX

# What a call is made of, and what the odd rank has instead.
USUAL = {"n": 6, "dtype": torch.float32, "op": SUM, "root": 0}
OTHER = {"n": 12, "dtype": torch.int32, "op": MAX, "root": 1}
DATA = ("n", "dtype")


class Call:
    def __init__(self, group, n, dtype, op, root):
        self.group, self.op, self.root = group, op, root
        self.x, self.joined = torch.ones(n, dtype=dtype), torch.ones(SIZE * n, dtype=dtype)
        self.parts = list(self.joined.clone().chunk(SIZE))
        self.roots = self.parts if group.rank() == root else None


def coalescing(c, **options):
    with dist._coalescing_manager(c.group, async_ops=options["async_op"]) as manager:
        for x in c.parts:
            dist.all_reduce(x, c.op, c.group)
    return manager


def waited(result):
    result.wait()


# Each form of call, and what ranks can disagree on in it.
FORMS = {
    "all_reduce": (lambda c, **k: dist.all_reduce(c.x, c.op, **k), (*DATA, "op")),
    "reduce": (lambda c, **k: dist.reduce(c.x, c.root, c.op, **k), (*DATA, "op", "root")),
    "broadcast": (lambda c, **k: dist.broadcast(c.x, c.root, **k), (*DATA, "root")),
    "all_gather": (lambda c, **k: dist.all_gather(c.parts, c.x, **k), DATA),
    "all_gather_single": (lambda c, **k: spellings.all_gather_single(c.joined, c.x, **k), DATA),
    "gather": (lambda c, **k: dist.gather(c.x, c.roots, c.root, **k), (*DATA, "root")),
    "scatter": (lambda c, **k: dist.scatter(c.x, c.roots, c.root, **k), (*DATA, "root")),
    "reduce_scatter": (lambda c, **k: dist.reduce_scatter(c.x, c.parts, c.op, **k), (*DATA, "op")),
    "reduce_scatter_single": (
        lambda c, **k: spellings.reduce_scatter_single(c.x, c.joined, c.op, **k),
        (*DATA, "op"),
    ),
    "all_to_all": (lambda c, **k: dist.all_to_all(c.parts, [c.x] * SIZE, **k), DATA),
    "all_to_all_single": (lambda c, **k: dist.all_to_all_single(c.x, c.x.clone(), **k), DATA),
    "coalesced": (coalescing, (*DATA, "op")),
    "functional": (lambda c, **_: waited(functional.all_reduce(c.x, "sum", c.group)), DATA),
    "sparse": (lambda c, **k: dist.all_reduce(c.x.to_sparse(), **k), DATA),
    "barrier": (lambda c, **k: dist.barrier(**k), ()),
    "monitored_barrier": (lambda c, **_: dist.monitored_barrier(c.group), ()),
    "all_gather_object": (lambda c, **_: dist.all_gather_object([0] * SIZE, 1, c.group), ()),
    "broadcast_object_list": (
        lambda c, **_: dist.broadcast_object_list([0] * len(c.x), c.root, c.group),
        ("n", "root"),
    ),
}


def make(form, group, async_op, **changes):
    if work := FORMS[form][0](Call(group, **USUAL | changes), group=group, async_op=async_op):
        work.wait()


def every_mismatch(rank, size):
    for turn, (form, part) in enumerate(
        (form, part) for form, (_, parts) in FORMS.items() for part in (*parts, "collective")
    ):
        group, own, changes = dist.new_group(), form, {}
        if rank == ODD and part == "collective":
            own = "broadcast" if form != "broadcast" and "object" not in form else "all_reduce"
        elif rank == ODD:
            changes = {part: OTHER[part]}
        with pytest.raises(plait.MismatchError) as caught:
            make(own, group, bool(turn % 2), **changes)
            dist.barrier(group)  # A rank that only had to send learns of it in its next call.
        ranks = caught.value.ranks
        # The lengths in an all-to-all are each pair's own business.
        pairwise = "all_to_all" in form and part == "n"
        assert ODD in ranks if pairwise else ranks == [ODD], (form, part, caught.value)
        dist.barrier()
        dist.destroy_process_group(group)


def model(width=4):
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, 1))


def ddp(group, hook=None, state=None, **options):
    wrapped = DistributedDataParallel(model(), process_group=group, **options)
    if hook:
        wrapped.register_comm_hook(state or group, hook)
    return wrapped


def fsdp(group, width=4):
    return fully_shard(model(width), mesh=DeviceMesh.from_group(group, "cpu"))


def own_hook(group, bucket):
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def power_sgd(group):
    state = powerSGD_hook.PowerSGDState(
        group,
        start_powerSGD_iter=0,
        use_error_feedback=False,
        warm_start=False,
        min_compression_rate=0,
    )
    return ddp(group, powerSGD_hook.powerSGD_hook, state)


TRAINERS = {
    "ddp": ddp,
    "unused parameters": partial(ddp, find_unused_parameters=True),
    "static graph": partial(ddp, static_graph=True),
    "PyTorch's hook": partial(ddp, hook=default_hooks.fp16_compress_hook),
    "a hook of one's own": partial(ddp, hook=own_hook),
    "PowerSGD": power_sgd,
    "fsdp2": fsdp,
}


def before_backward(trainer):
    trained = trainer(group := dist.new_group())
    loss = trained(torch.ones(2, 4)).sum()
    return group, lambda: (loss.backward(), trained)  # A model that is dropped reduces nothing.


def check(kind, name, call):
    with pytest.raises(RuntimeError) as caught:
        call()
    if name == "a hook of one's own" and spellings.HAS_BACKEND:  # Its future can only quote.
        assert f"{kind.__name__}: rank" in str(caught.value)
    else:
        assert type(caught.value) is kind and caught.value.ranks == [ODD], (name, caught.value)


def mismatches_in_training(rank, size):
    for name, trainer in TRAINERS.items():
        group, backward = before_backward(trainer)
        strays = partial(make, "all_reduce", group, False)
        check(plait.MismatchError, *(("", strays) if rank == ODD else (name, backward)))
        dist.barrier()

    def steps(trained):
        for _ in range(3):
            trained(torch.ones(2, 4)).sum().backward()

    odd = rank == ODD
    for name, trainer in {
        "buckets": lambda group: ddp(
            group, bucket_cap_mb=1e-6 if odd else 25, find_unused_parameters=True
        ),
        "types": lambda group: ddp(group, default_hooks.fp16_compress_hook if odd else None),
        "shards": lambda group: fsdp(group, 8 if odd else 4),
    }.items():
        check(plait.MismatchError, name, lambda trainer=trainer: steps(trainer(dist.new_group())))
        dist.barrier()


def mismatches_through_torchcomms(rank, size):
    for part in USUAL:
        for async_op in (False, True):
            way, mine = Direct(), USUAL | ({part: OTHER[part]} if rank == ODD else {})
            x, op = torch.ones(mine["n"], dtype=mine["dtype"]), way.op(mine["op"].name)
            with pytest.raises(plait.MismatchError) as caught:
                if work := way.comm.reduce(x, mine["root"], op, async_op):
                    work.wait()
                way.comm.barrier(False)
            assert caught.value.ranks == [ODD]
            dist.barrier()
            way.comm.finalize()


def test_mismatches(on_ranks):
    on_ranks(
        SIZE,
        every_mismatch,
        mismatches_in_training,
        mismatches_through_torchcomms,
        preload=WITH_COMPILER,
    )


def a_killed_rank(rank, size):
    """It dies once, while the first call waits for it. Every call has a group of its own."""
    dist.destroy_process_group()
    if rank == ODD and (child := os.fork()):
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return
    dist.init_process_group("plait", store=dist.FileStore("lost", -1), rank=rank, world_size=size)
    calls = {name: before_backward(trainer)[1] for name, trainer in TRAINERS.items()}
    calls["forward"] = partial(fsdp(dist.new_group()), torch.ones(2, 4))
    calls["a new model"] = partial(ddp, dist.new_group())
    calls["recv"] = partial(dist.recv, torch.ones(1), ODD, dist.new_group())
    calls["a long send"] = partial(dist.send, torch.ones(1 << 20), ODD, dist.new_group())
    calls["Torchcomms"] = partial(Direct().comm.barrier, False)
    other = Direct().comm
    calls["Torchcomms' work"] = lambda: other.barrier(True).wait()

    def then_barrier(form, group, async_op):
        make(form, group, async_op)
        dist.barrier(group)

    for turn, form in enumerate(FORMS):
        calls[form] = partial(then_barrier, form, dist.new_group(), bool(turn % 2))
    pending = dist.new_group()
    dist.barrier()
    if rank == ODD:
        wait_until(lambda: Path("waits 0").exists() and Path("waits 1").exists())
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.barrier(pending, async_op=True)
    future = work.get_future()
    Path(f"waits {rank}").touch()
    for name, call in (calls | {"a pending work": work.wait}).items():
        check(plait.PeerLostError, name, call)
    with pytest.raises(RuntimeError, match=f"PeerLostError: rank {ODD} left"):
        future.wait()


def test_a_killed_rank(on_ranks):
    on_ranks(SIZE, a_killed_rank, preload=WITH_COMPILER)
