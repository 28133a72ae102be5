"""Tagged point-to-point messages."""

import time

import numpy as np
import pytest

import plait
from tests.support import job
from tests.support.patching import patch
from tests.support.shell import wait_until

LENGTHS = (0, 1, 2049, 8192, 8193, 300_000)


def around_the_ring(comm):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for length in LENGTHS:
        out = np.zeros((length, 2), int)
        x = (np.arange(length) + comm.rank)[::-1]
        comm.sendrecv(x, right, out[:, 0], left)
        assert np.array_equal(out[::-1, 0], np.arange(length) + left) and not out[:, 1].any()


@pytest.mark.parametrize("size", [1, 3])
def test_sendrecv(size, transport):
    job.run(size, around_the_ring, env=transport)


def there_and_back(_):
    """Lengths in bytes, around those at which a buffer takes another slice or is full."""
    patch(
        plait._native, "cma_is_faster", lambda: False
    )  # Or they would be lent where that is faster.
    comm = plait.init()
    for length in (65_537, 98_303, 98_304, 262_143, 262_144, 262_145, 400_001, 1_048_577):
        # Short sends ahead leave fewer places for the slices. Each turn trades a buffer.
        for ahead in (0, 3, 7, 0):
            x = np.random.default_rng([length, ahead]).integers(256, size=length, dtype=np.uint8)
            for sender in (0, 1):
                out = np.zeros_like(x)
                if comm.rank == sender:
                    work = comm.send(x ^ sender, 1 - sender, async_op=True)
                    for i in range(ahead):
                        comm.send(x[i : i + 3000], 1 - sender, tag=1)
                    work.wait()
                    continue
                comm.recv(out, sender)
                assert np.array_equal(out, x ^ sender)
                for i in range(ahead):
                    comm.recv(out[:3000], sender, tag=1)
                    assert np.array_equal(out[:3000], x[i : i + 3000])
    comm.close()


def test_slices_that_share_a_buffer_arrive_whole(transport):
    job.run(2, there_and_back, env=transport, init=False)


def sliced_short_messages(comm):
    """Each meets a receive that came before it, one that comes later, and a strided one."""
    for length in (32_767, 32_768, 50_001, 65_536):
        x = np.random.default_rng(length).integers(256, size=length, dtype=np.uint8)
        early, late, wide = np.zeros_like(x), np.zeros_like(x), np.zeros((length, 2), np.uint8)
        if comm.rank:
            works = [comm.recv(early, 0, 0, async_op=True), comm.recv(wide[:, 1], async_op=True)]
        comm.barrier()
        if comm.rank == 0:
            plait.wait_all([comm.send(x ^ i, 1, int(i == 0), async_op=True) for i in range(3)])
            continue
        plait.wait_all(works)
        comm.recv(late, 0, 1)
        assert (late == x).all() and (early == x ^ 1).all() and (wide[:, 1] == x ^ 2).all()


def test_a_short_message_in_slices_arrives_whole():
    job.run(2, sliced_short_messages)


def tags_in_any_order(comm):
    if comm.rank == 0:
        sends = [comm.send(np.full(n, tag), 2, tag, async_op=True) for tag, n in enumerate(LENGTHS)]
    comm.barrier()  # Unwanted messages hold up no collective.
    if comm.rank == 0:
        assert [send.wait() for send in sends] == [None] * len(LENGTHS)
    if comm.rank == 2:
        for tag, length in reversed(list(enumerate(LENGTHS))):
            x = np.empty(length, int)
            assert comm.recv(x, tag=tag) == 0 and (x == tag).all()


def test_a_message_waits_for_its_tag_without_holding_up_others(transport):
    job.run(3, tags_in_any_order, env=transport)


def any_tag(comm):
    if comm.rank:
        comm.barrier()
        sends = [comm.send(np.full(n, i), 0, 9 - i, async_op=True) for i, n in enumerate(LENGTHS)]
        comm.send(np.ones(1, int), 0)
        return [send.wait() for send in sends]
    default = comm.recv(one := np.zeros(1, int), async_op=True)
    first = comm.recv(np.empty(0, int), 1, None, async_op=True)  # Before its message.
    comm.barrier()
    assert first.wait() == default.wait() == 1 and one[0] == 1
    for i, length in list(enumerate(LENGTHS))[1:]:
        assert comm.recv(x := np.empty(length, int), tag=None) == 1 and (x == i).all()


def test_a_receive_of_any_tag_takes_a_senders_messages_in_order(transport):
    job.run(2, any_tag, env=transport)


def test_only_a_receive_may_leave_its_tag_open(alone):
    with pytest.raises(TypeError, match=r"send\(\) needs an integer tag"):
        alone.send(np.ones(1), 0, tag=None)
    with pytest.raises(TypeError, match=r"sendrecv\(\) needs an integer tag"):
        alone.sendrecv(np.ones(1), 0, np.ones(1), 0, None)
    alone.send(np.ones(1), 0, 6)
    with pytest.raises(plait.MismatchError, match="with tag 6"):
        alone.recv(np.ones(2), tag=None)


def flood(comm):
    count = 600  # Far beyond the credit, with long and short messages mixed.
    lengths = [[1, 2000, 40_000][i % 7 % 3] for i in range(count)]
    if comm.rank:
        sends = [comm.send(np.full(n, i), 0, async_op=True) for i, n in enumerate(lengths)]
    comm.barrier()
    if comm.rank:
        return [send.wait() for send in sends]
    for source in (2, 1):
        for i, length in enumerate(lengths):
            x = np.empty(length, int)
            assert comm.recv(x, source) == source and (x == i).all()


def test_messages_of_one_tag_keep_their_order(transport):
    job.run(3, flood, env=transport)


def blocking_sends_then_barrier(comm):
    for turn in range(30):
        for i in range(20 * comm.rank):
            comm.send(np.full(100, turn + i), 0)
        comm.barrier()
        for i in range(20 * (1 - comm.rank)):
            comm.recv(x := np.empty(100, int), 1)
            assert (x == turn + i).all()


def test_short_sends_complete_before_their_receive_and_credit_returns(transport):
    job.run(2, blocking_sends_then_barrier, env=transport)


def from_anyone(comm):
    if comm.rank:
        return comm.send(np.full(30_000, comm.rank), 0, tag=7)
    buffers = [np.empty(30_000, int) for _ in range(3)]
    receives = [comm.recv(x, tag=7, async_op=True) for x in buffers]
    wait_until(lambda: all(receive.done() for receive in receives))  # Nobody waits.
    assert sorted(x[-1] for x in buffers) == [1, 2, 3]
    assert [receive.wait() for receive in receives] == [x[0] for x in buffers]


def test_a_polled_receive_from_any_rank_completes(transport):
    job.run(4, from_anyone, env=transport)


def test_send_to_self(alone):
    out = np.zeros(100_000)
    send = alone.send(np.ones(100_000), 0, async_op=True)
    assert alone.recv(out) == 0 and out.all() and send.wait() is None


def batch_with_self(comm):
    for length in LENGTHS:
        out, peers = np.zeros((2, length), int), range(2)
        batch = [comm.send(np.full(length, comm.rank + 1), peer, async_op=True) for peer in peers]
        batch += [comm.recv(out[peer], peer, async_op=True) for peer in peers]
        assert [work.wait() for work in batch] == [None, None, 0, 1] and (out.T == [1, 2]).all()


def test_a_batch_may_include_ones_own_rank():
    job.run(2, batch_with_self)


def send_and_exit(comm, length):
    if comm.rank == 0:
        comm.send(np.arange(length), 1, async_op=True)
        return
    time.sleep(0.4)
    comm.recv(x := np.empty(length, int), 0)
    assert np.array_equal(x, np.arange(length))


@pytest.mark.parametrize("length", [3, 2_000_000])
def test_a_dropped_send_is_delivered_after_its_sender_exits(length, transport):
    job.run(2, send_and_exit, length, env=transport)


def wrong_receive(comm, out):
    with pytest.raises(
        plait.MismatchError, match=r"sent float32\[4\] with tag 3.*expects"
    ) as caught:
        comm.recv(out, 1, 3) if comm.rank == 0 else comm.send(np.ones(4, np.float32), 0, 3)
        comm.barrier()
    assert caught.value.ranks == [0, 1] and not out.any()


@pytest.mark.parametrize("out", [np.zeros(8, "f4"), np.zeros(2, "f4"), np.zeros(4, "i4")])
def test_a_receive_must_fit_its_message(out):
    job.run(2, wrong_receive, out)
