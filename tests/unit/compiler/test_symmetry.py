"""A schedule that is proved from rank 0's steps must satisfy the verifier when written out."""

import random
from dataclasses import replace

import pytest

import plait
from plait import INPUT, OUTPUT, algorithms
from plait.compiler.binding import bind
from plait.compiler.passes.channels import split_channels
from plait.compiler.passes.pipeline import lower, lower_compactly
from plait.compiler.passes.recall import recall_loans
from plait.compiler.plan import Protocol
from plait.language.collectives import COLLECTIVES
from plait.language.places import Place
from plait.language.schedule import Wire
from plait.language.symmetry import Symmetric, SymmetricAlgorithm, owners, symmetric, written_out
from tests.unit.compiler.test_compositions import label, messages

EVERY = [algorithms.get(each, name) for each in COLLECTIVES for name in algorithms.names(each)]
SYMMETRIC = [each for each in EVERY if isinstance(each, SymmetricAlgorithm)]


@pytest.mark.parametrize("algorithm", SYMMETRIC, ids=label)
@pytest.mark.parametrize("ranks", [3, 4, 7])
def test_rank_zero_stands_for_all(algorithm, ranks):
    compact, flat = lower_compactly(algorithm, ranks, 0), lower(algorithm.trace(ranks))
    assert isinstance(compact, Symmetric)
    assert messages(written_out(compact)) == messages(flat)
    assert plait.verify(compact) == plait.verify(flat)
    for schedule in (compact, recall_loans(compact), split_channels(compact, ranks)):
        whole = written_out(schedule)
        assert plait.verify(whole) == plait.verify(schedule)
        for rank in range(ranks):
            own, usual = (bind(each, rank, Protocol.simple, 4096) for each in (schedule, whole))
            assert own.lanes == usual.lanes


def test_sums_that_each_rank_starts_with_its_own_input_have_different_bits():
    @symmetric
    @plait.algorithm(plait.AllReduce, chunks=1)
    def own_first(p):
        for rank in owners(p):
            total = p.chunk(rank, INPUT, 0)
            for step in range(1, p.size):
                other = p.chunk((rank + step) % p.size, INPUT, 0)
                total = p.reduce([total, other], into=p.chunk(rank, OUTPUT, 0))

    verdict = plait.verify(lower_compactly(own_first, 4, 0))
    assert not verdict.same_bits and not verdict.in_rank_order


def damaged(schedule, rng):
    lanes = [list(lane) for lane in schedule.lanes[0]]
    lane, ranks = rng.choice(lanes), schedule.collective.ranks
    step = lane[at := rng.randrange(len(lane))]

    def other(operand):
        if rng.random() < 0.6:
            return operand
        if isinstance(operand, Place):
            return Place(operand.buffer, rng.randrange(ranks))
        return Wire(rng.randrange(ranks), operand.channel)

    match rng.randrange(4):
        case 0:
            lane.insert(rng.randrange(len(lane)), lane.pop(at))
        case 1:
            lane[at] = replace(step, after=())
        case 2:
            lane[at] = replace(step, sources=tuple(map(other, step.sources)))
        case 3:
            lane[at] = replace(step, targets=tuple(map(other, step.targets)))
    return replace(schedule, lanes=(tuple(map(tuple, lanes)),))


def test_the_proof_by_symmetry_claims_no_more_than_the_verifier(soak):
    refused = 0
    for seed in range(600 * soak):
        rng = random.Random(seed)
        right = lower_compactly(rng.choice(SYMMETRIC), rng.choice([3, 4, 5]), 0)
        schedule = damaged(rng.choice([right, recall_loans(right)]), rng)
        try:
            claim = plait.verify(schedule)
        except plait.VerificationError:
            refused += 1
            continue
        whole = plait.verify(written_out(schedule))
        for fact in ("same_bits", "rounds_once", "in_place", "in_rank_order"):
            assert getattr(claim, fact) <= getattr(whole, fact), (seed, fact)
    assert refused > 100 * soak
