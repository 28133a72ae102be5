"""Destroying groups and ending programs, with calls that fail only then."""

import logging
import os
import time
from datetime import timedelta
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing import get_context

import pytest
import torch
import torch.distributed as dist

import plait
from tests.frameworks.pytorch import ranks
from tests.support.shell import wait_until

LONG = 3_000_000  # 12 MB.


def two_roots(rank):
    dist.broadcast(torch.ones(4), rank)


def an_error_that_nobody_waited_for(rank):
    dist.all_reduce(torch.ones(4 + rank), async_op=True)


def the_same_and_destroying(rank):
    an_error_that_nobody_waited_for(rank)
    dist.destroy_process_group()


def an_error_that_was_caught(rank):
    with pytest.raises(plait.MismatchError):
        dist.all_reduce(torch.ones(4 + rank), async_op=True).wait()
    dist.destroy_process_group()


def a_sparse_sum_whose_peer_is_lost(rank):
    if rank:
        dist.recv(torch.ones(1), 0)
        return dist.group.WORLD.abort()
    work = dist.all_reduce(torch.ones(4).to_sparse(), async_op=True)
    dist.send(torch.ones(1), 1)
    wait_until(work.is_completed)
    return work


def the_same_and_catching(rank):
    if work := a_sparse_sum_whose_peer_is_lost(rank):
        with pytest.raises(plait.PeerLostError):
            work.wait()


def a_future_of_a_call_that_is_never_matched(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(4), async_op=True).get_future()
    time.sleep(0.5 * rank)


def a_callback_that_is_still_to_run(rank):
    time.sleep(0.3 * rank)
    first = dist.all_reduce(torch.ones(4), async_op=True).get_future()
    first.then(lambda _: dist.barrier()) if rank == 0 else dist.barrier()


def a_send_in_a_destroyed_group(rank):
    logging.getLogger("plait").addHandler(log := BufferingHandler(10))
    group = dist.new_group()
    if rank == 0:
        dist.isend(torch.ones(LONG), 1, group)
        dist.destroy_process_group(group)
        assert "send(float32[3000000], to rank 1, tag 0)" in log.buffer[0].getMessage()
    dist.barrier()
    dist.destroy_process_group()


def polling_a_stuck_rank(rank):
    groups = [dist.new_group(timeout=timedelta(seconds=60)) for _ in range(2)]
    if rank == 0:
        for group in groups:
            group.set_timeout(timedelta(seconds=0.3))
        work, other = (dist.irecv(torch.ones(1), 1, group) for group in groups)
        future = other.get_future()
        wait_until(lambda: work.is_completed() and future.done(), 20)
        assert isinstance(work.exception(), plait.StallError)
        with pytest.raises(RuntimeError, match="StallError"):
            future.wait()
    dist.barrier()


# With whether the job fails.
CASES = {
    two_roots: True,
    an_error_that_nobody_waited_for: True,
    the_same_and_destroying: True,
    an_error_that_was_caught: False,
    a_sparse_sum_whose_peer_is_lost: True,
    the_same_and_catching: False,
    a_future_of_a_call_that_is_never_matched: True,
    a_callback_that_is_still_to_run: False,
    a_send_in_a_destroyed_group: True,
    polling_a_stuck_rank: False,
}


def worker(case, rank):
    dist.init_process_group(
        "plait", store=dist.FileStore(case.__name__, 2), rank=rank, world_size=2
    )
    try:
        case(rank)
    except BaseException:
        logging.exception(case.__name__)
        os._exit(2)


def run_all(_):
    """Each case's ranks are children of `multiprocessing`, whose exit statuses it tests."""
    for case, fails in CASES.items():
        fork = partial(get_context("fork").Process, target=worker)
        workers = [fork(args=(case, rank)) for rank in range(2)]
        try:
            for each in workers:
                each.start()
            wait_until(lambda workers=workers: not any(each.is_alive() for each in workers))
        finally:
            for each in workers:
                each.kill()
        statuses = [each.exitcode for each in workers]
        assert max(statuses) == fails and min(statuses) >= 0, (case.__name__, statuses)


def test_the_status_says_whether_a_call_failed_unseen(tmp_path):
    ranks.run(tmp_path, 1, run_all)


def test_collectives_work_in_finalisers(shell):
    script = shell.script("""
        import weakref

        def report(when):
            dist.all_reduce(x := torch.ones(1), async_op=True).wait()
            print(when, x.item(), flush=True)

        def finalize():
            dist.all_gather_object(ranks := [None] * 2, rank)
            report(f"finalizer {ranks}")

        class Global:
            def __del__(self):
                report("global")
                parts = [torch.zeros(1 << 22), torch.zeros(1 << 22)]
                dist.all_gather(parts, own)
                print("first call", int(parts[1].min()), flush=True)

        last = Global()
        weakref.finalize(os, finalize)

        import torch, torch.distributed as dist
        dist.init_process_group("plait")
        own = torch.full((1 << 22,), float(rank))  # It imports, which a finaliser cannot.
    """)
    done = shell.run("run", "-n", 2, script)
    said = done.stdout.decode()
    lines = ["finalizer [0, 1] 2.0", "global 2.0", "first call 1"]
    assert done.returncode == 0 and list(map(said.count, lines)) == [2] * 3, done.stderr.decode()
