"""A user's own algorithms and collectives, on the engine."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH
from plait.language.places import Place
from plait.language.schedule import Action, Step, Wire
from tests.support import job


class Shift(plait.Collective):
    """Each rank ends with its left neighbour's input."""

    def input_blocks(self, rank):
        return [rank]

    def output_blocks(self, rank):
        return [(rank - 1) % self.ranks]


class SumForTheLast(plait.Collective):
    def input_blocks(self, rank):
        return [0] if rank < self.ranks - 1 else []

    def output_blocks(self, rank):
        return [] if rank < self.ranks - 1 else [0]


@plait.algorithm(Shift, chunks=1)
def shift(p):
    for rank in p.ranks:
        p.chunk(rank, INPUT, 0).copy((rank + 1) % p.size, OUTPUT, 0)


@plait.algorithm(SumForTheLast, chunks=1)
def sum_for_the_last(p):
    *others, last = p.ranks
    p.reduce([p.chunk(rank, INPUT, 0) for rank in others], into=p.chunk(last, OUTPUT, 0))


@plait.algorithm(plait.AllReduce, chunks=1)
def own_first(p):
    for rank in p.ranks:
        inputs = [p.chunk((rank + hop) % p.size, INPUT, 0) for hop in p.ranks]
        p.reduce(inputs, into=p.chunk(rank, OUTPUT, 0))


@plait.algorithm(plait.AllReduce, chunks=1)
def reads_its_input_late(p):
    for rank in p.ranks:
        p.chunk((rank + 1) % p.size, INPUT, 0).copy(rank, OUTPUT, 0)
    for rank in p.ranks:
        held = p.chunk(rank, OUTPUT, 0)
        inputs = [held if r == (rank + 1) % p.size else p.chunk(r, INPUT, 0) for r in p.ranks]
        p.reduce(inputs, into=held)


@plait.algorithm(plait.AllToAll)
def through_rank_zero(p):
    for sender in p.ranks:
        for receiver in p.ranks:
            hub = p.chunk(sender, INPUT, receiver).copy(0, SCRATCH, sender * p.size + receiver)
            hub.copy(receiver, OUTPUT, sender)


def own_schedules(comm):
    base = np.arange(200_000.0).reshape(-1, 2)
    x = base + comm.rank
    assert np.array_equal(comm.run(plait.compile(shift, 3), x), base + (comm.rank - 1) % 3)

    schedule = plait.compile(sum_for_the_last, 3, channels=2)
    if comm.rank == 2:
        assert np.array_equal(comm.run(schedule, None, out=x.copy(), op="avg"), base + 0.5)
    else:
        assert comm.run(schedule, x, op="avg") is None

    schedule = plait.compile(reads_its_input_late, 3)
    assert not plait.verify(schedule).in_place
    assert comm.run(schedule, x) is x and np.array_equal(x, 3 * base + 3)

    with pytest.warns(UserWarning, match="own_first may give ranks different bits"):
        assert comm.all_reduce(np.ones(5), algorithm=own_first).tolist() == [3] * 5

    assert comm.all_to_all(np.full(3, comm.rank), algorithm=through_rank_zero).tolist() == [0, 1, 2]
    uneven = comm.all_to_all(
        np.full(3, comm.rank), send_counts=[0, 2, 1], algorithm=through_rank_zero
    )
    assert uneven.tolist() == [[], [0, 0, 1, 1, 2, 2], [0, 1, 2]][comm.rank]

    with pytest.raises(plait.VerificationError):
        comm.run(replace(schedule, lanes=schedule.lanes[::-1]), x)
    comm.barrier()


@job.every_layout
def test_own_schedules_run_and_wrong_ones_do_not(transport):
    job.run(3, own_schedules, env=transport)


def python_calls(comm):
    arrays = [np.ones(3**power, np.float32) for power in range(14)]
    comm.all_reduce(arrays[0])
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    for x in arrays:
        comm.all_reduce(x)
    sys.setprofile(None)
    return calls


def test_a_new_length_runs_no_python():
    assert job.run(2, python_calls) == [[], []]


@plait.algorithm(plait.AllReduce, chunks=1)
def hands_on_a_sum_that_it_does_not_keep(p):
    own, near, far = (p.chunk(rank, INPUT, 0) for rank in p.ranks)
    part = p.reduce([own, far], into=p.chunk(0, SCRATCH, 0))
    held = part.copy(1, SCRATCH, 0)
    p.reduce([held, near], into=p.chunk(1, OUTPUT, 0))
    p.reduce([held, near], into=p.chunk(1, SCRATCH, 1)).copy(0, OUTPUT, 0)
    p.reduce([part, near], into=p.chunk(2, OUTPUT, 0))


def sums_sent_near_and_far(comm):
    """The near rank writes its answer into the memory that the sum came in."""
    base = np.arange(8192.0)
    for turn in range(2000):
        x, out = base + turn * comm.rank, np.empty_like(base)
        comm.all_reduce(x, out=out, algorithm=hands_on_a_sum_that_it_does_not_keep)
        assert np.array_equal(out, 3 * (base + turn)), turn


def test_one_sum_goes_both_through_shared_memory_and_over_a_wire():
    job.run(3, sums_sent_near_and_far, env=job.two_hosts)


def sum_for_nothing(comm):
    def move(sources, target):
        return Step(Action.MOVE, sources, (target,))

    def lane(rank):
        own, peer = Place(INPUT, rank), Wire(1 - rank, 0)
        return (
            move((Place(INPUT, 1 - rank),), peer),
            move((own, own), Place(SCRATCH, 0)),
            move((own,), Place(OUTPUT, rank)),
            move((peer,), Place(OUTPUT, 1 - rank)),
        )

    schedule = plait.Schedule("dead_sum", plait.AllToAll(2), ((lane(0),), (lane(1),)))
    with pytest.raises(ValueError, match="dead_sum reduces chunks, but all_to_all has no operator"):
        comm.all_to_all(np.ones(326, np.float32), algorithm=schedule)
    assert comm.all_to_all(np.full(2, comm.rank)).tolist() == [0, 1]


def test_a_sum_in_a_collective_without_an_operator_is_refused():
    job.run(2, sum_for_nothing)
