"""Batches of steps: the pass that makes them, and the proof that does not trust it."""

import random

import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH, VerificationError
from plait.compiler.passes.batching import batch_steps
from plait.compiler.passes.joining import join_lanes
from plait.compiler.passes.pipeline import lower
from plait.compiler.passes.recall import recall_loans
from plait.compiler.verifier.batches import verify_batches
from plait.language.places import Place
from plait.language.schedule import Action, Schedule, Step, Wire
from tests.unit.compiler.programs import random_algorithm


def joined(algorithm, ranks, lanes=1):
    return join_lanes(recall_loans(lower(algorithm.trace(ranks))), lanes)


@pytest.mark.parametrize(
    ("collective", "name", "most", "sizes"),
    [
        ("all_reduce", "two_shot", 16, (7, 1, 7)),
        ("all_reduce", "two_shot", 4, (3, 4, 1, 3, 4)),
        ("all_reduce", "one_shot", 16, (1, 1)),
        ("all_to_all", "direct", 16, (8, 7)),
        ("all_gather", "direct", 16, (8, 7)),
    ],
)
def test_a_direct_algorithm_sends_to_all_peers_in_one_batch(collective, name, most, sizes):
    schedule, found = batch_steps(joined(plait.algorithms.get(collective, name), 8), most)
    assert found == ((sizes,),) * 8
    assert len(verify_batches(schedule, found)) == 8 * len(sizes)


def test_batching_keeps_any_schedule_right(soak):
    larger = 0
    for seed in range(60 * soak):
        rng = random.Random(seed)
        ranks, most = rng.randint(2, 5), rng.choice([2, 8])
        before = joined(random_algorithm(seed, ranks), ranks, rng.choice([1, 8]))
        after, sizes = batch_steps(before, most)
        assert str(plait.verify(after)) == str(plait.verify(before)), seed
        longest = max(map(len, verify_batches(after, sizes)))
        assert longest <= most
        larger += longest > 1
    assert larger > 40 * soak


def move(source, target):
    return Step(Action.MOVE, (source,), (target,))


def broadcast(root_steps, other_steps):
    return Schedule("by_hand", plait.Broadcast(2), ((tuple(root_steps),), (tuple(other_steps),)))


IN, OUT, SPARE = Place(INPUT, 0), Place(OUTPUT, 0), Place(SCRATCH, 0)
TO_ROOT, TO_OTHER = Wire(0, 0), Wire(1, 0)
# The root's own output takes the way over the other rank.
ECHO = broadcast(
    [move(IN, TO_OTHER), move(TO_OTHER, OUT)], [move(TO_ROOT, OUT), move(OUT, TO_ROOT)]
)
TWICE = broadcast(
    [move(IN, OUT), move(IN, TO_OTHER), move(IN, TO_OTHER)],
    [move(TO_ROOT, SPARE), move(TO_ROOT, OUT)],
)
THROUGH_SCRATCH = broadcast(
    [move(IN, SPARE), move(SPARE, OUT), move(IN, TO_OTHER)], [move(TO_ROOT, OUT)]
)
THERE_AND_BACK = broadcast(
    [move(IN, OUT), move(IN, TO_OTHER), move(TO_OTHER, SPARE)],
    [move(TO_ROOT, OUT), move(OUT, TO_ROOT)],
)


@pytest.mark.parametrize(
    ("schedule", "sizes", "fault", "words"),
    [
        (THERE_AND_BACK, [(1, 2), (1, 1)], "deadlock", "waits for"),
        (THROUGH_SCRATCH, [(2, 1), (1,)], "race", r"reads scratch\[0\] in a race"),
        (ECHO, [(2,), (1, 1)], "race", r"writes output\[0\] in a race"),  # Only in place.
        (TWICE, [(1, 2), (1, 1)], "race", "uses the same connection"),
        (TWICE, [(1, 1), (1, 1)], "malformed", "do not cover"),
    ],
)
def test_wrong_batches_of_a_right_schedule_are_refused(schedule, sizes, fault, words):
    assert verify_batches(*batch_steps(schedule, 8))
    with pytest.raises(VerificationError, match=words) as raised:
        verify_batches(schedule, tuple((lane,) for lane in sizes))
    assert raised.value.fault == fault
