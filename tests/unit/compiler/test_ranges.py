"""Messages of several chunks: in the language, from the pass that joins them, and through XML."""

import pytest

import plait
from plait import INPUT, OUTPUT, SCRATCH, algorithms, topology
from plait.compiler.dataflow import program_of
from plait.compiler.passes.pipeline import lower
from plait.compiler.passes.recall import recall_loans
from plait.language.places import Place
from plait.language.schedule import Action, Step, Wire
from tests.unit.compiler.programs import random_algorithm


def messages(schedule):
    steps = (step for _, step in recall_loans(schedule).steps())
    return sum(isinstance(target, Wire) for step in steps for target in step.targets)


def through_xml(schedule, folder):
    (folder / "schedule.xml").write_text(plait.to_xml(schedule, "rccl", limits=False))
    return plait.load(folder / "schedule.xml")


def for_engine(schedule):
    joined = lower(program_of(schedule, joins=True), keeps_ranges=True)
    plait.verify(joined)
    return joined


@pytest.mark.parametrize(
    ("collective", "name", "ranks", "count"),
    [
        ("all_reduce", "recursive_halving", 32, 2 * 32 * 5),
        ("all_reduce", "recursive_halving", 6, 2 * 4 * 2 + 2 * 2),
        ("all_gather", "bruck", 13, 13 * 4),
        ("reduce_scatter", "bruck", 13, 13 * 4),
        ("all_to_all", "bruck", 13, 13 * 4),
    ],
)
def test_they_send_the_messages_that_their_papers_count(collective, name, ranks, count, tmp_path):
    schedule = plait.compile(algorithms.get(collective, name), ranks)
    loaded = through_xml(schedule, tmp_path)
    assert [messages(each) for each in (schedule, loaded, for_engine(loaded))] == [count] * 3


def test_recursive_halving_has_one_predicted_time_however_it_comes(tmp_path):
    algorithm, cube = algorithms.get("all_reduce", "recursive_halving"), topology.hypercube(5)
    schedule = plait.compile(algorithm, cube)
    forms = (algorithm, schedule, through_xml(schedule, tmp_path))
    first, *others = (plait.simulate(each, cube, 1024).seconds for each in forms)
    assert others == pytest.approx([first] * 2, rel=0.01)


@plait.algorithm(plait.AllGather)
def doubling(p):
    for owner in p.ranks:
        having = [p.chunk(owner, INPUT, 0).copy(owner, OUTPUT, owner)]
        for bit in (1, 2, 4):
            having += [each.copy(each.rank ^ bit, OUTPUT, owner) for each in having]


@plait.algorithm(plait.ReduceScatter)
def halving(p):
    for owner in p.ranks:
        held = {rank: p.chunk(rank, INPUT, owner) for rank in p.ranks}
        for bit in (4, 2, 1):
            into = {rank: p.chunk(rank, SCRATCH, 8 * bit + owner) for rank in held}
            near = (rank for rank in held if rank & bit == owner & bit)
            held = {r: p.reduce([held[r], held[r ^ bit]], into=into[r]) for r in near}
        held[owner].copy(owner, OUTPUT, 0)


@plait.algorithm(plait.Broadcast, chunks=8)
def pipeline(p):
    for index in range(8):
        chunk = p.chunk(0, INPUT, index)
        for rank in p.ranks:
            chunk = chunk.copy(rank, OUTPUT, index)


@pytest.mark.parametrize(("algorithm", "count"), [(doubling, 24), (halving, 24), (pipeline, 56)])
def test_neighbours_are_joined_unless_that_spoils_a_pipeline(algorithm, count):
    schedule = plait.compile(algorithm, 8)
    assert messages(schedule) == count and plait.verify(schedule).in_place
    assert messages(plait.compile(algorithm, 8, channels=2)) == 2 * 56


def test_a_program_that_is_read_back_keeps_its_messages(soak, tmp_path):
    with_ranges = 0
    for seed in range(60 * soak):
        schedule = plait.compile(random_algorithm(seed, 4), 4)
        with_ranges += schedule.most_chunks > 1
        assert messages(for_engine(schedule)) == messages(schedule), seed
        loaded = through_xml(schedule, tmp_path)
        assert messages(for_engine(loaded)) <= messages(loaded), seed
    assert with_ranges > 10


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda p: p.chunk(0, INPUT, 0, count=0), "count must be at least 1"),
        (lambda p: p.chunk(0, INPUT, 3, count=2), r"rank 0 has no input\[3:5\]"),
        (
            lambda p: p.chunk(0, INPUT, 0, count=2).copy(1, OUTPUT, 3),
            r"rank 1 has no output\[3:5\]",
        ),
        (lambda p: p.chunk(0, OUTPUT, 0).reduce(p.chunk(1, INPUT, 0, 2)), "different numbers"),
        (lambda p: p.chunk(0, OUTPUT, 0, 2).copy(0, OUTPUT, 1), "partly overlap"),
    ],
)
def test_a_wrong_range_is_named(write, problem):
    with pytest.raises(ValueError, match=problem):
        plait.compile(plait.algorithm(plait.AllReduce)(write), 4)


def test_the_targets_of_a_step_may_not_partly_overlap():
    def lane(rank):
        own, peer = Place(INPUT, 0), Wire(1 - rank, 0)
        moves = [
            ((own,), (peer,)),
            ((own, peer), (Place(SCRATCH, 0), Place(SCRATCH, 1))),
            ((Place(SCRATCH, 1),), (Place(OUTPUT, 0),)),
        ]
        return (tuple(Step(Action.MOVE, *move, (), 2) for move in moves),)

    schedule = plait.Schedule("overlapping", plait.AllReduce(2, parts=2), (lane(0), lane(1)))
    with pytest.raises(plait.VerificationError, match="two of its targets partly overlap"):
        plait.verify(schedule)
