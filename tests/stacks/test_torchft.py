"""`plait.torchft`'s process group, with no Manager."""

import gc
import os
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torchft.checkpointing.pg_transport import PGTransport
from torchft.process_group import ErrorSwallowingProcessGroupWrapper

import plait
from plait.torchft import ProcessGroupPlait
from tests.stacks import replicas
from tests.stacks.replicas import TIMEOUT, configure, die
from tests.stacks.training import LOCAL_AND_QUIET
from tests.support import job
from tests.support.shell import ROOT, wait_until
from tests.unit.packaging.test_names import missing_names

SUM = dist.ReduceOp.SUM
on_both_transports = pytest.mark.parametrize("env", [job.SHM, job.TCP], ids=["shm", "tcp"])


def joined(rank, size):
    return configure(ProcessGroupPlait(TIMEOUT), rank, size)


def total(group, value, length=1):
    x = torch.full((length,), float(value))
    group.allreduce([x], SUM).wait()
    return x[-1].item()


def every_call(rank):
    group, x = joined(rank, 2), torch.tensor([1.0, 2.0]) + 10 * rank
    results = {}

    def make(name, out, *arguments):
        getattr(group, name)(*arguments).get_future().wait()
        results[name] = out.tolist()

    gather, scatter = c10d.AllgatherOptions(), c10d.ReduceScatterOptions()
    make("allreduce", out := x.clone(), [out], c10d.AllreduceOptions())
    make("allreduce_coalesced", out := x.clone(), [out], c10d.AllreduceCoalescedOptions())
    make("allgather", out := torch.empty(2, 2), [list(out)], [x], gather)
    make("allgather_into_tensor_coalesced", out := torch.empty(4), [out], [x], gather)
    make("alltoall_base", out := torch.empty(2), out, x, [1, 1], [1, 1], c10d.AllToAllOptions())
    make("broadcast_one", out := x.clone(), out, 1)
    make("reduce_scatter", out := torch.empty(1), [out], [list(x.split(1))], scatter)
    make("reduce_scatter_tensor_coalesced", out := torch.empty(1), [out], [x], scatter)
    group.barrier(c10d.BarrierOptions()).wait()
    dist.all_reduce(out := x.clone(), group=group)
    results["blocking"] = out.tolist()
    assert (group.size(), group.errored()) == (2, None)
    return results


def test_every_call_of_torchfts_groups(cluster):
    for rank, results in enumerate(replicas.run(cluster, 2, every_call)):
        assert results == {
            "allreduce": [12, 14],
            "allreduce_coalesced": [12, 14],
            "allgather": [[1, 2], [11, 12]],
            "allgather_into_tensor_coalesced": [1, 2, 11, 12],
            "alltoall_base": [1 + rank, 11 + rank],
            "broadcast_one": [11, 12],
            "reduce_scatter": [12 + 2 * rank],
            "reduce_scatter_tensor_coalesced": [12 + 2 * rank],
            "blocking": [12, 14],
        }


def registered(rank):
    from torch.distributed._functional_collectives import all_reduce

    dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
    group = joined(rank, 2)
    group.register("replicas")
    result = all_reduce(torch.tensor([rank + 1.0]), "sum", group).tolist()
    group.unregister()
    return result


def test_a_registered_group_serves_functional_collectives(cluster):
    assert replicas.run(cluster, 2, registered) == [[3], [3]]


MEMBERSHIPS = [[0, 1, 2], [2, 0], [1], [3, 2, 1, 0], [1, 3]]


def come_and_go(rank):
    group, sums = ProcessGroupPlait(TIMEOUT), []
    for number, members in enumerate(MEMBERSHIPS):
        if rank in members:
            configure(group, members.index(rank), len(members), f"quorum{number}")
            sums.append((group.size(), total(group, 10**rank), group.errored()))
    group.shutdown()
    return sums


@on_both_transports
def test_fewer_replicas_and_more(cluster, env):
    for rank, sums in enumerate(replicas.run(cluster, 4, come_and_go, env=env)):
        assert sums == [(len(m), sum(10**r for r in m), None) for m in MEMBERSHIPS if rank in m]


def finish_late(rank, has_left):
    """Rank 2 has done its part, as one of two that get a checkpoint may have."""
    group, x = joined(rank, 3), torch.tensor([7.0 * rank])
    if rank == 2:
        configure(group, 0, 1, "alone")
        return has_left.set()
    if rank == 1:
        assert has_left.wait(30)
        time.sleep(0.5)  # For the news of its leaving to come first.
    (group.send if rank else group.recv)([x], 1 - rank, 0).wait()
    return x.item()


@on_both_transports
def test_reconfiguring_lets_slower_peers_finish(cluster, env):
    assert replicas.run(cluster, 3, finish_late, job.event(), env=env) == [7, 7, None]


def leave_undone(rank, what, ready):
    group = joined(rank, 2)
    if rank == 0 and what == "message":
        group.send([torch.ones(1)], 1, 0).wait()
    elif rank == 0 and what == "broadcast":
        group.broadcast_one(torch.ones(1), 0).wait()
    elif rank == 0:
        group.allreduce([torch.ones(1)], SUM)
    ready.wait()
    started = time.monotonic()
    configure(group, rank, 2)
    assert time.monotonic() - started < TIMEOUT.total_seconds() / 2
    return total(group, 1), group.errored()


@pytest.mark.parametrize("what", ["message", "broadcast", "pending_call"])
def test_what_an_old_group_left_undone_does_not_fail_the_process(cluster, what):
    assert replicas.run(cluster, 2, leave_undone, what, job.muster(2)) == [(2, None)] * 2


def lose_one(rank, way):
    group, x = joined(rank, 3), torch.zeros(1 << 20)
    total(group, 1, len(x))
    if rank == 2:
        threading.Timer(0.1, die).start()
    with pytest.raises(RuntimeError, match="rank 2"):
        while True:
            work = group.allreduce([x], SUM)
            if way == "wait":
                work.wait()
            elif way == "future":
                work.get_future().wait()
            else:
                wait_until(work.is_completed)
                if error := group.errored():
                    raise error
    assert "rank 2" in str(group.errored())
    configure(group, rank, 2)
    return total(group, rank + 1), group.errored()


@on_both_transports
@pytest.mark.parametrize("way", ["wait", "future", "errored"])
def test_survivors_of_a_death_in_mid_collective_recover_and_exit_cleanly(cluster, env, way):
    results = replicas.run(cluster, 3, lose_one, way, env=env, may_die=[2])
    assert results == [(3, None), (3, None), job.DIED]


def swallow(rank):
    group = configure(ErrorSwallowingProcessGroupWrapper(ProcessGroupPlait(TIMEOUT)), rank, 2)
    if rank == 1:
        die()
    total(group, 1)
    assert "rank 1" in str(group.error())
    configure(group, 0, 1)
    return total(group, 5), group.error()


def test_inside_the_wrapper_that_swallows_errors(cluster):
    assert replicas.run(cluster, 2, swallow, may_die=[1]) == [(5, None), job.DIED]


def abort_a_wait(rank, has_aborted):
    group = joined(rank, 2)
    if rank == 0:
        work = group.allreduce([torch.ones(1)], SUM)
        (timer := threading.Timer(0.2, group.abort)).start()
        with pytest.raises(RuntimeError, match="abort"):
            work.wait()
        timer.join()
        group.abort()
        has_aborted.set()
    else:
        assert has_aborted.wait(30)
        with pytest.raises(RuntimeError, match="rank 0 aborted"):
            for _ in range(2):  # Rank 0's part of the first may have come.
                total(group, 1)
    assert "aborted" in str(group.errored())
    configure(group, rank, 2)
    return total(group, 1), group.errored()


def test_another_thread_aborts(cluster):
    assert replicas.run(cluster, 2, abort_a_wait, job.event()) == [(2, None)] * 2


def stall(rank, has_timed_out):
    group = joined(rank, 2)
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.5))
        started = time.monotonic()
        with pytest.raises(RuntimeError, match="rank 1"):
            total(group, 1)
        assert group.errored() and time.monotonic() - started < 10
        group.set_timeout(TIMEOUT)
        has_timed_out.set()
    assert has_timed_out.wait(60)
    configure(group, rank, 2)
    return total(group, 1), group.errored()


def test_a_call_times_out(cluster):
    assert replicas.run(cluster, 2, stall, job.event()) == [(2, None)] * 2


def wait_for_nobody(rank):
    group = ProcessGroupPlait(timedelta(seconds=1))
    with pytest.raises(plait.StallError, match="rank 1"):
        group.create_group(dist.HashStore(), 0, 2)
    assert isinstance(group.errored(), plait.StallError)
    return total(configure(group, 0, 1), 4), group.errored()


def test_a_reconfiguration_times_out(cluster):
    assert replicas.run(cluster, 1, wait_for_nobody) == [(4, None)]


def shut_down(rank, has_issued):
    group, x = joined(rank, 2), torch.ones(1 << 20)
    if rank == 1:
        assert has_issued.wait(30)
        time.sleep(0.2)
    group.allreduce([x], SUM)
    has_issued.set()
    group.shutdown()
    group.shutdown()
    return x[-1].item(), total(configure(group, rank, 2), 2)


def test_shutdown_finishes_pending_calls(cluster):
    assert replicas.run(cluster, 2, shut_down, job.event()) == [(2, 4)] * 2


def never_look(rank):
    group = joined(rank, 2)
    group.allreduce([torch.ones(1 + rank)], SUM)
    group.shutdown()


def test_a_failure_that_was_neither_seen_nor_recovered_from_fails_the_process(cluster):
    with pytest.raises(AssertionError, match="did not exit cleanly"):
        replicas.run(cluster, 2, never_look)


def held():
    segments = Path("/proc/self/maps").read_text().count("/memfd:")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), segments


def reconfigure_often(rank, ready):
    group = ProcessGroupPlait(TIMEOUT)

    def rounds(number):
        for turn in range(number):
            configure(group, rank, 3)
            group.allreduce([torch.ones(1 << 16)], SUM).get_future().wait()
            ready.wait()
            if turn % 3 == 1:
                group.abort()
            elif turn % 3 == 2 and rank == 0:
                group.shutdown()
            elif turn % 3 == 2:
                with pytest.raises(RuntimeError):
                    total(group, 1)
        configure(group, rank, 3)
        group.shutdown()
        ready.wait()

    gc.disable()  # A job should not have to wait for the collector.
    rounds(3)
    before = held()
    rounds(60)
    try:
        wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 5)
    except AssertionError:
        pytest.fail(f"descriptors, threads and segments have grown from {before} to {held()}")


@on_both_transports
def test_many_reconfigurations_leak_nothing(cluster, env):
    replicas.run(cluster, 3, reconfigure_often, job.muster(3), env=env)


def drop_tensors(rank):
    group, tensors = joined(rank, 2), []
    for _ in range(100):
        tensors.append(weakref.ref(x := torch.ones(1)))
        group.allreduce([x], SUM).wait()
    return sum(each() is not None for each in tensors)


def test_finished_calls_do_not_keep_their_tensors(cluster):
    assert max(replicas.run(cluster, 2, drop_tensors)) <= 2


def transfer(rank, in_place):
    state = {"weight": torch.arange(1 << 20).view(1024, -1).t(), "empty": torch.ones(0), "step": 3}
    blank = {"weight": torch.zeros_like(state["weight"]), "empty": torch.ones(0), "step": 0}
    into = (lambda: blank) if in_place else None
    transport = PGTransport(joined(rank, 3), TIMEOUT, torch.device("cpu"), into)
    if rank == 1:
        return transport.send_checkpoint([0, 2], 3, state, TIMEOUT)
    torch.testing.assert_close(transport.recv_checkpoint(1, "", 3, TIMEOUT), state)
    return torch.equal(blank["weight"], state["weight"])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_checkpoint_travels_through_the_group(cluster, in_place):
    assert replicas.run(cluster, 3, transfer, in_place) == [in_place, None, in_place]


def join_unless_refused(rank):
    try:
        return total(configure(ProcessGroupPlait(timedelta(seconds=5)), rank, 2), 1)
    except plait.PlaitError as error:
        return str(error)


def test_replicas_may_be_separate_slurm_jobs(cluster):
    def separate(rank):
        return {"SLURM_JOB_ID": str(100 + rank)}

    assert replicas.run(cluster, 2, join_unless_refused, env=separate) == [2, 2]


def test_replacing_gloo_does_not_reach_torchfts_own_group(shell, cluster):
    source = """
import torch, torchft
from tests.stacks import replicas

store = torch.distributed.TCPStore(replicas.HOST, replicas.STORE_PORT, is_master=True)
replicas.configure(torchft.ProcessGroupGloo(), 0, 1).broadcast_one(torch.ones(1), 0).wait()
"""
    env = LOCAL_AND_QUIET | {
        "PLAIT_REPLACE_GLOO": "1",
        "PLAIT_TRACE": str(shell.folder / "trace.json"),
    }
    program = [*replicas.isolated_host(cluster).prefix(), sys.executable]
    done = shell.run("-c", source, program=program, env=env)
    assert done.returncode == 0, done.stderr.decode()
    assert not (shell.folder / "trace.json").exists()


def test_the_guides_names_exist():
    assert not missing_names((ROOT / "docs/guides/frameworks.md").read_text())


@pytest.mark.parametrize("hook", ["_create_pg", "_wrap_work", "_run_context"])
def test_a_torchft_without_a_hook_is_refused(shell, hook):
    source = f"import torchft; del torchft.process_group.ProcessGroupWrapper.{hook}"
    done = shell.run("-c", f"{source}; import plait.torchft", program=[sys.executable])
    assert f"ProcessGroupWrapper lacks {hook}." in done.stderr.decode()
