"""One small wrong schedule for each thing that the verifier proves."""

import numpy as np
import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH
from plait.language.places import Place
from plait.language.schedule import Action, Schedule, Step, Wire

IN, OUT, SPARE = Place(INPUT, 0), Place(OUTPUT, 0), Place(SCRATCH, 0)
TO_0, TO_1 = Wire(0, 0), Wire(1, 0)


def move(sources, targets, after=()):
    return Step(Action.MOVE, tuple(sources), tuple(targets), tuple(after))


def all_reduce(first, second=None):
    second = second or [[move([IN], [TO_0]), move([TO_0, IN], [OUT])]]
    lanes = tuple(tuple(map(tuple, own)) for own in (first, second))
    return Schedule("mine", plait.AllReduce(2), lanes)


def failure(schedule):
    with pytest.raises(plait.VerificationError) as caught:
        plait.verify(schedule)
    error = caught.value
    assert f"rank {error.rank}, lane {error.lane}, step {error.step}" in str(error)
    return (error.fault, error.rank, error.lane, error.step, error.chunk), str(error)


SEND = move([IN], [TO_1])


def test_the_schedule_that_the_others_are_made_from_is_right():
    verdict = plait.verify(all_reduce([[SEND, move([IN, TO_1], [OUT])]]))
    assert (verdict.same_bits, verdict.rounds_once, verdict.in_place) == (True, True, True)


def test_a_missing_contribution():
    where, text = failure(all_reduce([[SEND, move([TO_1], [OUT])]]))
    assert where == ("result", 0, 0, 1, "output[0]")
    assert "without the contribution of rank 0" in text


def test_a_contribution_counted_twice():
    where, text = failure(all_reduce([[SEND, move([IN, TO_1, IN], [OUT])]]))
    assert where == ("result", 0, 0, 1, "output[0]")
    assert "rank 0 more than once" in text


def test_a_read_of_an_unwritten_chunk():
    where, _ = failure(all_reduce([[SEND, move([SPARE, TO_1], [OUT])]]))
    assert where == ("unwritten", 0, 0, 1, "scratch[0]")


def test_a_write_to_the_input():
    where, _ = failure(all_reduce([[SEND, move([IN, TO_1], [OUT, IN])]]))
    assert where == ("input", 0, 0, 1, "input[0]")


def test_a_race_between_lanes():
    def lanes(after):
        return [[SEND, move([TO_1], [SPARE])], [move([IN, SPARE], [OUT], after)]]

    assert plait.verify(all_reduce(lanes([(0, 1)]))).same_bits
    (fault, rank, _, _, chunk), text = failure(all_reduce(lanes([])))
    assert (fault, rank, chunk) == ("race", 0, "scratch[0]")
    assert "lane 0, step 1" in text and "lane 1, step 0" in text


def test_a_write_to_a_chunk_that_is_on_loan():
    lend, reclaim = Step(Action.LEND, (SPARE,), (TO_1,)), Step(Action.RECLAIM, (TO_1,), ())
    first, overwrite, last = move([IN], [SPARE]), move([TO_1], [SPARE]), move([IN, SPARE], [OUT])
    assert plait.verify(all_reduce([[first, lend, reclaim, overwrite, last]])).same_bits
    where, _ = failure(all_reduce([[first, lend, overwrite, reclaim, last]]))
    assert where == ("race", 0, 0, 2, "scratch[0]")


def test_both_ranks_receive_first():
    lanes = [[[move([IN, peer], [OUT]), move([IN], [peer])]] for peer in (TO_1, TO_0)]
    (fault, *_), text = failure(all_reduce(*lanes))
    assert fault == "deadlock"
    assert "rank 1, lane 0, step 1" in text


@pytest.mark.parametrize(("messages", "fits"), [(2, True), (3, False)])
def test_a_deadlock_that_only_bounded_buffers_have(messages, fits):
    def lanes(peer):
        receives = [move([peer], [SPARE])] * messages
        return [[move([IN], [peer])] * messages + receives + [move([IN, SPARE], [OUT])]]

    schedule = all_reduce(lanes(TO_1), lanes(TO_0))
    if fits:
        assert plait.verify(schedule).in_place
    else:
        assert failure(schedule)[0][0] == "deadlock"


def test_different_bits_are_a_verdict_of_their_own():
    @plait.algorithm(plait.AllReduce, chunks=1)
    def own_first(p):
        for rank in p.ranks:
            inputs = [p.chunk((rank + hop) % p.size, INPUT, 0) for hop in p.ranks]
            p.reduce(inputs, into=p.chunk(rank, OUTPUT, 0))

    verdict = plait.verify(plait.compile(own_first, 3))
    assert not verdict.same_bits
    assert "ranks 0 and 1 reduce output[0] in different orders" in str(verdict)


def test_a_schedule_that_reads_its_input_late_is_not_in_place():
    assert not plait.verify(all_reduce([[move([IN, TO_1], [OUT]), SEND]])).in_place


def test_reduce_scatter_then_all_gather_counts_no_rank_twice():
    def composed(gathers_by_reducing):
        @plait.algorithm(plait.AllReduce)
        def both(p):
            for owner in p.ranks:
                shares = [p.chunk(rank, INPUT, owner) for rank in p.ranks]
                total = p.reduce(shares, into=p.chunk(owner, SCRATCH, 0))
                for rank in p.ranks:
                    operands = [total, shares[rank]] if gathers_by_reducing else [total]
                    p.reduce(operands, into=p.chunk(rank, OUTPUT, owner))

        return both

    assert plait.verify(plait.compile(composed(False), 4)).same_bits
    with pytest.raises(plait.VerificationError, match="more than once"):
        plait.compile(composed(True), 4)


@pytest.mark.parametrize(("inputs", "outputs"), [([0, 0], [0]), ([-1], [-1]), ([0], [1])])
def test_a_contract_that_says_nothing_is_refused(inputs, outputs):
    class Odd(plait.Collective):
        def input_blocks(self, rank):
            return inputs

        def output_blocks(self, rank):
            return outputs

    with pytest.raises(plait.VerificationError, match="Odd on 1 rank is no contract"):
        plait.verify(Schedule("mine", Odd(1), (((move([IN], [OUT]),),),)))


def test_an_error_names_chunks_as_the_author_does():
    @plait.algorithm(plait.AllReduce, chunks=1)
    def slip(p):
        p.chunk(0, SCRATCH, 7).copy(0, OUTPUT, 0)

    with pytest.raises(plait.VerificationError, match=r"reads scratch\[7\]"):
        plait.compile(slip, np.int64(2), channels=2)
