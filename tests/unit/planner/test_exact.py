"""Exact synthesis: SCCL's results, other machines, and what it says when there is no schedule."""

import math
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from fractions import Fraction
from itertools import permutations, product

import pytest

import plait
from plait.compiler.passes.pipeline import lower
from plait.errors import PlaitError
from plait.language.collectives import (
    COLLECTIVES,
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Reduce,
    ReduceScatter,
    Scatter,
)
from plait.synthesis.errors import Infeasible, OutOfTime
from plait.synthesis.exact import Point, frontier, solve
from plait.synthesis.moves import write_program
from plait.topology import (
    Link,
    Topology,
    cluster,
    dgx1,
    full,
    line,
    ring,
    switch,
    torus,
    with_failed_link,
)

pytest.importorskip("ortools")


def machine(ranks, speeds, switches=0, both_ways=True):
    if both_ways:
        speeds = speeds | {(b, a): speed for (a, b), speed in speeds.items()}
    links = tuple(Link(*ends, 1e-6, speed * 1e9) for ends, speed in speeds.items())
    names = tuple(f"switch{number}" for number in range(switches))
    return Topology(tuple(range(ranks)), name="machine", links=links, switches=names)


DGX1, SWITCH = dgx1(), switch(4)
SHARED_NIC = machine(4, {(0, 4): 40, (1, 4): 40, (2, 5): 40, (3, 5): 40, (4, 5): 10}, switches=2)
UNEVEN = machine(3, {(0, 1): 10, (1, 2): 15, (0, 2): 25})
ONE_WAY = machine(3, {(0, 1): 10, (1, 2): 20, (2, 0): 30}, both_ways=False)
BROKEN_RING = with_failed_link(ring(4), 0, 1, one_way=True)


def find(kind, topology, point, seconds=math.inf, root=0):
    deadline = time.monotonic() + seconds
    return solve(kind, topology, Point(*point), root=root, deadline=deadline, progress=print)


def sweep(kind, topology, seconds=math.inf, progress=print, **options):
    found = frontier(
        kind, topology, deadline=time.monotonic() + seconds, progress=progress, **options
    )
    for solution in found.solutions:
        check(solution, topology)
    return found


def points(found):
    return [solution.point for solution in found.solutions]


def fewest_rounds(moves, topology, steps):
    """Over all ways to cut the list of moves into so many steps."""
    routes = {
        pair: topology.routes.between(*pair)
        for pair in permutations(range(topology.ranks), 2)
        if topology.has_link(*pair)
    }
    speeds = {n: topology.links[n].bandwidth for route in routes.values() for n in route}
    unit = min(speeds.values(), default=1)
    rounds_to = {0: 0}
    for _ in range(steps):
        after = {end: rounds + 1 for end, rounds in rounds_to.items()}
        for start, before in rounds_to.items():
            loads, arriving, rounds = Counter(), set(), 1
            for end, (chunk, sender, receiver, _) in enumerate(moves[start:], start + 1):
                if (chunk, sender) in arriving:
                    break
                arriving.add((chunk, receiver))
                for number in routes[sender, receiver]:
                    loads[number] += 1
                    rounds = max(rounds, math.ceil(loads[number] * unit / speeds[number]))
                after[end] = min(after.get(end, math.inf), before + rounds)
        rounds_to = after
    return rounds_to.get(len(moves), math.inf)


def check(solution, topology):
    point, collective, moves = solution
    assert collective.parts == point.chunks
    plait.verify(lower(write_program("exact", collective, topology, moves)))
    assert fewest_rounds(moves, topology, point.steps) <= point.rounds


@pytest.mark.parametrize(
    "point", [(2, 2, 1), (2, 3, 2), (3, 4, 3), (3, 5, 4), (3, 6, 5), (3, 7, 6)], ids=str
)
def test_sccl_all_gathers_are_found(point):
    solution = find(AllGather, DGX1, point, seconds=56)
    assert solution.point == point
    check(solution, DGX1)


def test_the_count_notices_a_schedule_that_does_not_fit():
    moves = find(AllGather, DGX1, (2, 3, 2)).moves
    assert [fewest_rounds(moves, DGX1, steps) for steps in (1, 2)] == [math.inf, 3]


def test_sccl_frontier():
    found = sweep(AllGather, DGX1)
    assert points(found) == [(2, 3, 2), (3, 7, 6)]
    assert found.complete and found.reaches_bound and found.optimal == [True, True]
    assert (found.fewest_steps, found.least_ratio) == (2, Fraction(7, 6))
    assert "up to 8 chunks" in found.claims()[0]


@pytest.mark.parametrize(
    ("kind", "topology", "point", "reason"),
    [
        (AllGather, DGX1, (2, 4, 3), "ruled out every schedule"),
        (AllGather, DGX1, (1, 9, 1), "needs 2 steps, as rank 5 is 2 hops from rank 0"),
        (AllGather, DGX1, (3, 6, 6), "needs 7 rounds, as 7 blocks must enter rank"),
        (ReduceScatter, DGX1, (3, 6, 6), "7 blocks must leave rank"),
        (AllGather, DGX1, (3, 2, 1), "every step takes at least one round"),
        (AllToAll, SHARED_NIC, (1, 3, 1), "4 blocks must leave ranks 0-1"),
        (Broadcast, SWITCH, (1, 2, 1), "ruled out"),
        (Reduce, BROKEN_RING, (1, 9, 1), "rank 0 is 2 hops from rank 2"),
        (AllGather, BROKEN_RING, (2, 9, 1), "rank 1 is 3 hops from rank 0"),
        (AllReduce, DGX1, (4, 8, 24), "reduce-scatter and then an all-gather: .*ruled out"),
        (AllGather, machine(2, {(0, 1): 1}, both_ways=False), (1, 1, 1), "from rank 1 to rank 0"),
    ],
)
def test_infeasible(kind, topology, point, reason):
    with pytest.raises(Infeasible, match=f"proved impossible.*{reason}"):
        find(kind, topology, point)


@pytest.mark.parametrize(
    ("kind", "point"),
    [
        (ReduceScatter, (2, 3, 2)),
        (AllReduce, (4, 4, 8)),
        (AllReduce, (4, 6, 16)),
        (AllReduce, (5, 7, 16)),
        (Broadcast, (3, 3, 6)),
        (Reduce, (2, 2, 2)),
        (AllToAll, (2, 3, 1)),
    ],
)
def test_other_collectives_on_dgx1(kind, point):
    check(find(kind, DGX1, point, root=5 * kind.has_root), DGX1)


@pytest.mark.parametrize("kind", COLLECTIVES.values())
@pytest.mark.parametrize(
    "topology",
    [SWITCH, SHARED_NIC, UNEVEN, ONE_WAY, BROKEN_RING, cluster(full(2), 2), line(1)],
    ids=["switch", "shared_nic", "uneven", "one_way", "broken_ring", "cluster", "alone"],
)
def test_every_collective_on_awkward_machines(kind, topology):
    most = 2 * (topology.ranks if kind is AllReduce else 1)
    found = sweep(kind, topology, root=(topology.ranks - 1) * kind.has_root, most_chunks=most)
    assert found.complete and all(found.optimal)
    assert points(found)[0].steps == found.fewest_steps
    assert points(found)[-1].ratio >= found.least_ratio
    assert bool(found.family) == (kind is AllReduce)


@pytest.mark.parametrize(
    ("kind", "topology", "expected"),
    [
        (AllGather, ring(4), [(2, 3, 2)]),
        (AllGather, SWITCH, [(1, 3, 1)]),
        (AllReduce, full(4), [(2, 2, 4)]),
        # A pipeline: c chunks pass two links in c + 1 rounds.
        (Broadcast, line(3), [(2, 2, 1), (3, 3, 2), (4, 4, 3)]),
    ],
)
def test_frontiers_that_can_be_worked_out_by_hand(kind, topology, expected):
    options = {"most_chunks": 3} if kind is Broadcast else {}
    assert points(sweep(kind, topology, **options)) == expected


def test_a_shared_interface_is_crossed_once_if_there_is_a_step_to_spare():
    assert points(sweep(AllGather, SHARED_NIC, most_chunks=3)) == [(1, 4, 1), (2, 7, 3)]


def exhaust(collective, topology, steps):
    """The fewest rounds, by trying every set of moves in every step."""

    def chunks_of(blocks):
        parts, ranks = range(collective.parts), range(topology.ranks)
        return frozenset((r, (block, i)) for r in ranks for block in blocks(r) for i in parts)

    start, goal = chunks_of(collective.input_blocks), chunks_of(collective.output_blocks)
    speeds = {link[:2]: link.bandwidth for link in topology.links}
    unit, states = min(speeds.values()), {start: 0}
    for _ in range(steps):
        after = {}
        for held, before in states.items():
            offers = {}
            for (holder, chunk), (a, b) in product(held, speeds):
                if holder == a and (b, chunk) not in held:
                    offers.setdefault((b, chunk), [None]).append((a, b))
            for choice in product(*offers.values()):
                loads = Counter(filter(None, choice)).items()
                rounds = max((math.ceil(n * unit / speeds[pair]) for pair, n in loads), default=1)
                state = held | {new for new, pair in zip(offers, choice, strict=True) if pair}
                after[state] = min(after.get(state, math.inf), before + rounds)
        states = after
    return min(rounds for held, rounds in states.items() if goal <= held)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "collective", [Broadcast(4, 0, 2), Broadcast(3, 0, 4), AllGather(3), Scatter(3)], ids=repr
)
def test_proofs_agree_with_an_exhaustive_search(collective, seed):
    kind, ranks, dice = type(collective), collective.ranks, random.Random(seed)
    circle = {(rank, (rank + 1) % ranks) for rank in range(ranks)}
    pairs = [p for p in permutations(range(ranks), 2) if p in circle or dice.random() < 0.6]
    topology = machine(ranks, {pair: dice.choice([2, 3, 5]) for pair in pairs}, both_ways=False)
    for steps in (ranks - 1, ranks):
        rounds = exhaust(collective, topology, steps)
        check(find(kind, topology, (steps, rounds, collective.parts)), topology)
        with pytest.raises(Infeasible):
            find(kind, topology, (steps, rounds - 1, collective.parts))


def test_a_fraction_of_a_chunk_counts_once_rounds_make_it_whole():
    fork = machine(2, {(0, 1): 15, (1, 0): 10}, both_ways=False)
    check(find(Broadcast, fork, (1, 2, 3)), fork)
    with pytest.raises(Infeasible):
        find(Broadcast, fork, (2, 2, 3))


def test_a_link_on_no_route_does_not_set_the_unit():
    bypassed = machine(2, {(0, 1): 1, (0, 2): 10, (1, 2): 10}, switches=1)
    assert points(sweep(AllGather, bypassed)) == [(1, 1, 1)]


def test_results_repeat():
    assert find(AllGather, DGX1, (3, 5, 4)) == find(AllGather, DGX1, (3, 5, 4))


HARD = AllGather, torus(4, 4), (5, 30, 8)


@pytest.mark.parametrize("seconds", [0, 0.1, 0.8])
def test_a_deadline_leaves_the_question_open(seconds):
    start = time.monotonic()
    with pytest.raises(OutOfTime, match="undecided") as caught:
        find(*HARD, seconds=seconds)
    assert time.monotonic() - start < seconds + 3
    assert isinstance(caught.value, TimeoutError) and isinstance(caught.value, PlaitError)


def test_a_frontier_cut_short_claims_no_more_than_it_knows(monkeypatch):
    def progress(line):
        if "(2, 2, 1)" in line:
            monkeypatch.setattr(time, "monotonic", lambda: math.inf)

    found = sweep(AllGather, DGX1, seconds=1000, progress=progress)
    assert (points(found), found.optimal, found.complete) == ([(2, 2, 1)], [False], False)
    assert "2 steps, 2 rounds, 1 chunk: not proved optimal." in found.claims()
    nothing = sweep(AllGather, DGX1, seconds=0)
    assert not (nothing.solutions or nothing.complete or nothing.reaches_bound)


def test_ctrl_c_ends_the_solver():
    threads, start = threading.active_count(), time.monotonic()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            find(*HARD, seconds=30)
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - start < 4
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("kind", "topology", "point", "message"),
    [
        (AllGather, ring(33), (16, 16, 1), "up to 32 ranks.*fast search"),
        (AllToAll, full(16), (3, 3, 3), "up to 250,000 moves.*fast search"),
        (AllReduce, ring(4), (4, 4, 3), "multiple of 4"),
        (AllGather, ring(4), (2, 2, 0), "positive"),
        (Collective, ring(4), (2, 2, 1), "takes only"),
    ],
)
def test_refused_requests(kind, topology, point, message):
    with pytest.raises(ValueError, match=message):
        find(kind, topology, point)


def test_a_frontier_too_large_is_refused():
    with pytest.raises(ValueError, match="fast search"):
        sweep(AllToAll, full(32))


def test_a_missing_solver_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ortools.sat.python.cp_model", None)
    with pytest.raises(ImportError, match=r"pip install 'plait\[synthesis\]'"):
        find(AllGather, ring(4), (2, 2, 1))


def test_the_solver_loads_only_when_it_is_used():
    code = "import sys, plait.synthesis.exact; assert 'ortools' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
