"""The tests that every transport passes, on the verbs provider."""

import numpy as np
import pytest

import plait
from plait.language.collectives import COLLECTIVES
from tests.multiprocess.calls import test_concurrency, test_p2p
from tests.multiprocess.calls.test_random_collectives import every_algorithm
from tests.multiprocess.cases import Placed, check_call
from tests.multiprocess.faults import test_failures, test_shrink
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


@pytest.fixture
def transport():
    return devices.VERBS


test_tags = test_p2p.test_a_message_waits_for_its_tag_without_holding_up_others
test_any_tag = test_p2p.test_a_receive_of_any_tag_takes_a_senders_messages_in_order
test_a_dropped_send = test_p2p.test_a_dropped_send_is_delivered_after_its_sender_exits
test_asynchronous_calls = test_concurrency.test_calls_complete_in_issue_order_and_in_the_background
test_threads = test_concurrency.test_threads_share_a_communicator
test_a_rank_that_leaves = test_failures.test_every_survivor_names_the_rank_that_left


def test_sendrecv():
    devices.run(3, test_p2p.around_the_ring)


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
