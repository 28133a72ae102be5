"""What only hardware shows: streams, graphs, other libraries' arrays, and many calls in a row."""

import gc

import numpy as np
import pytest
import torch

import plait
from plait.gpu import layout
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor

pytestmark = ranks.needs_gpu

LONG = 600_000_000  # Cycles: about a third of a second.


def streams(comm):
    x = comm.all_reduce(torch.zeros(1000, device="cuda")).fill_(0)
    assert not (x + x == 5).all()  # Loading these kernels waits for the GPU.
    for first, second in [(torch.cuda.Stream(), torch.cuda.Stream()) for _ in range(2)]:
        y, total = torch.ones(2, 1000, device="cuda")  # Allocating later might make the host wait.
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            torch.cuda._sleep(LONG * (1 + comm.rank))
            comm.all_reduce(x.fill_(comm.rank + 1))
            assert not first.query(), "the host has waited"
        with torch.cuda.stream(second):
            work = comm.all_reduce(y, async_op=True)
            assert not work.done()
            with pytest.raises(plait.StallError):
                work.wait(0.01)
            torch.add(work.wait(), x, out=total)
            assert not second.query(), "the host has waited"
            assert (total == 5).all()


def test_calls_are_in_stream_order():
    ranks.run(2, streams)


def graphs(comm):
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(300_000, device="cuda")
    with pytest.raises(plait.PlaitError, match="before the capture"), torch.cuda.graph(graph):
        comm.all_reduce(x.fill_(0))
    comm.all_reduce(x)
    counts, heard = tensor([0, 0]), tensor([0, 0])
    rows, routed = torch.zeros(6, 4, device="cuda"), torch.zeros(2, 3, 4, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        comm.all_reduce(x[:100])
        gathered = comm.all_gather(x * 2, async_op=True).wait()
        comm.all_to_all_dynamic(rows, counts, out=routed, recv_counts=heard)
    for turn in range(12):
        x.fill_(turn + comm.rank)
        rows.fill_(turn)
        counts.copy_(tensor([(turn + comm.rank) % 4, turn % 3]))
        graph.replay()
        assert array(comm.all_reduce(tensor([turn]))) == 2 * turn
        expected = torch.tensor([2.0 * turn, 2.0 * turn + 2])[:, None].repeat(1, len(x))
        expected[:, :100] = 4 * turn + 2
        assert torch.equal(gathered.cpu(), expected.flatten())
        wanted = [turn % 3] * 2 if comm.rank else [turn % 4, (turn + 1) % 4]
        assert array(heard).tolist() == wanted
        assert all((routed[peer, :count] == turn).all() for peer, count in enumerate(wanted))
    if comm.rank == 0:
        graph.replay()
    with pytest.raises(plait.MismatchError):
        comm.all_reduce(x[:100])
        comm.synchronize()


def test_a_graph_is_replayed():
    ranks.run(2, graphs)


def in_a_row(comm):
    """Fresh values in every call, and no pause between calls, so that a stale slot would show."""
    rng, wrong = np.random.default_rng(0), torch.zeros((), device="cuda", dtype=torch.int64)
    for turn in range(300):
        base = torch.arange(int(2 ** rng.uniform(0, 22)), device="cuda", dtype=torch.int32) + turn
        total = comm.all_reduce(
            base * (comm.rank + 1), algorithm=["two_shot", "one_shot"][turn % 2]
        )
        wrong += (total != base * (comm.size * (comm.size + 1) // 2)).sum()
    assert wrong.item() == 0


def test_many_calls_in_a_row():
    ranks.run(3, in_a_row)


def cupy_arrays(comm):
    import cupy

    with cupy.cuda.Device(torch.cuda.current_device()):
        x = cupy.arange(6, dtype=cupy.float32)
        assert comm.all_reduce(x) is x and x.tolist() == [0, 2, 4, 6, 8, 10]
        with pytest.raises(ValueError, match="cannot run backwards"):
            comm.all_reduce(x[::-1])
        gathered = comm.all_gather(x[::2])
        assert isinstance(gathered, cupy.ndarray) and gathered.tolist() == [0, 4, 8] * 2


def jax_arrays(comm):
    import jax

    x = jax.device_put(np.arange(3, dtype=np.float32), jax.devices()[torch.cuda.current_device()])
    gathered = comm.all_gather(x)
    assert isinstance(gathered, jax.Array) and gathered.tolist() == [0, 1, 2] * 2
    assert comm.all_reduce(x, out=torch.empty(3, device="cuda")).tolist() == [0, 2, 4]
    with pytest.raises(TypeError, match="read-only"):
        comm.all_reduce(x)


@pytest.mark.parametrize(("package", "check"), [("cupy", cupy_arrays), ("jax_plugins", jax_arrays)])
def test_arrays_of_other_libraries(package, check):
    pytest.importorskip(package)
    ranks.run(2, check, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def churn(comm):
    used = []
    for turn in range(6):
        child = comm.split(0)
        assert array(child.all_reduce(tensor([1]))) == 2
        child.close() if turn % 2 else None
        del child
        gc.collect()
        comm.barrier()
        used.append(torch.cuda.memory_allocated())
    assert max(used) < 2.5 * layout.memory_bytes(2), used  # A peer may still hold the one before.


def test_a_communicator_gives_its_memory_back():
    ranks.run(2, churn)
