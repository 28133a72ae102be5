"""The proof of what a composition runs: faults planted after lane assignment must be refused."""

import random
from collections import Counter, defaultdict

import pytest

import plait
from plait.compiler import expansion
from plait.compiler.composition_binding import bind_composition, whole_schedule
from plait.compiler.expansion import expand, verify_sweeps
from plait.compiler.passes.quantization import choose_conversions
from plait.compiler.plan import Precision, Protocol, Where
from plait.language.bundles import Bundle, bits, mask_of
from plait.language.composition import Conversions, View
from plait.language.schedule import Wire
from plait.language.sweeps import GIVEN, MADE, Store
from plait.topology import Topology

LARGE = Topology(tuple(rank // 8 for rank in range(16384)))
SMALL = Topology((0, 0, 0, 1, 1, 2, 2))


def view_of(collective, name, topology, form="exact"):
    view = View(plait.algorithms.get(collective, name), topology)
    conversions = Conversions(widens=form == "widened")
    if form == "quantized":
        conversions = choose_conversions(view(0), topology)
    return View(view.composer, topology, 0, conversions)


def changed(sweeps, applies, change):
    """The sweeps, once for each one that the fault applies to."""
    for at, sweep in enumerate(sweeps):
        if applies(sweep):
            yield [*sweeps[:at], sweep._replace(**change(sweep, at)), *sweeps[at + 1 :]]


def sends(sweep):
    return isinstance(sweep.targets[-1], Wire)


def without_last(mask):
    return mask ^ 1 << mask.bit_length() - 1


def lanes_shared(sweeps):
    """For the sends whose connection another sweep uses too."""
    uses = Counter(sweep.targets[-1] for sweep in sweeps if sends(sweep))
    return lambda sweep: uses[sweep.targets[-1]] > 1


def swapped(sweeps):
    for at in range(len(sweeps) - 1):
        if sends(sweeps[at]) and sends(sweeps[at + 1]):
            yield [*sweeps[:at], sweeps[at + 1], sweeps[at], *sweeps[at + 2 :]]


def other_peer(sweep, _):
    *others, wire = sweep.targets
    return {"targets": (*others, Wire(wire.peer ^ 1, wire.channel))}


FAULTS = {
    "a dependency is lost": (
        lambda all_: changed(all_, lambda s: s.after, lambda s, _: {"after": s.after[1:]}),
        "nothing makes one of these wait",
    ),
    "scratch is reused too soon": (
        lambda all_: changed(all_, lambda s: s.behind, lambda s, _: {"behind": s.behind[1:]}),
        "scratch of the slice before",
    ),
    "a dependency points ahead": (
        lambda all_: changed(
            all_, lambda s: s is not all_[-1], lambda s, at: {"after": (*s.after, at + 1)}
        ),
        "may come later",
    ),
    "two lanes share a connection": (
        lambda all_: changed(all_, lanes_shared(all_), lambda s, _: {"lane": 999}),
        "two lanes use one connection",
    ),
    "a message goes to another peer": (lambda all_: changed(all_, sends, other_peer), ""),
    "a chunk is left out": (
        lambda all_: changed(
            all_,
            lambda s: s.bundle.columns.bit_count() > 1,
            lambda s, _: {"bundle": Bundle(s.bundle.rows, without_last(s.bundle.columns))},
        ),
        "",
    ),
    "a sum is read from the input": (
        lambda all_: changed(
            all_, lambda s: s.sources == (MADE,), lambda s, _: {"sources": (GIVEN,)}
        ),
        "does not hold the value",
    ),
    "a result is stored elsewhere": (
        lambda all_: changed(
            all_, lambda s: s.targets == (MADE,), lambda s, _: {"targets": (Store(99),)}
        ),
        "",
    ),
    "an average is divided in the wrong step": (
        lambda all_: changed(
            all_, lambda s: len(s.sources) > 1, lambda s, _: {"completes": not s.completes}
        ),
        "an average must be divided",
    ),
    "two sends change places": (swapped, ""),
    "the last sweep is lost": (lambda all_: [all_[:-1]], ""),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("topology", [SMALL, LARGE], ids=str)
def test_a_fault_in_the_finished_lanes_is_refused(fault, topology):
    plant, message = FAULTS[fault]
    planted = 0
    for collective, name, form in [
        ("all_reduce", "hierarchical", "exact"),
        ("reduce_scatter", "hierarchical_direct", "widened"),
        ("all_reduce", "hierarchical_two_shot", "quantized"),
        ("all_reduce", "relay_pairwise", "exact"),
    ]:
        view = view_of(collective, name, topology, form)
        wrong = list(plant(expand(view, 3)))
        for sweeps in wrong if topology is SMALL else wrong[:: max(len(wrong) // 3, 1)]:
            planted += 1
            with pytest.raises(plait.VerificationError, match=message or None):
                verify_sweeps(view(3), sweeps)
    assert planted


def test_a_plan_is_made_only_of_lanes_that_were_proved(monkeypatch):
    assign = expansion.assign_sweep_lanes

    def forgetful(whole, sweeps):
        return [sweep._replace(after=()) for sweep in assign(whole, sweeps)]

    monkeypatch.setattr(expansion, "assign_sweep_lanes", forgetful)
    with pytest.raises(plait.VerificationError) as refusal:
        bind_composition(view_of("all_gather", "butterfly", LARGE), 9999, 1, Protocol.simple, 4096)
    assert refusal.value.fault == "race"


@pytest.mark.parametrize("name", ["hierarchical_one_shot", "hierarchical_two_shot"])
def test_a_widened_sum_is_wide_exactly_while_it_is_partial(name):
    view = view_of("all_reduce", name, Topology((0, 0, 1, 1)), "widened")
    assert plait.verify(whole_schedule(view)).same_bits
    plan = bind_composition(view, 0, 1, Protocol.simple, 4096)
    steps = [step for lane in plan.lanes for step in lane]
    first, *_, last = sorted((s for s in steps if len(s.sources) > 1), key=lambda s: s.divisor)
    assert first.quantizes and not any(source.quantized for source in first.sources)
    assert not last.quantizes and all(source.quantized for source in last.sources)
    assert not any(o.quantized for s in steps for o in s.targets if o.where is Where.OUTPUT)


def test_bundles_behave_as_sets():
    rng = random.Random(0)

    def chunks(bundle):
        return {(row, column) for row in bits(bundle.rows) for column in bits(bundle.columns)}

    for _ in range(200):
        sets = [rng.sample(range(30), rng.randrange(30)) for _ in range(6)]
        assert [list(bits(mask_of(each))) for each in sets] == list(map(sorted, sets))
        one, *others = (Bundle(mask_of(sets[k]), mask_of(sets[k + 1])) for k in (0, 2, 4))
        rest = [chunk for each in one.without(others) for chunk in chunks(each)]
        assert sorted(rest) == sorted(chunks(one).difference(*map(chunks, others)))


@pytest.mark.parametrize(
    ("collective", "name", "form"),
    [
        ("all_to_all", "hierarchical", "exact"),
        ("reduce_scatter", "hierarchical", "exact"),
        ("all_reduce", "hierarchical_two_shot", "widened"),
        ("all_reduce", "relay_pairwise", "quantized"),
    ],
)
def test_a_bound_plan_takes_no_scratch_that_the_slice_before_still_uses(collective, name, form):
    precision = Precision.fp8 if form == "quantized" else Precision.exact
    view = view_of(collective, name, SMALL, form)
    plan = bind_composition(view, 3, 2, Protocol.simple, 4096, precision=precision)
    writers, users = {}, defaultdict(dict)
    for lane, steps in enumerate(plan.lanes):
        for index, step in enumerate(steps):
            for each in step.sources + step.targets:
                if each.where is Where.SCRATCH:
                    assert each.number + (each.quantized and plan.widens) < plan.scratch_chunks
                    users[each.number][lane] = index
                    if each in step.targets:
                        writers.setdefault(each.number, []).append((lane, index))

    def waits_for_all(chunk, lane, index):
        waits = [wait for step in plan.lanes[lane][: index + 1] for wait in step.after if wait.lag]
        return all(
            other == lane or any(wait.lane == other and wait.step >= last for wait in waits)
            for other, last in users[chunk].items()
        )

    assert any(len(lanes) > 1 for lanes in users.values())
    for chunk, sites in writers.items():
        assert any(waits_for_all(chunk, *site) for site in sites)
