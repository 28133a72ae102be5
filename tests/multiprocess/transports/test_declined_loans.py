"""Loans that their borrower turns out to be unable to reach, and that are then staged."""

import ctypes
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.multiprocess.calls.test_sizes import deny_process_vm_readv
from tests.multiprocess.restrictions import drop_capabilities, limit_address_space, use_one_arena
from tests.support import job

# More slices than a connection holds, so that loans and staged messages wait behind a declined one.
COUNT = 3 * 250_007
SET_DUMPABLE, SET_PTRACER, ANY_PTRACER = 4, 0x59616D61, -1


def values(rank):
    return np.arange(COUNT) * (rank + 1)


def total(comm):
    return sum(map(values, range(comm.size)))


def share(comm, array):
    return np.array_split(array, comm.size)[comm.rank]


def in_place(comm, x, out):
    return comm.all_reduce(x, algorithm="two_shot"), total(comm)


def out_of_place(comm, x, out):
    comm.all_reduce(x, out=out, algorithm="two_shot")
    assert np.array_equal(x, values(comm.rank))
    return out, total(comm)


def in_one_shot(comm, x, out):
    return comm.all_reduce(x, out=out, algorithm="one_shot"), total(comm)


def round_a_ring(comm, x, out):
    return comm.all_reduce(x, out=out, algorithm="ring"), total(comm)


def scattered_in_the_background(comm, x, out):
    return comm.reduce_scatter(x, async_op=True).wait(), share(comm, total(comm))


def gathered(comm, x, out):
    return comm.all_gather(x), np.concatenate([*map(values, range(comm.size))])


def exchanged(comm, x, out):
    shares = [share(comm, values(rank)) for rank in range(comm.size)]
    return comm.all_to_all(x, out=out), np.concatenate(shares)


def passed_on(comm, x, out):
    source = (comm.rank - 1) % comm.size
    return comm.sendrecv(x, (comm.rank + 1) % comm.size, out, source), values(source)


def passed_on_with_strides(comm, x, out):
    return passed_on(comm, x, out[::-1])


CALLS = [
    *(in_place, out_of_place, in_one_shot, round_a_ring, scattered_in_the_background),
    *(gathered, exchanged, passed_on, passed_on_with_strides),
]


def check(call, comm, x, out):
    x[:], out[:] = values(comm.rank), -1
    assert np.array_equal(*call(comm, x, out)), call.__name__


def prctl(option, value):
    return ctypes.CDLL(None).prctl(option, *map(ctypes.c_long, (value, 0, 0, 0)))


def start_pulling():
    """None where the kernel never lets one rank read another."""
    job.pull_regardless()
    prctl(SET_PTRACER, ANY_PTRACER)  # For Yama, if there is one.
    comm = plait.init()
    pulls = [each.transport for each in comm.internal.endpoints].count("pull") == comm.size - 1
    return comm if comm.all_reduce(pulls, "min") else None


def stop_being_dumpable():
    assert prctl(SET_DUMPABLE, 0) == 0


def change_user():
    os.setuid(65534)


def refused_later(rank, refuse):
    if refuse is stop_being_dumpable:
        drop_capabilities()
    if not (world := start_pulling()):
        return False
    # A communicator stops lending after one refusal, so each call has its own.
    comms = [world.split(0) for _ in CALLS]
    x, out = np.empty((2, COUNT), int)
    check(in_one_shot, world, x, out)
    places = world.all_gather_object((os.getpid(), x.ctypes.data))
    if rank == 1:
        refuse()
    world.barrier()
    seen = [plait._native.read_memory(pid, address, 1) for pid, address in places]
    assert world.all_reduce(None in seen, "max")
    for call, comm in zip(2 * CALLS, 2 * comms, strict=True):
        check(call, comm, x, out)
    check(in_one_shot, world, x, out)
    return True


def run_pulling(size, function, *arguments, **options):
    if not job.run(size, function, *arguments, init=False, **options)[-1]:
        pytest.skip("process_vm_readv is denied from the start")


@pytest.mark.parametrize("refuse", [stop_being_dumpable, deny_process_vm_readv])
def test_staging_serves_once_process_vm_readv_is_refused(refuse):
    run_pulling(3, refused_later, refuse)


def refused_in_flight(rank, refuse):
    if not (world := start_pulling()):
        return False
    comm, x = world.split(0), values(rank)
    comm.broadcast(x.copy())  # Another user might not be able to import the planner.
    if rank == 0:
        work = comm.broadcast(x, async_op=True)  # Its first loans are out on return.
        world.barrier()
        work.wait()
    else:
        world.barrier()
        refuse()
        comm.broadcast(x)
    assert np.array_equal(x, values(0))
    return True


def test_a_loan_that_was_made_before_the_refusal_arrives():
    may_change_user = os.geteuid() == 0 and "4294967295" in Path("/proc/self/uid_map").read_text()
    run_pulling(2, refused_in_flight, change_user if may_change_user else deny_process_vm_readv)


def lender_dies(rank):
    if not (comm := start_pulling()):
        return False
    x, lender = values(rank), comm.broadcast(os.getpid())
    if rank == 0:
        comm.broadcast(x, async_op=True)
        os.kill(lender, signal.SIGSTOP)
    job.until_stopped(lender)
    deny_process_vm_readv()
    work = comm.broadcast(x, async_op=True)
    os.kill(lender, signal.SIGKILL)
    with pytest.raises(plait.PeerLostError) as caught:
        work.wait()
    assert caught.value.ranks == [0]
    return True


def test_a_lender_that_dies_before_it_has_staged_its_loan_is_lost():
    run_pulling(2, lender_dies, may_die=[0])


def beyond_the_address_space(_):
    use_one_arena()
    world = plait.init()
    comms = [world.split(0) for _ in CALLS]
    # Arrays that lie so far into the heap are mapped in windows of 256 MiB.
    arrays = [[comm.empty(n, int) for n in (32 << 20, COUNT, COUNT)] for comm in comms]
    if world.rank:
        limit_address_space(spare=250 << 20)  # Staging and the checks take 190 MiB.
    for call, comm, (_, x, out) in zip(2 * CALLS, 2 * comms, 2 * arrays, strict=True):
        check(call, comm, x, out)


def test_staging_serves_for_shared_arrays_that_a_peer_cannot_map():
    job.run(3, beyond_the_address_space, init=False)
