import pytest

import plait
from plait import algorithms
from plait.language.collectives import COLLECTIVES
from plait.language.schedule import Wire


def programs(collective):
    names = algorithms.names(collective)
    return [name for name in names if isinstance(algorithms.get(collective, name), plait.Algorithm)]


@pytest.mark.parametrize(
    ("collective", "name"), [(c, name) for c in COLLECTIVES for name in programs(c)]
)
def test_every_algorithm_is_right_for_any_rank_count(collective, name):
    for ranks in (*range(1, 10), 13, 16, 17):
        for root in {0, ranks // 2, ranks - 1} if COLLECTIVES[collective].has_root else {0}:
            verdict = plait.verify(
                plait.compile(algorithms.get(collective, name), ranks, root=root)
            )
            assert verdict.same_bits
            assert verdict.in_place


def peers(schedule, rank):
    operands = (o for lane in schedule.lanes[rank] for s in lane for o in (*s.sources, *s.targets))
    return {operand.peer for operand in operands if isinstance(operand, Wire)}


@pytest.mark.parametrize(
    ("collective", "name", "expected"),
    [
        ("all_reduce", "ring", {1, 7}),
        ("all_reduce", "recursive_doubling", {1, 2, 4}),
        ("all_reduce", "recursive_halving", {1, 2, 4}),
        ("all_reduce", "two_shot", {1, 2, 3, 4, 5, 6, 7}),
        ("broadcast", "binomial", {1, 2, 4}),
        ("reduce", "binomial", {1, 2, 4}),
    ],
)
def test_rank_zero_of_eight_talks_to_the_textbooks_peers(collective, name, expected):
    assert peers(plait.compile(algorithms.get(collective, name), 8), 0) == expected


def test_only_single_step_algorithms_round_once():
    def rounds_once(name):
        return plait.verify(plait.compile(algorithms.get("all_reduce", name), 4)).rounds_once

    assert list(filter(rounds_once, programs("all_reduce"))) == ["one_shot", "two_shot", "star"]


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"no algorithm 'rung': choose from one_shot, two_shot"):
        algorithms.get("all_reduce", "rung")
    with pytest.raises(ValueError, match="unknown collective 'allreduce'"):
        algorithms.names("allreduce")
