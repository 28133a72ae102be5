"""Threads, children and freed tensors under `torch.distributed`."""

import os
import signal
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import plait
from plait.integrations.torch import threads
from tests.frameworks.pytorch.spellings import premul_sum
from tests.frameworks.pytorch.tensors import total
from tests.multiprocess.calls.test_concurrency import holdings
from tests.multiprocess.lifetime.test_freeing import BYTES, MOVED
from tests.support.patching import patch
from tests.support.shell import wait_until


def storage_freed_in_flight(rank, size):
    x, parts = torch.ones(BYTES // 4), [torch.empty(BYTES // 4) for _ in range(size)]
    if rank:
        dist.recv(torch.empty(0), 0)
    works = [dist.all_gather(parts, x, async_op=True), dist.all_reduce(x, async_op=True)]
    if rank == 0:
        for tensor in (x, *parts):
            tensor.set_()
        dist.send(torch.empty(0), 1)
    for work in works:
        with nullcontext() if rank else pytest.raises(plait.PlaitError, match=MOVED):
            work.wait()
    assert rank == 0 or (x.eq(size).all() and all(part.eq(1).all() for part in parts))


def new_storage_fails_every_kind_of_wait(rank, size):
    if rank:
        dist.recv(torch.empty(0), 0)
    x, moved, kept = torch.ones(3), torch.ones(3), torch.ones(3)
    work = dist.all_reduce(x, async_op=True)
    functional = torch.ops._c10d_functional.all_reduce(kept, "sum", dist.group.WORLD.group_name)
    if rank:
        dist.all_reduce_coalesced([moved, kept])
        return torch.ops._c10d_functional.wait_tensor(functional)
    future, batch = work.get_future(), dist.group.WORLD.allreduce_coalesced([moved, kept])
    x.data, moved.data = torch.zeros(2, 3)
    alias = functional.view(-1)  # PyTorch finds a functional call by its storage.
    functional.set_()
    dist.send(torch.empty(0), 1)
    with pytest.raises(plait.PlaitError, match=MOVED):
        batch.wait()
    assert kept.eq(size).all()
    for waiting in (
        *(future.wait, work.wait, work.result),
        lambda: torch.ops._c10d_functional.wait_tensor(alias),
    ):
        with pytest.raises(RuntimeError, match=MOVED):
            waiting()
    assert work.is_completed() and isinstance(work.exception(), plait.PlaitError)


def a_complex_tensor_is_watched_behind_its_view(rank, size):
    x = torch.ones(3, dtype=torch.complex64)
    sent = dist.isend(x.clone(), 1 - rank)
    for start in (lambda: dist.all_reduce(x, async_op=True), lambda: dist.irecv(x, 1 - rank)):
        work = start()
        x.data = x.clone()
        with pytest.raises(plait.PlaitError, match=MOVED):
            work.wait()
    sent.wait()


def a_scaled_sum_follows_the_calls_that_write_its_input(rank, size):
    x, other = torch.ones(3), torch.ones(3)
    if rank:
        dist.recv(torch.empty(0), 0)
        time.sleep(0.1)
    dist.all_reduce(x, async_op=True)
    dist.all_reduce(other, premul_sum(0.5), async_op=True)  # It waits for no other tensor's call.
    if rank == 0:
        dist.send(torch.empty(0), 1)
    dist.all_reduce(x, premul_sum(0.5))
    assert x.eq(size**2 / 2).all()


def a_sparse_sum_follows_the_last_of_its_tensor(rank, size):
    x = torch.ones(3).to_sparse()
    time.sleep(0.1 * rank)
    first = dist.all_reduce(x, async_op=True)
    dist.all_reduce(x)
    first.wait()
    assert x.to_dense().eq(size**2).all()


def two_threads_at_once(rank, size):
    group = dist.new_group()
    if rank == 0:
        with ThreadPoolExecutor(2) as pool:
            done, _ = wait([pool.submit(total, 1, group) for _ in range(2)], 60, FIRST_COMPLETED)
            group.abort()
        with pytest.raises(plait.PlaitError, match="another thread is in a collective"):
            done.pop().result()
    dist.barrier()


def nothing_outlives_a_group(rank, size):
    def futures_threads():
        return [thread for thread in threading.enumerate() if thread.name == "plait-future"]

    patch(threads, "_IDLE_SECONDS", 600)  # Or the thread would end by itself.
    for end in (dist.destroy_process_group, dist.distributed_c10d._abort_process_group):
        before, group = holdings(), dist.new_group()
        if rank:
            dist.recv(torch.empty(0), 0)
        future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        if rank == 0:
            assert futures_threads()
            dist.send(torch.empty(0), 1)
        future.wait()
        dist.barrier()
        end(group)
        wait_until(lambda: not futures_threads())
        assert holdings()[0] == before[0]


def killed_with_loaders(rank, size):
    dist.destroy_process_group()
    if rank == 1 and (child := os.fork()):
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        try:
            wait_until(Path("noticed").exists)
        finally:
            for worker in Path("workers").read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(worker), signal.SIGKILL)
        return
    dist.init_process_group("plait", store=dist.FileStore("lost", -1), rank=rank, world_size=size)
    dist.barrier(async_op=True).wait()
    if rank == 1:
        loader = iter(DataLoader(range(99), num_workers=2, multiprocessing_context="fork"))
        Path("workers").write_text(" ".join(str(worker.pid) for worker in loader._workers))
        next(loader), next(loader)  # One from each.
        for worker in loader._workers:  # Or they would soon miss their parent, and end.
            os.kill(worker.pid, signal.SIGSTOP)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(plait.PeerLostError) as caught:
        total(1)
    assert caught.value.ranks == [1]
    Path("noticed").touch()


def test_hygiene(on_ranks):
    on_ranks(
        2,
        *(nothing_outlives_a_group, storage_freed_in_flight, two_threads_at_once),
        *(new_storage_fails_every_kind_of_wait, a_sparse_sum_follows_the_last_of_its_tensor),
        a_complex_tensor_is_watched_behind_its_view,
        a_scaled_sum_follows_the_calls_that_write_its_input,
        killed_with_loaders,
    )
