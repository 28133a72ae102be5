"""Asynchronous calls: overlap, polling, futures, and what PyTorch's tools see of them."""

import textwrap
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import plait
from tests.frameworks.pytorch import spellings
from tests.frameworks.pytorch.tensors import everyone, total, values
from tests.support.shell import wait_until

LONG = 1_000_003


def calls(rank, size):
    """Each kind of call, the tensor that it writes on rank 0, and what that must then hold."""
    mine, both = values(rank, LONG), everyone(size, LONG)
    x, y, z, received = mine.clone(), mine.clone(), torch.zeros(LONG), torch.zeros(LONG)
    joined, stacked, swapped = (torch.zeros(size, LONG) for _ in range(3))
    thin = mine[:50].to_sparse()
    return [
        (dist.all_reduce(x, async_op=True), x, both.sum(0)),
        (dist.all_reduce(thin, async_op=True), thin, both.sum(0)[:50]),
        (dist.broadcast(y, 1, async_op=True), y, both[1]),
        (dist.all_gather(list(joined), mine, async_op=True), joined, both),
        (spellings.all_gather_single(stacked, mine, async_op=True), stacked, both),
        (dist.reduce_scatter(z, [mine, mine], async_op=True), z, both.sum(0)),
        (dist.all_to_all(list(swapped), [mine, mine], async_op=True), swapped, both),
        (dist.isend(mine, 0) if rank else dist.irecv(received), received, both[1]),
    ]


def calls_end_with_nobody_waiting(rank, size):
    """Rank 1 starts only after rank 0 has issued everything, and rank 0 then only watches files."""
    if rank == 1:
        wait_until(Path("issued").exists)
        for work, _, _ in calls(rank, size):
            work.wait()
        return Path("finished").touch()
    started = calls(rank, size)
    futures = [work.get_future() for work, _, _ in started[::2]]
    assert not any(work.is_completed() for work, _, _ in started)
    assert not any(future.done() for future in futures)
    Path("issued").touch()
    wait_until(Path("finished").exists)
    wait_until(lambda: all(work.is_completed() for work, _, _ in started))
    wait_until(lambda: all(future.done() for future in futures))
    for work, tensor, expected in started:
        assert tensor.to_dense().equal(expected) and work.is_success() and not work.exception()
    assert futures[0].value()[0] is started[0][1]
    assert started[-1][0]._source_rank() == 1


def dropped_handles(rank, size):
    parts = [torch.zeros(LONG) for _ in range(size)]
    dist.all_gather(parts, values(rank, LONG), async_op=True)
    dist.barrier()
    assert torch.stack(parts).equal(everyone(size, LONG))
    for _ in range(20):
        dist.all_reduce(x := values(rank, 9).to_sparse(), async_op=True)
        dist.barrier()
        assert x.to_dense().equal(everyone(size, 9).sum(0))
    group = dist.new_group()
    dist.all_reduce(x := values(rank, 9999).to_sparse(), group=group, async_op=True)
    dist.destroy_process_group(group)
    assert x.to_dense().equal(everyone(size, 9999).sum(0))


def a_batch_left_open_keeps_no_tensors(rank, size):
    with pytest.raises(KeyError), dist._coalescing_manager(device=torch.device("cpu")):
        raise KeyError
    dist.broadcast(x := torch.ones(1), 0, async_op=True).wait()
    dist.barrier(async_op=True).wait()
    alive = weakref.ref(x)
    del x
    assert alive() is None


def callbacks_may_block(rank, size):
    """On a later future, and on a collective of their own."""
    if rank == 1:
        time.sleep(0.2)
    first, second = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))

    def add_again(future):
        x = future.value()[0] + second.wait()[0]
        return dist.all_reduce(x, async_op=True).get_future().wait()[0].item()

    assert first.then(add_again).wait() == 2 * size * size


def futures_in_any_order(rank, size):
    """A future that cannot complete yet holds up neither an earlier call's nor a message's."""
    x, y, z = (torch.ones(1) for _ in range(3))
    if rank == 1:
        time.sleep(0.2)
        dist.all_reduce(x)
        dist.send(z, 0)
        dist.recv(z, 0)
        return dist.all_reduce(y)
    first, second = dist.all_reduce(x, async_op=True), dist.all_reduce(y, async_op=True)
    last = second.get_future()
    torch.futures.wait_all([first.get_future(), dist.irecv(z, 1).get_future()])
    dist.send(z, 1)
    assert last.wait()[0].item() == size


def many_futures(rank, size):
    if rank == 1:
        time.sleep(0.5)
    tensors = [torch.full((3,), i) for i in range(500)]
    torch.futures.wait_all([dist.all_reduce(x, async_op=True).get_future() for x in tensors])
    assert all(x.tolist() == [i * size] * 3 for i, x in enumerate(tensors))


def test_overlap(on_ranks):
    on_ranks(
        2,
        *(calls_end_with_nobody_waiting, dropped_handles),
        *(callbacks_may_block, futures_in_any_order, many_futures),
        a_batch_left_open_keeps_no_tensors,
    )


def errors_reach_every_handle(rank, size):
    work = dist.all_reduce(torch.ones(4 + rank), group=dist.new_group(), async_op=True)
    future = work.get_future()
    chained = future.then(lambda done: done.value())
    for wait in (future.wait, future.value, chained.wait, lambda: torch.futures.wait_all([future])):
        with pytest.raises(RuntimeError, match="MismatchError: ranks disagree"):
            wait()
    assert work.is_completed() and not work.is_success()
    assert isinstance(work.exception(), plait.MismatchError)
    for _ in range(2):
        with pytest.raises(plait.MismatchError):
            work.wait()


def a_wait_may_time_out_and_be_repeated(rank, size):
    x = torch.ones(1)
    if rank == 1:
        wait_until(Path("timed-out").exists)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        with pytest.raises(plait.StallError, match="rank 1"):
            work.wait(timedelta(seconds=0.2))
        Path("timed-out").touch()
    assert work.wait() and x.item() == size


def test_errors(on_ranks):
    on_ranks(2, errors_reach_every_handle, a_wait_may_time_out_and_be_repeated)


def the_profiler_sees_calls(rank, size):
    x = torch.ones(3, 4)
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(x)
        spellings.all_gather_single(torch.ones(size, 12), x, async_op=True).wait()
        dist.send(x, 0) if rank else dist.recv(x, 1)
    events = [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("plait:")]
    assert events == [
        ("plait:all_reduce", [[3, 4]]),
        ("plait:all_gather_single", [[size, 12], [3, 4]]),
        ("plait:wait", []),
        ("plait:send" if rank else "plait:recv", [[3, 4]]),
        ("plait:wait", []),
    ]


def comm_debug_mode_counts_as_for_gloo(rank, size):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.tensor.debug import CommDebugMode

    counts = []
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        with CommDebugMode() as mode:
            total(1, group)
            spellings.all_gather_single(torch.ones(size), torch.ones(1), group)
            functional.all_reduce(torch.ones(1), "sum", group).wait()
        counts.append(dict(mode.get_comm_counts()))
    assert counts[0] == counts[1] and sum(counts[0].values()) == 3


def fake_tensors_pass_and_no_trace_drops_a_call(rank, size):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def summed(x):
        dist.all_reduce(x)
        return x + 1

    with FakeTensorMode():
        assert summed(torch.ones(3 + rank)).shape == (3 + rank,)

    class Spread(torch.nn.Module):
        def forward(self, x):
            dist.broadcast(y := x + rank, 1)
            return y

    def export(x):
        return torch.export.export(Spread(), (x,)).module()

    if spellings.HAS_BACKEND:
        assert make_fx(summed)(torch.ones(3))(torch.ones(3)).tolist() == [size + 1] * 3
        assert export(torch.ones(3))(torch.ones(3)).tolist() == [2] * 3
    else:
        for trace in (make_fx(summed), lambda x: torch.jit.trace(summed, x), export):
            with pytest.raises(NotImplementedError, match="a trace would leave out"):
                trace(torch.ones(3))
    assert total(1) == size


def test_tools(on_ranks):
    on_ranks(
        2,
        *(the_profiler_sees_calls, comm_debug_mode_counts_as_for_gloo),
        fake_tensors_pass_and_no_trace_drops_a_call,
    )


def test_a_program_may_end_with_futures_pending(shell):
    script = shell.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("plait")
        x = torch.full((1_000_000,), 1.0 + rank)
        if rank == 0:
            never = dist.irecv(torch.ones(1), 1, tag=5).get_future()
            dist.isend(x, 1).get_future()
        else:
            time.sleep(0.5)
            dist.recv(x, 0)
            print(x.min().item(), x.max().item())
    """)
    done = shell.run("run", "-n", 2, script)
    assert done.returncode == 0 and b"1.0 1.0" in done.stdout, done.stderr.decode()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_groups_outlast_the_threads_and_exit_handlers_of_a_worker(shell, python, method):
    (shell.folder / "workers.py").write_text(
        textwrap.dedent(f"""
        import atexit, threading, time, torch, torch.distributed as dist

        def report(when):
            time.sleep(0.3)
            dist.all_reduce(x := torch.ones(1))
            print(when, x.item(), flush=True)

        def worker(rank):
            atexit.register(report, "handler") if {method!r} == "spawn" else None
            dist.init_process_group("plait", store=dist.FileStore("s", 2), rank=rank, world_size=2)
            threading.Thread(target=report, args=["thread"]).start()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(worker, nprocs=2, start_method={method!r})
        """)
    )
    said = python("workers.py").stdout.decode()
    assert (said.count("thread 2.0"), said.count("handler 2.0")) == (2, 2 * (method == "spawn"))
