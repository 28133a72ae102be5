"""A rank sends to the next rank first, so that senders do not share one inbound link."""

import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH, algorithms
from plait.compiler.binding import bind
from plait.compiler.passes.pipeline import lower
from plait.compiler.passes.quantization import quantize
from plait.compiler.passes.recall import recall_loans
from plait.compiler.plan import Protocol, Where
from plait.language.schedule import Back, Wire
from plait.topology import Topology

# With the number of times that a rank sends to each peer.
DIRECT = [
    ("all_reduce", "one_shot", 1),
    ("all_reduce", "two_shot", 2),
    ("all_gather", "direct", 1),
    ("reduce_scatter", "direct", 1),
    ("all_to_all", "direct", 1),
]


def receivers(schedule, rank):
    """In the order of lanes, steps and targets, which is the engine's."""
    targets = (t for lane in schedule.lanes[rank] for step in lane for t in step.targets)
    return [target.peer for target in targets if isinstance(target, Wire | Back)]


def rotation(rank, ranks):
    return [(rank + distance) % ranks for distance in range(1, ranks)]


@pytest.mark.parametrize(("collective", "name", "times"), DIRECT)
@pytest.mark.parametrize("ranks", [3, 4, 7])
def test_every_form_of_a_direct_schedule_starts_at_the_next_rank(collective, name, times, ranks):
    lent = plait.compile(algorithms.get(collective, name), ranks)
    quantized = quantize(lent, Topology(tuple(range(ranks))))
    for schedule in (lent, recall_loans(lent), quantized):
        for rank in range(ranks):
            assert receivers(schedule, rank) == rotation(rank, ranks) * times
    assert plait.verify(lent).in_rank_order


def test_a_plan_keeps_the_order():
    schedule = recall_loans(plait.compile(algorithms.get("all_reduce", "two_shot"), 4))
    lanes = bind(schedule, 2, Protocol.simple, 4096).lanes
    targets = [target for lane in lanes for step in lane for target in step.targets]
    assert [each.number for each in targets if each.where is Where.WIRE] == [3, 0, 1] * 2


@pytest.mark.parametrize("collective", ["broadcast", "scatter"])
def test_a_root_starts_at_the_next_rank(collective):
    schedule = plait.compile(algorithms.get(collective, "direct"), 5, root=3)
    assert receivers(schedule, 3) == [4, 0, 1, 2]


def test_a_tree_still_feeds_its_largest_subtree_first():
    schedule = plait.compile(algorithms.get("broadcast", "binomial"), 16)
    assert (receivers(schedule, 0), receivers(schedule, 8)) == ([8, 4, 2, 1], [12, 10, 9])


@pytest.mark.parametrize(
    ("collective", "name", "times"),
    [
        ("all_reduce", "hierarchical_two_shot", 2),
        ("all_gather", "hierarchical_direct", 1),
        ("reduce_scatter", "hierarchical_direct", 1),
    ],
)
def test_a_phase_between_hosts_starts_at_the_next_host(collective, name, times):
    hosts = (0, 0, 1, 1, 2, 2, 3, 3)
    schedule = plait.compile(algorithms.get(collective, name), Topology(hosts))
    for rank, host in enumerate(hosts):
        far = [hosts[peer] for peer in receivers(schedule, rank) if hosts[peer] != host]
        assert far == rotation(host, 4) * times


def test_fused_sends_are_rotated_whatever_connection_came_first():
    @plait.algorithm(plait.AllGather)
    def staged(p):
        for owner in p.ranks:  # The connection to the rank before is the first in use.
            own = p.chunk(owner, INPUT, 0)
            own.copy((owner - 1) % p.size, SCRATCH, 0)
            own = own.copy(owner, OUTPUT, owner)
            for rank in p.ranks:
                own.copy(rank, OUTPUT, owner)

    assert "input[0] -> output[1], rank 2, rank 3, rank 0" in str(plait.compile(staged, 4))


def test_an_ordered_program_keeps_the_order_written():
    program = algorithms.get("all_to_all", "direct").trace(4)
    program.is_ordered = True
    assert receivers(lower(program), 2) == [0, 1, 3]
