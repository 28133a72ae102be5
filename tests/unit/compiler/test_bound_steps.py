"""The last proof of a composition: faults planted in the engine's own numbers must be refused."""

from array import array
from graphlib import TopologicalSorter
from itertools import permutations, product

import pytest

import plait
from plait.compiler.composition_binding import bind_composition
from plait.compiler.expansion import expand
from plait.compiler.plan import Protocol, SweptDependency, SweptLanes, Where
from plait.compiler.sweep_binding import Layout
from plait.compiler.verifier.bound_steps import check_bound_steps
from plait.topology import Topology
from tests.unit.compiler.test_sweeps import LARGE, SMALL, changed, view_of

CALLS = [
    ("all_reduce", "hierarchical", "exact"),
    ("all_gather", "butterfly", "exact"),
    ("all_to_all", "hierarchical", "exact"),
    ("reduce_scatter", "hierarchical_direct", "widened"),
    ("all_reduce", "relay_pairwise", "quantized"),
]


def is_ordered(whole, lanes):
    """The same property by brute force, over two slices of a call in place."""
    overlay = whole.collective.overlay(whole.rank)

    def place(operand, step, turn):
        if operand.where is Where.SCRATCH:
            return operand.number
        spot = operand.where, operand.number
        if overlay and spot == (Where.INPUT, overlay[0]):
            spot = Where.OUTPUT, overlay[1]
        return *spot, step.part, turn

    before, touches = {}, {}
    for turn in 0, 1:
        for lane, steps in enumerate(lanes):
            for index, step in enumerate(steps):
                earlier = [(turn - lag, other, at) for other, at, lag in step.after]
                earlier.append(
                    (turn, lane, index - 1) if index else (turn - 1, lane, len(steps) - 1)
                )
                before[turn, lane, index] = [each for each in earlier if each[0] >= 0]
                reads, writes = (
                    {place(each, step, turn) for each in side if each.where is not Where.WIRE}
                    for side in (step.sources, step.targets)
                )
                is_copy = len(step.sources) == 1 and not step.quantizes
                touches[turn, lane, index] = reads, writes - reads if is_copy else writes
    ancestors = {}
    for node in TopologicalSorter(before).static_order():
        ancestors[node] = set(before[node]).union(*map(ancestors.get, before[node]))
    return all(
        one in ancestors[other] or other in ancestors[one]
        for one, other in permutations(touches, 2)
        if touches[one][1] & (touches[other][0] | touches[other][1])
    )


def without_a_wait(sweeps):
    for at, sweep in enumerate(sweeps):
        for lost in range(len(sweep.after)):
            after = sweep.after[:lost] + sweep.after[lost + 1 :]
            yield [*sweeps[:at], sweep._replace(after=after), *sweeps[at + 1 :]]


def with_an_earlier_wait(sweeps):
    def earlier(wait):
        if isinstance(wait.steps, int):
            return wait._replace(steps=max(wait.steps - 1, 0))
        return wait._replace(steps=array("I", [max(each - 1, 0) for each in wait.steps]))

    return changed(sweeps, lambda s: s.after, lambda s, _: {"after": (*map(earlier, s.after),)})


def with_shared_scratch(sweeps):
    def in_scratch(sweep):
        return sweep.targets and sweep.targets[0].at(0).where is Where.SCRATCH

    def moved(sweep, _):
        return {"targets": (sweep.targets[0]._replace(codes=Where.SCRATCH), *sweep.targets[1:])}

    return changed(sweeps, in_scratch, moved)


@pytest.mark.parametrize("plant", [without_a_wait, with_an_earlier_wait, with_shared_scratch])
def test_whatever_passes_has_no_race(plant):
    races = 0
    for (collective, name, form), rank in product(CALLS, (0, 2, 3)):
        view = view_of(collective, name, SMALL, form)
        layout = Layout(view(rank), expand(view, rank), 1, False)
        assert is_ordered(view(rank), SweptLanes(layout.lengths, layout.sweeps))
        for sweeps in plant(layout.sweeps):
            if not is_ordered(view(rank), lanes := SweptLanes(layout.lengths, sweeps)):
                races += 1
                with pytest.raises(plait.VerificationError):
                    check_bound_steps(view(rank), lanes, layout.loops)
    assert races > 5


def waiting_for_the_end(layout):
    lane = layout.sweeps[0].lane
    wait = SweptDependency(lane, layout.lengths[lane] - 1)
    return [layout.sweeps[0]._replace(after=(wait,)), *layout.sweeps[1:]]


def in_reverse(layout):
    def mirrored(sweep):
        last = layout.lengths[sweep.lane] - 1
        positions = [sweep.position] if sweep.steps == 1 else sweep.position
        return sweep._replace(position=array("I", [last - each for each in positions]))

    return list(map(mirrored, layout.sweeps))


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (waiting_for_the_end, "deadlock"),
        (in_reverse, "deadlock"),
        (lambda layout: [each._replace(position=0) for each in layout.sweeps], "malformed"),
        (lambda layout: [each._replace(lane=999) for each in layout.sweeps], "malformed"),
    ],
)
def test_steps_must_keep_the_proved_order(plant, fault):
    view = view_of("all_reduce", "hierarchical", SMALL)
    layout = Layout(view(3), expand(view, 3), 2, False)
    with pytest.raises(plait.VerificationError) as refusal:
        check_bound_steps(view(3), SweptLanes(layout.lengths, plant(layout)), layout.loops)
    assert refusal.value.fault == fault


def test_a_large_plan_whose_binding_loses_its_waits_is_refused(monkeypatch):
    monkeypatch.setattr(Layout, "_waits", lambda *_: ())
    view = view_of("all_to_all", "hierarchical", LARGE)
    with pytest.raises(plait.VerificationError, match="of the bound steps"):
        bind_composition(view, 7777, 1, Protocol.simple, 4096)


def test_the_verdict_that_explain_prints_is_of_the_bound_steps(monkeypatch):
    monkeypatch.setattr(Layout, "_waits", lambda *_: ())
    explanation = plait.explain("all_reduce", Topology((0, 1, 2) * 37), 1 << 24)
    with pytest.raises(plait.VerificationError, match="of the bound steps"):
        _ = explanation.verdict
