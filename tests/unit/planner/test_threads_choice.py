"""Which calls the planner gives several threads."""

import pytest

import plait
from plait.planner.tuning import Timings
from plait.topology import Topology

LONG = 256 << 20


def threads_of(ranks, nbytes, threads=8, collective="all_reduce", **options):
    return plait.explain(collective, ranks, nbytes, threads=threads, **options).options[0].threads


def test_longer_calls_get_more_threads():
    counts = [threads_of(2, 1 << power) for power in range(10, 29, 2)]
    assert counts == sorted(counts) and counts[:4] == [1] * 4 and counts[-1] == 8


def test_the_limit_need_not_be_a_power_of_two():
    assert threads_of(2, LONG, 6) == 6 and threads_of(2, LONG, 1) == 1


def test_threads_take_whole_channels():
    assert threads_of(2, LONG, channels=2) == 2 and threads_of(2, LONG, channels=1) == 1


def test_no_more_threads_than_memory_can_feed():
    assert threads_of(16, LONG) == 2


@pytest.mark.parametrize("topology", [Topology((0, 0), crowding=2), Topology((0, 0, 1, 1))])
def test_no_threads_on_shared_cores_or_between_hosts(topology):
    assert threads_of(topology, LONG) == 1


def test_no_threads_with_counts_or_ll():
    assert threads_of(2, LONG, collective="all_to_all", counts=[1, 3]) == 1
    assert threads_of(2, LONG, protocol="ll") == 1


def test_each_thread_has_whole_slices_and_is_shown():
    alone, helped = (plait.explain("all_reduce", 2, LONG, channels=n, threads=n) for n in (1, 4))
    assert helped.slice_bytes == alone.slice_bytes
    assert "on 4 threads" in str(helped) and "threads" not in str(alone)


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_table_without_threads_still_applies(reproducible):
    options = plait.explain("all_reduce", 2, LONG).options
    times = {f"{each.algorithm} {each.protocol} {each.channels}": [9e9] for each in options}
    table = Timings([LONG], times | {"one_shot ll 2": [1.0]})
    found = plait.explain(
        "all_reduce", 2, LONG, threads=4, reproducible=reproducible, _timings=table
    )
    assert found.options[0][:3] == ("one_shot", "ll", 2) and found.options[0].measured


def test_a_call_needs_a_thread():
    with pytest.raises(ValueError, match="at least one thread"):
        threads_of(2, LONG, 0)
