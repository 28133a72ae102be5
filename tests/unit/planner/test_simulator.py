"""The simulator, beside closed forms, its own bound and the planner."""

import math
import random

import pytest

import plait
from plait import INPUT, OUTPUT, algorithms, load_topology, simulate, topology
from plait.language.collectives import COLLECTIVES
from plait.simulator.comparison import Comparison
from tests.unit.compiler.programs import random_algorithm
from tests.unit.formats import files

ALPHA, BETA = 2e-6, 1e10
SPEED = {"latency": ALPHA, "bandwidth": BETA}


def log(n):
    return n.bit_length() - 1


CLOSED_FORMS = [
    ("all_reduce", "ring", "ring switch", lambda n, t: 2 * (n - 1) * (ALPHA + t / n)),
    ("all_gather", "ring", "ring switch", lambda n, t: (n - 1) * (ALPHA + t / n)),
    ("reduce_scatter", "ring", "ring switch", lambda n, t: (n - 1) * (ALPHA + t / n)),
    ("all_gather", "two_way_ring", "ring", lambda n, t: n // 2 * (ALPHA + t / n)),
    ("broadcast", "binomial", "full switch", lambda n, t: log(n) * (ALPHA + t)),
    ("reduce", "binomial", "full switch", lambda n, t: log(n) * (ALPHA + t)),
    ("all_reduce", "recursive_doubling", "full switch", lambda n, t: log(n) * (ALPHA + t)),
    ("broadcast", "direct", "switch", lambda n, t: ALPHA + (n - 1) * t),
]


@pytest.mark.parametrize(("collective", "name", "shapes", "form"), CLOSED_FORMS)
def test_closed_forms(collective, name, shapes, form):
    algorithm = algorithms.get(collective, name)
    for shape in shapes.split():
        for n in (2, 4, 8, 16):
            machine = getattr(topology, shape)(n, **SPEED)
            for source in (algorithm, plait.compile(algorithm, n)):
                for nbytes in (0, 1 << 10, 1 << 20, 1 << 30):
                    seconds = simulate(source, machine, nbytes).seconds
                    assert seconds == pytest.approx(form(n, nbytes / BETA), rel=0.01), (
                        shape,
                        n,
                        nbytes,
                    )


def test_slices_pipeline_a_chain():
    chain, line, nbytes = algorithms.get("broadcast", "chain"), topology.line(8, **SPEED), 1 << 26
    for slices in (1, 4, 64):
        found = simulate(chain, line, nbytes, slice_bytes=nbytes // slices)
        assert found.slices == slices
        assert found.seconds == pytest.approx(7 * ALPHA + (6 + slices) * nbytes / slices / BETA)


def sends(*pairs):
    class Sends(plait.Collective):
        def input_blocks(self, rank):
            return [rank]

        def output_blocks(self, rank):
            return [sender for sender, receiver in pairs if receiver == rank]

    @plait.algorithm(Sends, chunks=1)
    def write(p):
        for sender, receiver in pairs:
            p.chunk(sender, INPUT, 0).copy(receiver, OUTPUT, 0)

    return write


def test_a_routed_message_flows_at_the_pace_of_its_slowest_link():
    line = topology.with_slow_link(topology.line(4, **SPEED), 1, 2, bandwidth=BETA / 4)
    found = simulate(sends((0, 3)), line, 10**6)
    assert found.seconds == pytest.approx(3 * ALPHA + 4e6 / BETA)
    assert (found.critical_path.hops, len(found.critical_path.messages)) == (3, 1)


def test_messages_wait_for_a_shared_link_but_not_for_its_other_direction():
    line, one = topology.line(4, **SPEED), 1e6 / BETA
    assert simulate(sends((0, 2), (3, 1)), line, 10**6).seconds == pytest.approx(2 * ALPHA + one)
    shared = simulate(sends((0, 2), (1, 3)), line, 10**6)
    assert shared.seconds == pytest.approx(ALPHA + 2 * one)
    assert shared.critical_path.queueing == pytest.approx(one - ALPHA)
    [middle] = [use for use in shared.links if use.link[:2] == (1, 2)]
    assert (middle.nbytes, middle.messages) == (2e6, 2) and 0.98 < middle.busy < 1


def test_a_grid_is_crossed_one_axis_after_the_other():
    found = simulate(sends((0, 8), (8, 0)), topology.mesh(3, 3), 1)
    ways = [[found.topology.links[k].target for k in each.route] for each in found.messages]
    assert ways == [[1, 2, 5, 8], [7, 6, 3, 0]]


def test_a_step_of_several_chunks_is_one_message(tmp_path):
    (tmp_path / "long.xml").write_text(files.long_step(40))
    found = simulate(plait.load(tmp_path / "long.xml"), topology.ring(2, **SPEED), 10**6)
    assert found.seconds == pytest.approx(2 * (ALPHA + 1e6 / BETA)) and len(found.messages) == 2


SHAPES = "ring:5 line:4 mesh:3x2 switch:6 ring:6,slow=1-2:1GB/s full:2,hosts=3,nics=1,network=2GB/s"


def test_nothing_beats_the_bound_and_the_parts_add_up(soak):
    known = [algorithms.get(c, name) for c in COLLECTIVES for name in algorithms.names(c)]
    for seed in range(200 * soak):
        rng = random.Random(seed)
        machine = load_topology(rng.choice(SHAPES.split()))
        algorithm = rng.choice([rng.choice(known), random_algorithm(seed, machine.ranks)])
        root = rng.randrange(machine.ranks) * algorithm.collective.has_root
        nbytes = rng.choice([1, 10**4, 10**7])
        slice_bytes = rng.choice([None, nbytes // 9 + 1])
        found = simulate(algorithm, machine, nbytes, slice_bytes=slice_bytes, root=root)
        assert found.seconds >= found.bound.seconds * (1 - 1e-9) > 0, seed
        assert sum(found.critical_path[2:]) == pytest.approx(found.seconds), seed
        assert found.critical_path.work < 1e-12 and max(use.busy for use in found.links) <= 1, seed


@pytest.mark.parametrize(
    ("collective", "shape", "share", "reason"),
    [
        ("all_gather", "mesh:3x3", 8 / 9 / 2, "into rank 0"),
        ("all_reduce", "ring:4", 6 / 8, "between all ranks"),
        ("all_reduce", "full:4,hosts=4,nics=1,network=1GB/s", 25 * 6 / 4, "between 4 groups"),
        ("all_to_all", "mesh:4x4", 4 / 4, "ranks 0-1, 4-5"),
        ("broadcast", "line:3", 1, "out of rank 0"),
    ],
)
def test_the_bound_names_its_bottleneck(collective, shape, share, reason):
    algorithm = algorithms.get(collective, algorithms.names(collective)[0])
    bound = simulate(algorithm, load_topology(shape), 25 * 10**9).bound
    assert bound.seconds == pytest.approx(share) and reason in bound.reason


@pytest.mark.parametrize("name", ["ring", "two_shot", "recursive_doubling"])
@pytest.mark.parametrize("speed", [1e8, 1e9])
def test_it_agrees_with_the_planner_on_a_job(name, speed):
    job, nbytes = topology.Topology((0, 1, 2, 3), network=topology.Network("tcp", speed)), 1 << 24
    planned = plait.explain("all_reduce", job, nbytes, algorithm=name).options[0].seconds
    assert simulate(algorithms.get("all_reduce", name), job, nbytes).seconds == pytest.approx(
        planned, rel=0.15
    )


def test_the_latency_bound_looks_both_ways():
    line = topology.with_slow_link(topology.line(3), 2, 1, latency=1e-3, one_way=True)
    assert simulate(algorithms.get("all_gather", "direct"), line, 3).over_bound < 1.01


def test_one_rank_and_one_host():
    ring = algorithms.get("all_reduce", "ring")
    assert simulate(ring, topology.ring(1), 8).over_bound == 1
    assert 0 < simulate(ring, topology.Topology((0, 0)), 1 << 20).seconds < math.inf


@pytest.mark.parametrize("collective", ["all_gather", "all_to_all"])
@pytest.mark.parametrize("ranks", [4, 8, 16])
def test_direct_sends_through_a_switch_do_not_all_queue_for_one_receiver(collective, ranks):
    found = simulate(algorithms.get(collective, "direct"), topology.switch(ranks), 1 << 26)
    assert found.over_bound < 1.01


def test_what_cannot_be_simulated():
    ring = algorithms.get("all_reduce", "ring")
    with pytest.raises(plait.VerificationError, match="is disconnected"):
        simulate(ring, load_topology("line:4,fail=1-2"), 8)
    for arguments, options, message in [
        ((plait.compile(ring, 3), topology.ring(4), 8), {}, "but the topology is ring:4"),
        ((ring, topology.ring(4), 1 << 40), {"slice_bytes": 1}, "more than the limit"),
        ((ring, topology.ring(4), -1), {}, "fewer than 0 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            simulate(*arguments, **options)


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(TypeError, match="expected a schedule"):
        plait.simulate([], plait.topology.ring(2), 8)
    with pytest.raises(TypeError, match="expected a topology"):
        plait.algorithms.names("all_reduce", 4)
    with pytest.raises(TypeError, match="expected a topology"):
        plait.check("ring.xml", topology="ring:4")
    with pytest.raises(TypeError, match="nbytes must be a whole number of bytes, not '1M'"):
        plait.explain("all_reduce", 4, "1M")


def test_a_comparison_of_one_rank_counts_it_once():
    alone = plait.topology.ring(1)
    comparison = Comparison(alone, [8])
    comparison.add("ring", plait.simulate(plait.algorithms.get("all_reduce", "ring"), alone, 8))
    assert str(comparison).startswith("all_reduce on ring:1 (1 rank),")
