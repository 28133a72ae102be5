"""Planning's work must not grow with the job, nor with the number of groups of one shape."""

import pytest

from plait.planner import plans
from plait.planner.spec import CallSpec, PlanKey
from plait.planner.tuning import Timings
from plait.runtime.planning import Planning
from plait.settings import Settings
from plait.topology import Topology


def planned(hosts, rank=0, key=PlanKey("all_reduce"), settings=Settings(), times=None):  # noqa: B008
    """As a new communicator would, with objects of its own."""
    tuning = {"all_reduce": Timings([16, 1 << 30], dict(times))} if times else {}
    planning = Planning("group", rank, Topology(tuple(hosts)), settings, tuning)
    return [plan for _, plan in planning.plans(key)]


@pytest.mark.parametrize("times", [None, {"ring simple 1": [1.0, 1.0]}])
def test_groups_of_one_shape_have_the_very_same_plans(times):
    first, second = (planned([0, 0, 1], times=times) for _ in range(2))
    assert all(one is other for one, other in zip(first, second, strict=True))


def test_whatever_changes_a_plan_keeps_it_apart():
    usual = planned([0, 0, 1])
    for other in (
        planned([0, 1, 1]),
        planned([0, 0, 1], rank=1),
        planned([0, 0, 1], settings=Settings(channels=3)),
        planned([0, 0, 1], times={"double_tree simple 1": [1.0, 1.0]}),
    ):
        assert list(map(str, other)) != list(map(str, usual))


def test_the_shared_plans_are_bounded():
    first = planned([0])
    for cache_bytes in range(plans.MAX_SHARED):
        Planning("group", 0, Topology((0,), cache_bytes=cache_bytes), Settings()).plans(
            PlanKey("broadcast")
        )
    assert planned([0])[0] is not first[0]


@pytest.mark.parametrize(
    ("spec", "reproducible"),
    [
        (CallSpec("all_reduce"), False),
        (CallSpec("all_reduce", "bfloat16"), True),
        (CallSpec("all_gather"), False),
        (CallSpec("all_to_all"), False),
        (CallSpec("all_to_all", has_counts=True), False),
    ],
    ids=str,
)
def test_a_plan_for_thousands_of_ranks_has_a_few_hundred_records(spec, reproducible):
    hosts = [rank // 7 for rank in range(4099)]
    for plan in planned(hosts, 4001, spec.plan_key(0, reproducible)):
        assert len(plan.lanes.sweeps) < 500
