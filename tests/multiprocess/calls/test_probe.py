"""`probe`, and the order in which messages and receives match."""

import os
import random

import ml_dtypes
import numpy as np
import pytest

import plait
from tests.support import job

MESSAGES = [np.arange(3.0), np.arange(100_000, dtype=np.int16), np.zeros(0, ml_dtypes.bfloat16)]


def unknown_messages(comm):
    if comm.rank:
        for tag, x in enumerate(MESSAGES):
            comm.send(x, 0, 10 * comm.rank + tag)
        return
    for sender in (2, 1):
        for tag, x in enumerate(MESSAGES):
            found = comm.probe(sender)
            assert found == (sender, 10 * sender + tag, x.dtype, x.size)
            assert comm.probe(tag=found.tag, block=False) == found
            out = np.empty(found.length, found.dtype)
            comm.recv(out, found.source, found.tag)
            assert np.array_equal(out, x)
    assert comm.probe(block=False) is None


def test_a_probe_describes_the_next_message_and_leaves_it(transport):
    job.run(3, unknown_messages, env=transport)


def hidden_messages(comm):
    records = np.zeros(5, "i2,f4")
    taken = comm.recv(np.empty(1), comm.rank, 1, async_op=True)
    comm.send(np.ones(1), comm.rank, 1)
    comm.send(records, comm.rank, 2**32 - 1)
    assert comm.probe() == plait.Envelope(comm.rank, 2**32 - 1, None, records.nbytes)
    assert taken.done()
    comm.recv(records, tag=None)
    with pytest.raises(ValueError, match="src 1 is not among ranks 0 to 0"):
        comm.probe(1)


def test_a_probe_skips_a_message_that_has_its_receive():
    job.run(1, hidden_messages)


def probing_in_vain(comm, block, dies):
    comm.barrier()
    if comm.rank:
        comm.send(np.ones(1), 0)
        return os._exit(0) if dies else None
    while not comm.probe(1, block=block):
        pass
    comm.recv(np.empty(1))
    if dies or block:
        with pytest.raises(plait.PeerLostError) as caught:
            while not comm.probe(block=block):
                pass
        assert caught.value.ranks == [1]
    else:
        assert all(comm.probe(block=False) is None for _ in range(100_000))


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("block", [False, True])
def test_only_a_peer_that_left_in_good_order_may_be_polled_for_ever(block, dies, transport):
    job.run(2, probing_in_vain, block, dies, env=transport, may_die=[1] * dies)


def against_a_list(comm):
    """A rank's messages to itself arrive in a known order, so a list can say what must match."""
    draw, posted, waiting, checks = random.Random(0), [], [], []
    for number in range(3000):
        if draw.random() < (0.3, 0.7)[number // 300 % 2]:
            tag = draw.randrange(6)
            comm.send(np.array([number]), 0, tag, async_op=True)
            comm.probe(tag=99, block=False)  # It takes the message in.
            if found := next((each for each in posted if each[0] in (None, tag)), None):
                posted = [each for each in posted if each is not found]
                checks.append((*found[1:], number))
            else:
                waiting.append((tag, number))
        else:
            tag, out = draw.choice([None, *range(6)]), np.empty(1, int)
            work = comm.recv(out, draw.choice([None, 0]), tag, async_op=True)
            if found := next((each for each in waiting if tag in (None, each[0])), None):
                waiting.remove(found)
                checks.append((work, out, found[1]))
            else:
                posted.append((tag, work, out))
    assert len(checks) > 1000
    assert all(work.wait() == 0 and out[0] == number for work, out, number in checks)
    comm.abort()


def test_the_earliest_receive_gets_the_earliest_message_that_fits():
    job.run(1, against_a_list)
