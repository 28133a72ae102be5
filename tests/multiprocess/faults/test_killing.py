"""A job that is killed at any moment leaves nothing in the way of the next."""

import os
import signal
import sys
from contextlib import suppress

import pytest

import plait
from plait.bootstrap import root_address
from tests.support import job

# The calls that make, use or give up something of the system's.
STEPS = {"bind", "_accept", "sendall", "sendmsg", "unlink", "close"}


def whole_life(rank):
    with plait.init() as comm:
        x = comm.empty(100_000, int)
        x.fill(1)
        return comm.all_reduce(x, async_op=True).wait().min()


def doomed(rank, last_step):
    """Rank 0 is killed before that step. Without one, it counts them."""
    steps = 0

    def step(frame, event, function):
        nonlocal steps
        if event == "c_call" and function.__name__ in STEPS:
            steps += 1
            if steps == last_step:
                os.kill(os.getpid(), signal.SIGKILL)

    if rank == 0:
        sys.setprofile(step)
    with suppress(plait.PlaitError):
        whole_life(rank)
    sys.setprofile(None)
    return steps


def in_mid_call(comm, number):
    x = comm.all_reduce(comm.empty(1 << 20, int), async_op=True).wait()
    comm.barrier()
    if comm.rank == 0:
        comm.all_reduce(x, async_op=True)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    with pytest.raises(plait.PeerLostError):
        while True:
            comm.all_reduce(x)


@pytest.fixture
def port():
    with root_address.reserve() as holder:
        yield holder.getsockname()[1]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_next_job_starts_on_the_same_port_and_directory(transport, port, tmp_path):
    same = {"MASTER_PORT": str(port), "PLAIT_SOCKET_DIR": str(tmp_path)}
    same |= job.TRANSPORTS[transport]
    for number in (signal.SIGINT, signal.SIGKILL):
        job.run(2, in_mid_call, number, env=same, may_die=[0])
        assert not os.listdir(tmp_path)
    steps = job.run(2, doomed, None, init=False, env=same)[0]
    assert steps > 10
    for last_step in range(2 if transport == "shm" else 4, steps, 4):
        job.run(2, doomed, last_step, init=False, env=same | {"PLAIT_TIMEOUT": "1"}, may_die=[0])
        assert job.run(2, whole_life, init=False, env=same) == [2, 2]
