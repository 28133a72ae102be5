"""The cost model and the simulator see senders that take one inbound link together."""

import pytest

import plait
from plait import algorithms
from plait.compiler.passes.pipeline import lower
from plait.topology import Network, Topology

DIRECT = [
    ("all_reduce", "two_shot"),
    ("all_gather", "direct"),
    ("reduce_scatter", "direct"),
    ("all_to_all", "direct"),
]


def planned(collective, schedule, topology, nbytes):
    return plait.explain(collective, topology, nbytes, algorithm=schedule).options[0].seconds


def simulated(collective, schedule, topology, nbytes):
    return plait.simulate(schedule, topology, nbytes).seconds


def penalty(predict, collective, name, hosts, nbytes):
    """The time when every rank starts with rank 0, over that in rotation."""
    topology = Topology(tuple(hosts), network=Network(speed=1e9))
    program = algorithms.get(collective, name).trace(topology.ranks)
    rotated = predict(collective, lower(program), topology, nbytes)
    program.is_ordered = True
    return predict(collective, lower(program), topology, nbytes) / rotated


@pytest.mark.parametrize(("collective", "name"), DIRECT)
@pytest.mark.parametrize("predict", [planned, simulated])
@pytest.mark.parametrize("hosts", [range(4), range(8), (0, 0, 1, 1, 2, 2, 3, 3)], ids=str)
def test_an_unrotated_schedule_is_slower_between_hosts(predict, collective, name, hosts):
    assert 1.2 < penalty(predict, collective, name, hosts, 64 << 10) < 2


@pytest.mark.parametrize(("collective", "name"), DIRECT)
def test_only_the_first_slice_pays(collective, name):
    assert 1 < penalty(planned, collective, name, range(8), 64 << 20) < 1.05


@pytest.mark.parametrize("hosts", [(0, 0, 0, 0), (0, 0, 1, 1)], ids=str)
def test_order_costs_nothing_where_no_hosts_share_a_link(hosts):
    assert penalty(planned, "all_to_all", "direct", hosts, 1 << 20) == pytest.approx(1, abs=0.01)
