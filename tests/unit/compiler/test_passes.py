from textwrap import dedent

import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH, algorithms
from plait.compiler.binding import bind
from plait.compiler.passes.recall import recall_loans
from plait.compiler.plan import Protocol

TWO_SHOT = algorithms.get("all_reduce", "two_shot")


def rank_zero(schedule):
    return dedent(str(schedule).split("rank 0\n", 1)[1].split("\nrank 1\n")[0]).splitlines()


def test_two_shot_becomes_loans_that_are_written_back():
    assert rank_zero(plait.compile(TWO_SHOT, 2)) == [
        "0.0  lend input[1] -> rank 1, reply in output[1]",
        "0.1  reclaim from rank 1 -> output[1]",
        "1.0  reduce input[0] + rank 1 -> output[0], back to rank 1",
    ]


def test_recalled_loans_are_messages_with_a_channel_for_replies():
    assert rank_zero(recall_loans(plait.compile(TWO_SHOT, 2), lambda a, b: False)) == [
        "0.0  send input[1] -> rank 1",
        "0.1  receive rank 1/1 -> output[1]",
        "1.0  reduce input[0] + rank 1 -> output[0], rank 1/1",
    ]


def test_a_ring_passes_partial_sums_on_without_storing_them():
    schedule = plait.compile(algorithms.get("all_reduce", "ring"), 4)
    assert "reduce rank 3 + input[2] -> rank 1" in str(schedule)
    assert "scratch" not in str(schedule)


def test_one_shot_sends_before_it_overwrites_in_place():
    assert rank_zero(plait.compile(algorithms.get("all_reduce", "one_shot"), 3)) == [
        "0.0  send input[0] -> rank 1, rank 2",
        "1.0  reduce input[0] + rank 1 + rank 2 -> output[0]  (after 0.0)",
    ]


def test_channels_copy_the_lanes():
    one, three = (plait.compile(TWO_SHOT, 4, channels=count) for count in (1, 3))
    assert (three.channels(), len(three.lanes[0])) == (3, 3 * len(one.lanes[0]))


def test_every_stage_prints():
    texts = plait.stages(TWO_SHOT, 2)
    assert "0:output[0] = 0:input[0] + 1:input[0]" in texts["trace"]
    assert "tick 0  rank 0  send input[1] -> rank 1" in texts["make_messages"]
    assert "reduce input[0] + rank 1 -> output[0], rank 1" in texts["fuse_sends"]
    assert texts["split_channels"] == str(plait.compile(TWO_SHOT, 2))
    plan = bind(plait.compile(TWO_SHOT, 2), 0, Protocol.simple, 4096)
    assert "1.0  move part 0 of input 0 + wire 1 -> output 0, back 1" in str(plan)


def test_lanes_that_share_scratch_take_turns_between_slices():
    @plait.algorithm(plait.Reduce, chunks=1)
    def staged(p):
        first = p.chunk(1, INPUT, 0).copy(0, SCRATCH, 0)
        p.reduce([first, p.chunk(0, INPUT, 0), p.chunk(2, INPUT, 0)], into=p.chunk(0, OUTPUT, 0))

    plan = bind(plait.compile(staged, 3), 0, Protocol.simple, 4096)
    assert "0.0  move part 0 of wire 1 -> scratch 0  (after 1.0 of the slice before)" in str(plan)


@pytest.mark.parametrize(
    ("write", "error", "text"),
    [
        (lambda p: p.chunk(2, INPUT, 0), ValueError, "rank 2 is not among ranks 0 to 1"),
        (lambda p: p.chunk(0, INPUT, 2), ValueError, r"rank 0 has no input\[2\]"),
        (lambda p: p.chunk(0, INPUT, -1), ValueError, "negative"),
        (lambda p: p.chunk(0, "input", 0), TypeError, "INPUT, OUTPUT or SCRATCH"),
        (lambda p: p.reduce([], into=p.chunk(0, OUTPUT, 0)), ValueError, "at least one chunk"),
        (lambda p: p.reduce([1], into=p.chunk(0, OUTPUT, 0)), TypeError, "a chunk of this program"),
    ],
)
def test_a_slip_in_an_algorithm_is_named_where_it_is_made(write, error, text):
    with pytest.raises(error, match=text):
        plait.compile(plait.algorithm(plait.AllReduce)(write), 2)


def test_an_undecorated_function_is_refused():
    with pytest.raises(TypeError, match=r"decorated with @plait\.algorithm"):
        plait.compile(lambda p: None, 2)
