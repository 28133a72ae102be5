"""A few rounds of the chaos test. `python -m tests.long.chaos` plays as many as you like."""

import pytest

from tests.long.chaos import rounds, script
from tests.long.chaos.summary import Summary

SEEDS = range(20)
AT_ONCE = 6


@pytest.fixture(scope="module")
def outcomes(request):
    """The selected rounds all begin now, because each mostly waits."""
    tests = [item for item in request.session.items if item.originalname == "test_a_round"]
    seeds = [item.callspec.params["seed"] for item in tests]
    with rounds.workers(min(AT_ONCE, len(seeds)) or 1) as pool:
        yield {s: pool.apply_async(rounds.play_if_possible, [script.write(s)]) for s in seeds}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_round(seed, outcomes):
    outcome = outcomes[seed].get(timeout=280)
    if isinstance(outcome, str):
        pytest.skip(outcome)
    assert not outcome.findings, str(outcome)


def test_most_rounds_were_judged_by_every_rule(outcomes):
    summary = Summary()
    for outcome in (each.get(timeout=280) for each in outcomes.values()):
        summary.skip(outcome) if isinstance(outcome, str) else summary.add(outcome)
    assert not summary.is_too_lenient(), str(summary)


def test_the_rounds_have_every_layout_fault_and_moment():
    scripts = [script.write(seed) for seed in SEEDS]
    faults = [fault for each in scripts for fault in each.faults]
    assert scripts == [script.write(seed) for seed in SEEDS]
    assert {each.layout for each in scripts} == script.LAYOUTS.keys()
    assert {fault.kind for fault in faults} == script.KINDS.keys()
    assert {fault.moment for fault in faults} == script.DELAYS.keys()
