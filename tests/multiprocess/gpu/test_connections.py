"""A connection between kernels: room in its slots, numbers that come round, and late cells."""

import time

import ml_dtypes
import numpy as np
import pytest

from plait.compiler.plan import Protocol
from plait.gpu import layout
from tests.multiprocess.gpu import ranks
from tests.multiprocess.gpu.ranks import array, tensor
from tests.support import job
from tests.support.patching import patch

pytestmark = pytest.mark.slow


def set_counters(comm, number, protocol=Protocol.ll):
    """As if so many messages had gone each way on the first connection."""
    comm.barrier()
    words = comm.internal.gpu._kernels.memory.own[
        layout.first_inbox(comm.rank, 1 - comm.rank, protocol) :
    ]
    for offset, word in (
        (layout.FREED, number << 32),
        (layout.SENT, number),
        (layout.RECEIVED, number),
    ):
        words[offset : offset + 8] = tensor(np.array([word], np.uint64).view(np.uint8))
    comm.barrier()


def numbers_come_round(comm):
    def add(count, value):
        x = comm.all_reduce(tensor(np.full(count, value, np.int32)), algorithm="one_shot")
        assert (array(x) == 2 * value).all()

    slots, half = layout.SLOTS[Protocol.ll], layout.SLICE_BYTES[Protocol.ll]
    add(1, 0)
    set_counters(comm, 1000)
    for _ in range(slots):
        add(2048, 1)
    # However short, a slot's messages rewrite its other cells one by one, in both its halves.
    first = layout.first_inbox(comm.rank, 1 - comm.rank, Protocol.ll) + layout.FIRST_SLOT
    for cell in 0, 1, 2, half // 8 - 1, half // 8, half // 8 + 2, half // 4 - 1:
        number = (1 << 30) + cell * slots
        set_counters(comm, number - 1)
        add(1, 2)
        comm.barrier()
        slot = array(
            comm.internal.gpu._kernels.memory.own[first:][: layout.SLOT_BYTES[Protocol.ll]]
        )
        assert slot[layout.LINE :].view(np.uint64)[cell] >> 32 == layout.NUMBERS + number
    set_counters(comm, layout.NUMBERS - 2)
    for value in range(3, 7):
        add(2048, value)


def test_the_numbers_of_ll_come_round():
    ranks.run(2, numbers_come_round, env={"PLAIT_PROTOCOL": "ll", "PLAIT_CHANNELS": "1"})


def run_ahead(comm, protocol, slots_are_full):
    slots = layout.SLOTS[protocol]
    comm.all_reduce(tensor([0]))
    for first in 0, layout.NUMBERS - 2:
        set_counters(comm, first, protocol)
        xs = [tensor(np.full(100, -1 if comm.rank else k, np.int32)) for k in range(slots + 2)]
        for k, x in enumerate(xs):
            if k == (0 if comm.rank else slots):
                slots_are_full.wait()
                time.sleep(comm.rank)  # Enough for the sender to overwrite one, if it would.
            comm.broadcast(x, algorithm="direct")
        assert [set(array(x).tolist()) for x in xs] == [{k} for k in range(slots + 2)]


@pytest.mark.parametrize("protocol", layout.SLOTS, ids=lambda protocol: protocol.name)
def test_a_sender_waits_for_room(protocol):
    env = {"PLAIT_PROTOCOL": protocol.name, "PLAIT_CHANNELS": "1", "PLAIT_TIMEOUT": "60"}
    ranks.run(2, run_ahead, protocol, job.muster(2), env=env)


def hide_cells(comm):
    """The interpreter stores in order, so a cell comes after its flag only if loads miss it."""
    from plait.gpu.primitives import memory

    own, rng, hidden = comm.internal.gpu._kernels.memory.own, np.random.default_rng(comm.rank), []
    read_unit = memory.read_unit

    def read_some(address, mask):
        unit = read_unit(address, mask)
        offsets = address.handle.data - own.data_ptr()
        is_cell = (offsets >= layout.FIRST_INBOX) & (offsets < len(own)) & (mask.handle.data != 0)
        is_hidden = is_cell & (rng.random(is_cell.shape) < 0.02)
        unit[1].handle.data[is_hidden] = 0
        hidden.append(is_hidden.sum())
        return unit

    patch(memory, "read_unit", read_some)
    return hidden


def late_cells(comm):
    comm.all_reduce(tensor([0]))
    hidden, rng = hide_cells(comm), np.random.default_rng(comm.rank)
    for algorithm, dtype, count, skew in [
        ("two_shot", np.float32, 9001, 0),
        ("two_shot", ml_dtypes.bfloat16, 4096, 0),
        ("one_shot", np.float32, 700, 1),
    ]:
        x = rng.standard_normal(skew + count).astype(dtype)
        found = array(comm.all_reduce(tensor(x)[skew:], algorithm=algorithm))
        assert found.tobytes() == comm.all_reduce(x[skew:], algorithm=algorithm).tobytes()
        assert sum(hidden) > 0
        hidden.clear()


@pytest.mark.skipif(ranks.ON_GPU, reason="only the interpreter's loads can be changed")
def test_a_thread_waits_for_cells_that_come_after_their_flag():
    ranks.run(3, late_cells, env={"PLAIT_PROTOCOL": "ll", "PLAIT_CHANNELS": "1"})
