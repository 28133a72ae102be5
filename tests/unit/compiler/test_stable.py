"""A rank finds its stable payloads from its own steps. The proof over all ranks must agree."""

import pytest

import plait
from plait.compiler.binding import bind
from plait.compiler.composition_binding import bind_composition, whole_schedule
from plait.compiler.expansion import expand
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.plan import Protocol, Where
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.compiler.verifier.stable import find_stable, find_stable_sweeps
from plait.language.collectives import COLLECTIVES
from plait.language.composition import Composer, View
from plait.language.schedule import Wire
from plait.language.symmetry import Symmetric, written_out
from plait.topology import Topology

LAYOUTS = [
    (0, 1),
    (0, 0, 1, 1),
    (0, 0, 0, 1, 1, 2, 2),
    (0, 1, 2, 3, 4, 5),
    (0, 0, 1, 1, 2, 2, 3, 3),
]
COMPOSERS = [
    each
    for collective in COLLECTIVES
    for name in plait.algorithms.names(collective)
    if isinstance(each := plait.algorithms.get(collective, name), Composer)
]


def marked(plan):
    return {
        (plan.rank, lane, index): (step.stable.where, step.stable.number)
        for lane, steps in enumerate(plan.lanes)
        for index, step in enumerate(steps)
        if step.stable
    }


def proved(schedule):
    graph, parts = Graph(schedule), schedule.collective.parts
    found = find_stable(graph, find_order(graph)).items()
    return {(*graph.sites[node],): (at.buffer, at.position // parts) for node, at in found}


def plan_of(view, rank):
    return bind_composition(view, rank, 1, Protocol.simple, 4096, zero_copy=True)


@pytest.mark.parametrize("composer", COMPOSERS, ids=repr)
def test_a_composition_marks_only_what_the_whole_schedule_proves(composer):
    for hosts in LAYOUTS:
        view = View(composer, Topology(hosts), len(hosts) // 2 * composer.collective.has_root)
        allowed = proved(whole_schedule(view))
        for rank in range(len(hosts)):
            assert marked(plan_of(view, rank)).items() <= allowed.items()


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_so_does_a_symmetric_schedule(collective):
    for name in ("one_shot", "two_shot") if collective == "all_reduce" else ("direct",):
        schedule = phase_schedule(plait.algorithms.get(collective, name), 20, 0)
        assert isinstance(schedule, Symmetric)
        allowed = proved(written_out(schedule))
        for rank in (0, 7):
            found = marked(bind(schedule, rank, Protocol.simple, 4096, zero_copy=True))
            assert found.items() <= allowed.items() and bool(found) == (name != "one_shot")


@pytest.mark.parametrize(
    ("collective", "name"),
    [
        ("all_reduce", "hierarchical_two_shot"),
        ("all_gather", "hierarchical"),
        ("all_gather", "hierarchical_direct"),
        ("broadcast", "hierarchical_chain"),
    ],
)
def test_all_that_these_send_between_hosts_is_stable_in_a_large_job(collective, name):
    topology = Topology(tuple(rank // 8 for rank in range(1024)))
    plan = plan_of(View(plait.algorithms.get(collective, name), topology), 8)
    far = [
        step
        for steps in plan.lanes
        for step in steps
        if any(to.where is Where.WIRE and to.number // 8 != 1 for to in step.targets)
    ]
    assert far and all(step.stable for step in far)


def test_a_result_vouches_for_no_payload_that_also_left_another_way():
    view = View(plait.algorithms.get("all_reduce", "hierarchical_two_shot"), Topology((0, 0, 1, 1)))
    whole, sweeps = view(0), expand(view, 0)
    send = sweeps[0]
    assert 0 in find_stable_sweeps(whole, sweeps)
    twice = send._replace(targets=(*send.targets, Wire(3, 0)))
    assert 0 not in find_stable_sweeps(whole, [twice, *sweeps[1:]])
    assert 0 not in find_stable_sweeps(
        whole, [send, send._replace(targets=(Wire(3, 0),)), *sweeps[1:]]
    )
