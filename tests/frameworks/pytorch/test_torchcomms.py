"""The Torchcomms backend: its adapter as Torchcomms calls it, and the package if it is there."""

import os
from datetime import timedelta
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import plait
from plait.integrations.torchcomms.adapter import Adapter
from tests.frameworks.pytorch.tensors import everyone, values

CPU = torch.device("cpu")


def options(store=None, seconds=60, **hints):
    return SimpleNamespace(store=store, timeout=timedelta(seconds=seconds), hints=hints)


class Direct:
    """The two ways in share these checks, and differ in how they name things."""

    def __init__(self):
        self.comm = Adapter()
        self.comm.init(CPU, "tp", options(dist.FileStore("comms", -1)))

    def op(self, name):
        return SimpleNamespace(type=SimpleNamespace(name=name))

    def split(self, ranks):
        return self.comm.split(ranks, "part", options())

    def backend(self):
        return self.comm

    def name_of(self, comm):
        return comm.get_backend_name(), comm.get_comm_name()


class Package:
    def __init__(self):
        import torchcomms

        self.package = torchcomms
        self.comm = torchcomms.new_comm("plait", CPU, name="tp")

    def op(self, name):
        op = getattr(self.package.ReduceOp, name)
        return op(2.0) if name == "PREMUL_SUM" else op

    def split(self, ranks):
        return self.comm.split(ranks, "part")

    def backend(self):
        return self.comm.get_backend_impl()

    def name_of(self, comm):
        return comm.get_backend(), comm.get_name()


def check_operations(way, rank, size, async_op):
    comm, add, both = way.comm, way.op("SUM"), everyone(size, size, 5)

    def after(method, out, *arguments):
        if work := method(out, *arguments, async_op):
            work.wait()
        return torch.cat([part.flatten() for part in out]) if isinstance(out, list) else out

    def blank(*lengths):
        return [torch.zeros(length) for length in lengths]

    mine = both[rank]
    assert after(comm.all_reduce, mine.clone(), way.op("PRODUCT")).equal(both.prod(0))
    assert after(comm.all_reduce, mine.clone(), way.op("AVG")).allclose(both.mean(0))
    assert after(comm.reduce, mine.clone(), 1, add).equal(both.sum(0) if rank == 1 else mine)
    assert after(comm.broadcast, mine.clone(), 1).equal(both[1])
    assert after(comm.all_gather, blank(*[5] * size), mine[0]).equal(both[:, 0].flatten())
    assert after(comm.all_gather_single, torch.zeros_like(both), mine).equal(both)
    assert after(comm.reduce_scatter, torch.zeros(5), list(mine), add).equal(both.sum(0)[rank])
    assert after(comm.reduce_scatter_single, torch.zeros(5), mine, add).equal(both.sum(0)[rank])
    assert after(comm.all_to_all_single, torch.zeros(size, 5), mine).equal(both[:, rank])
    assert after(comm.scatter, torch.zeros(5), list(mine) * (rank == 1), 1).equal(both[1, rank])
    gathered = after(comm.gather, blank(*[5] * size), mine[0], 1)
    assert rank != 1 or gathered.equal(both[:, 0].flatten())

    uneven = [mine[peer, :peer] for peer in range(size)]
    joined = torch.cat([both[peer, peer, :peer] for peer in range(size)])
    assert after(comm.all_gather_v, blank(*range(size)), uneven[rank]).equal(joined)
    share = both[:, rank, :rank]
    assert after(comm.reduce_scatter_v, torch.zeros(rank), uneven, add).equal(share.sum(0))
    assert after(comm.all_to_all, blank(*[rank] * size), uneven).equal(share.flatten())
    splits = ([rank] * size, list(range(size)))
    out = torch.zeros(rank * size)
    assert after(comm.all_to_all_v_single, out, torch.cat(uneven), *splits).equal(share.flatten())

    sending = comm.send(mine, (rank + 1) % size, True)
    assert after(comm.recv, torch.zeros(size, 5), (rank - 1) % size).equal(both[rank - 1])
    sending.wait()
    comm.barrier(True).wait()


def check_routing(way, rank, size):
    backend, xs = way.backend(), torch.randn(size, 4, 64, generator=torch.manual_seed(0))
    x, back = xs[rank], torch.zeros(4, 64)
    out, received = torch.zeros(size, 2, 64), torch.zeros(size, dtype=torch.int32)
    counts, indices = torch.full((size,), -1), torch.full((3,), 99)
    there = {"out": out, "recv_counts": received, "indices": indices}
    home = {"out": back, "recv_counts": counts, "indices": indices}

    if rank == 0:
        counts[:], indices[:] = torch.tensor([1, 0, 2]), torch.tensor([3, 0, 2])
        for peer in range(1, size):  # It has made all its calls before the first can end.
            way.comm.recv(torch.zeros(1), peer, False)
    works = [
        way.comm.broadcast(counts, 0, True),
        way.comm.broadcast(indices, 0, True),
        backend.all_to_all_dynamic(x, counts, **there, async_op=True),
        backend.all_to_all_combine(out, received, **home, async_op=True),
    ]
    if rank != 0:
        assert counts[0] == -1
        way.comm.send(torch.zeros(1), 0, False)
    for work in works:
        work.wait()
    rows = xs[:, [[3], [], [0, 2]][rank]]
    assert received.tolist() == [rows.shape[1]] * size and out[:, : rows.shape[1]].equal(rows)
    assert back.equal(x * torch.tensor([[1], [0], [1], [1]]))

    assert backend.all_to_all_dynamic(x, counts, **there, precision="bf16") is None
    quantized = rows.bfloat16().float()
    quantized[rank] = rows[rank]
    assert out[:, : rows.shape[1]].equal(quantized)
    out[:, : rows.shape[1]] = rows
    assert backend.all_to_all_combine(out, received, **home, precision="bf16") is None
    assert back[3].equal(x[3].bfloat16().float() if rank else x[3])

    counts[1] = 3 * (rank == 1)
    with pytest.raises(plait.RoutingError, match="capacity") as caught:
        backend.all_to_all_dynamic(x, counts, **there, async_op=True).wait()
    assert caught.value.ranks == [1]
    with pytest.raises(ValueError, match=r"needs \(3, capacity, 64\)"):
        backend.all_to_all_dynamic(x, counts, out=out.flatten(), recv_counts=received)


def check_all(way, rank, size):
    comm = way.comm
    assert (comm.get_rank(), comm.get_size(), way.name_of(comm)) == (rank, size, ("plait", "tp"))
    for async_op in (False, True):
        check_operations(way, rank, size, async_op)
    check_routing(way, rank, size)

    part = way.split([2, 0] if rank != 1 else [])
    if rank == 1:
        assert part is None
    else:
        assert (part.get_rank(), way.name_of(part)) == (int(rank == 0), ("plait", "part"))
        part.all_reduce(x := torch.tensor([rank + 1]), way.op("SUM"), False)
        assert x.item() == 4
        part.finalize()

    with pytest.raises(NotImplementedError, match="factor of PREMUL_SUM"):
        comm.all_reduce(torch.ones(1), way.op("PREMUL_SUM"), False)
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(torch.ones(1 + rank), way.op("SUM"), True).wait()
    comm.finalize()


def directly(rank, size):
    check_all(Direct(), rank, size)


def lists_that_disagree(rank, size):
    with pytest.raises(ValueError, match="gave that list"):
        Direct().split([rank, (rank + 1) % size])


def the_timeout_applies(rank, size):
    comm = Direct().comm
    if rank == 0:
        comm.set_timeout(timedelta(seconds=0.2))
        with pytest.raises(plait.StallError, match="ranks 1-2"):
            comm.barrier(False)
    dist.barrier()


def under_torch_distributed_collectives_block(rank, size):
    os.environ |= {"TORCHCOMM_RANK": str(size - 1 - rank), "TORCHCOMM_SIZE": str(size)}
    comm = Adapter()
    comm.init(CPU, "0", options(dist.FileStore("comms", -1), persistent_store="true"))
    assert comm.broadcast(x := values(rank, 3), 0, True) is None and x.equal(values(size - 1, 3))
    out, ones = torch.zeros(size, 1), torch.ones(size, dtype=torch.int64)
    work = comm.all_to_all_dynamic(
        torch.ones(size), ones, out=out, recv_counts=ones.clone(), async_op=True
    )
    assert work is None and out.all()


def test_the_adapter(on_ranks):
    on_ranks(
        3,
        *(directly, lists_that_disagree, the_timeout_applies),
        under_torch_distributed_collectives_block,
    )


def test_start_ups_that_cannot_work_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="and not xpu"):
        Adapter().init(torch.device("xpu"), "tp", options())
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(ValueError, match="set RANK and WORLD_SIZE"):
        Adapter().init(CPU, "tp", options(dist.HashStore()))


def test_the_entry_point_names_a_module():
    (entry,) = metadata.entry_points(group="torchcomms.backends", name="plait")
    assert find_spec(entry.module) and not entry.attr


needs_package = pytest.mark.skipif(
    not find_spec("torchcomms"), reason="Torchcomms is not installed"
)


@needs_package
def test_the_package(shell, torchrun):
    source = """
        from tests.frameworks.pytorch.test_torchcomms import Package, check_all
        check_all(Package(), rank, 3)
    """
    torchrun(3, shell.script(source))


@needs_package
def test_ddp_over_the_package(shell, torchrun):
    source = """
        import torch, torch.distributed as dist
        from tests.frameworks.pytorch.tensors import total
        from tests.frameworks.training.model import assert_trained, make_model, train
        dist.init_process_group("plait")
        wrapper = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert wrapper.get_comm().get_backend() == "plait"
        assert total(1, dist.new_group([0, 1])) == 2
        assert_trained(train(torch.nn.parallel.DistributedDataParallel(make_model()), rank, 2))
        dist.destroy_process_group()
    """
    torchrun(2, shell.script(source), env={"TORCH_DISTRIBUTED_USE_TORCHCOMMS": "1"})


@needs_package
def test_ddp_over_a_mesh_of_the_package(shell, torchrun):
    source = """
        import torch, torchcomms.device_mesh
        from tests.frameworks.training.model import assert_trained, make_model, train
        comm = torchcomms.new_comm("plait", torch.device("cpu"), name="dp")
        group = torchcomms.device_mesh.init_device_mesh((comm,), ("dp",)).get_group()
        model = torch.nn.parallel.DistributedDataParallel(make_model(), process_group=group)
        assert_trained(train(model, rank, 2))
        comm.finalize()
    """
    torchrun(2, shell.script(source))
