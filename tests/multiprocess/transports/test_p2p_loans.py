"""Long messages that their receiver copies straight from the sender's array."""

import os
import signal
import time

import numpy as np
import pytest

import plait
from tests.support import job

both_kinds = pytest.mark.parametrize("shared", [False, True])


def lend_and_overwrite(rank, shared):
    job.pull_regardless()
    comm = plait.init()
    whole = (comm if shared else np).empty(3_000_000, np.int32)
    # The second and third end in a slice that is too short to lend.
    for length in (20_000, (1 << 16) + 3, (1 << 20) + 1, 2_999_993):
        x, expected = whole[7 : 7 + length], np.arange(length)
        for stride in (1, 2):
            if rank == 0:
                x[:] = expected
                comm.send(x, 1)
                x[::-1] = -1
            else:
                comm.recv(out := np.empty(length * stride, np.int32)[::stride], 0)
                assert np.array_equal(out, expected)


@both_kinds
def test_a_send_ends_only_when_its_array_is_free(shared):
    job.run(2, lend_and_overwrite, shared, init=False)


def sender_gives_up(rank, shared, dies):
    """Rank 2 sees to it that the message is lent while its receiver is frozen."""
    job.pull_regardless()
    comm, nothing = plait.init(), np.empty(0)
    x = (comm if shared else np).empty(1 << 14, np.int64)
    x.fill(1)
    sender, receiver, _ = comm.all_gather_object(os.getpid())
    if rank == 0:
        comm.send(x, 1, async_op=True)
        comm.sendrecv(nothing, 2, nothing, 2)
        time.sleep(0.05)
        if dies:
            os._exit(1)
        comm.abort()
        x.fill(2)
        os.kill(receiver, signal.SIGCONT)
        job.until_ended(receiver)
    elif rank == 1:
        comm.recv(nothing, 2)
        with pytest.raises(plait.PeerLostError, match="rank 0" if dies else "rank 0 aborted"):
            work = comm.recv(x, 0, async_op=True)
            time.sleep(0.05)
            comm.send(nothing, 2)
            work.wait()
    else:
        comm.recv(nothing, 0)
        with job.frozen(sender):
            comm.sendrecv(nothing, 1, nothing, 1)
            os.kill(receiver, signal.SIGSTOP)
            job.until_stopped(receiver)
        comm.send(nothing, 0)
        if dies:
            job.until_ended(sender)
            os.kill(receiver, signal.SIGCONT)
        job.until_ended(receiver)


@both_kinds
def test_an_array_that_changes_after_its_sender_gave_up_is_not_received(shared):
    job.run(3, sender_gives_up, shared, False, init=False)


def test_a_loan_from_a_dead_senders_private_memory_is_a_loss():
    job.run(3, sender_gives_up, False, True, init=False, may_die=[0])
