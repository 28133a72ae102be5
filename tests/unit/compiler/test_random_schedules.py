"""The verifier and a plain interpreter must agree, on right schedules and on mutants of them."""

import random
from collections import Counter
from dataclasses import replace

import plait
from plait.compiler.passes.recall import recall_loans
from plait.language.collectives import COLLECTIVES
from plait.language.places import Buffer, Place
from plait.language.schedule import Action, Wire
from tests.unit.compiler.interpreter import fault_of
from tests.unit.compiler.programs import random_algorithm

BUILT_IN = [plait.algorithms.get(c, n) for c in COLLECTIVES for n in plait.algorithms.names(c)]


def right_schedule(rng):
    ranks = rng.randint(2, 5)
    algorithm = rng.choice([rng.choice(BUILT_IN), random_algorithm(rng.getrandbits(32), ranks)])
    root, channels = rng.randrange(ranks), rng.choice([1, 1, 2])
    schedule = plait.compile(algorithm, ranks, root=root, channels=channels)
    hosts = [rng.randrange(2) for _ in range(ranks)]
    return rng.choice([schedule, recall_loans(schedule, lambda a, b: hosts[a] == hosts[b])])


def changed_operand(operand, ranks, rng):
    if isinstance(operand, Place):
        moved = Place(operand.buffer, max(0, operand.position + rng.choice([-1, 1])))
        return rng.choice([moved, Place(rng.choice(list(Buffer)), operand.position)])
    elsewhere = replace(operand, peer=rng.randrange(ranks))
    return rng.choice([elsewhere, replace(operand, channel=operand.channel ^ 1)])


def changed_step(step, own, ranks, rng):
    if rng.random() < 0.1:
        return replace(step, chunks=step.chunks + rng.choice([-1, 1]))
    choice = rng.randrange(5)
    if choice == 0 and step.after:
        return replace(step, after=step.after[1:])
    if choice <= 1:
        lane = rng.randrange(len(own))
        return replace(step, after=(*step.after, (lane, rng.randrange(len(own[lane]) or 1))))
    side = rng.choice(["sources", "targets"])
    operands = list(getattr(step, side))
    if not operands:
        return step
    index = rng.randrange(len(operands))
    if choice == 2 or step.action is not Action.MOVE:
        operands[index] = changed_operand(operands[index], ranks, rng)
    elif choice == 3:
        del operands[index]
    else:
        extra = Place(rng.choice(list(Buffer)), rng.randrange(2))
        operands.append(rng.choice([operands[index], extra, extra, Wire(rng.randrange(ranks), 0)]))
        rng.shuffle(operands)
    return replace(step, **{side: tuple(operands)})


def mutant(schedule, rng):
    lanes = [[list(lane) for lane in own] for own in schedule.lanes]
    rank, number, index = rng.choice([site for site, _ in schedule.steps()])
    own, lane = lanes[rank], lanes[rank][number]
    choice = rng.randrange(8)
    if choice == 0:
        del lane[index]
    elif choice == 1:
        lane.insert(index, lane[index])
    elif choice == 2:
        lane.insert(rng.randrange(len(lane)), lane.pop(index))
    elif choice == 3:
        own.append([])
        rng.choice(own).append(lane.pop(index))
    else:
        lane[index] = changed_step(lane[index], own, len(lanes), rng)
    return replace(schedule, lanes=tuple(tuple(map(tuple, own)) for own in lanes))


def verifiers_fault(schedule):
    try:
        plait.verify(schedule)
    except plait.VerificationError as error:
        return error.fault
    return None


def test_random_programs_compile_to_right_schedules(soak):
    for seed in range(200 * soak):
        rng = random.Random(seed)
        schedule = right_schedule(rng)
        assert (verifiers_fault(schedule), fault_of(schedule, rng)) == (None, None), seed


def test_random_mutants_get_the_interpreters_verdict(soak):
    verdicts = Counter()
    for seed in range(150 * soak):
        rng = random.Random(seed)
        schedule = right_schedule(rng)
        for _ in range(20):
            changed = mutant(schedule, rng)
            proved, observed = verifiers_fault(changed), fault_of(changed, rng)
            assert (proved is None) == (observed is None), (
                f"{seed}: {proved}, {observed}\n{changed}"
            )
            verdicts[proved] += 1
    assert set(verdicts) == {None, "malformed", "deadlock", "race", "unwritten", "input", "result"}
