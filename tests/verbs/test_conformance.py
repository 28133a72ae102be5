"""The tests that every transport passes, on the verbs provider."""

import numpy as np
import pytest

import plait
from plait.language.collectives import COLLECTIVES
from tests.multiprocess.calls import test_concurrency, test_p2p
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.cases import Placed, check_call
from tests.multiprocess.faults import test_shrink
from tests.verbs import devices


@pytest.fixture(autouse=True)
def carried_by_the_devices():
    before = devices.packets_received()
    yield
    assert all(np.greater(devices.packets_received(), before))


def test_every_algorithm_of_every_collective():
    devices.run(3, every_algorithm, "verbs", 1)


class Short(Placed):
    longest = (200,) * 6


class Long(Placed):
    types = (np.float32,)
    longest = (2 << 20,) * 6


def short_and_long(comm):
    for seed, collective in enumerate(COLLECTIVES):
        for kind in (Short, Long):
            check_call(comm, seed, collective, None, exact_integer_average=True, kind=kind)


def test_every_collective_short_and_long():
    devices.run(2, short_and_long)


def messages(comm):
    test_p2p.around_the_ring(comm)
    test_p2p.tags_in_any_order(comm)


def test_point_to_point_messages():
    devices.run(3, messages)


def test_several_groups():
    devices.run(5, test_concurrency.splitting)


def test_the_survivors_of_a_killed_rank_name_it_and_go_on():
    assert devices.run(3, test_shrink.losing, [2], may_die=[2])[:2] == [[0, 1]] * 2


def broadcasting(_, length):
    with plait.init() as comm:
        before = devices.packets_received()[1]
        assert comm.broadcast(np.full(length, 1 - comm.rank, np.uint8)).all()
        return devices.packets_received()[1] - before


def test_a_payload_is_counted_by_the_receivers_device():
    length = 16 << 20  # What may arrive before the receiver first looks is less than half of it.
    assert devices.run(2, broadcasting, length, init=False)[1] >= length / 2 / devices.MTU
