"""The fast search, and what both searches share."""

import random
from itertools import permutations

import pytest

import plait
from plait import load_topology, simulate, synthesize
from plait.compiler.verifier.links import check_links
from plait.topology import Link, Topology
from tests.unit.compiler.interpreter import fault_of
from tests.unit.formats import machine

KINDS = ["all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "all_to_all"]
LONG = 1 << 30


def random_topology(rng):
    """A one-way cycle through all ranks and switches, and more links of any speed."""
    ranks, switches = rng.randint(1, 7), rng.randint(0, 2)
    cycle = rng.sample(range(ranks + switches), ranks + switches)
    pairs = {*zip(cycle, cycle[1:] + cycle[:1], strict=True)}
    pairs |= {pair for pair in permutations(cycle, 2) if rng.random() < 0.3}
    links = tuple(
        Link(a, b, rng.choice([0, 1e-6, 1e-4]), rng.choice([1e8, 1e9, 1.2e9, 5e10, float("inf")]))
        for a, b in sorted(pairs)
        if a != b
    )
    names = tuple(f"s{k}" for k in range(switches))
    return Topology(tuple(range(ranks)), name="random", links=links, switches=names)


def test_any_connected_topology_gets_a_right_schedule_over_its_links(soak):
    for seed in range(150 * soak):
        rng = random.Random(seed)
        shape, kind, nbytes = random_topology(rng), rng.choice(KINDS), rng.choice([1, 10**5, LONG])
        root = rng.randrange(shape.ranks) * (kind in ("broadcast", "reduce"))
        chunks = rng.randint(1, 3) * (shape.ranks if kind == "all_reduce" else 1)
        schedule = synthesize(kind, shape, nbytes, root=root, chunks=chunks)
        check_links(schedule, shape)
        assert fault_of(schedule, rng) is None and plait.verify(schedule).same_bits, seed
        assert machine.fault_of(plait.to_xml(schedule, "azure"), rng, root) is None, seed
        assert simulate(schedule, shape, nbytes).over_bound >= 1 - 1e-9, seed


@pytest.mark.parametrize(
    ("collective", "shape"),
    [
        *(
            ("all_gather", f"{kind}:{sides}")
            for kind in ("mesh", "torus")
            for sides in ("2x2", "3x3", "5x4", "3x2x2")
        ),
        ("all_gather", "dgx1"),
        ("all_gather", "torus:4x4,fail=0-1,fail=5-9"),
        ("all_gather", "ring:6,slow=0-1:2GB/s"),
        ("all_gather", "switch:4,hosts=4,nics=1,network=3GB/s"),
        ("reduce_scatter", "mesh:4x3"),
        ("all_reduce", "torus:3x4"),
        ("all_reduce", "switch:7"),
        ("broadcast", "ring:6"),
        ("all_to_all", "torus:3x3"),
        ("all_to_all", "ring:8,slow=0-1:1GB/s"),
    ],
)
def test_long_arrays_come_within_a_tenth_of_the_bound(collective, shape, tmp_path):
    shape = load_topology(shape)
    schedule = synthesize(collective, shape, LONG)
    (tmp_path / "found.xml").write_text(plait.to_xml(schedule))
    for form in (schedule, plait.load(tmp_path / "found.xml")):
        assert simulate(form, shape, LONG).over_bound < 1.1


@pytest.mark.parametrize(
    ("collective", "shape", "rival"),
    [
        ("all_gather", "switch:16,slow=0-switch:24GB/s", "ring"),
        ("all_reduce", "switch:8,slow=0-switch:20GB/s", "ring"),
        ("all_to_all", "switch:4,transport=tcp", "direct"),
    ],
)
def test_it_is_no_worse_than_the_textbook(collective, shape, rival):
    shape, algorithm = load_topology(shape), plait.algorithms.get(collective, rival)
    ours, theirs = (simulate(s, shape, 1 << 26) for s in (synthesize(collective, shape), algorithm))
    assert ours.seconds < 1.02 * theirs.seconds


def test_an_all_to_all_avoids_a_link_that_takes_longer_than_all_the_rest():
    shape = load_topology("ring:8,slow=0-1:10ms")
    assert simulate(synthesize("all_to_all", shape), shape, 1 << 26).seconds < 6e-3


def test_a_very_slow_link_is_left_idle():
    shape = load_topology("ring:4,slow=0-1:1MB/s")
    uses = simulate(synthesize("all_gather", shape), shape, 64 << 20).links
    assert [use.link[:2] for use in uses if not use.messages] == [(0, 1), (1, 0)]


def test_the_result_is_always_the_same():
    assert len({str(synthesize("all_reduce", load_topology("mesh:3x2"))) for _ in range(2)}) == 1


def test_a_disconnected_topology_says_where():
    with pytest.raises(plait.Infeasible, match="no way leads from rank 0 to ranks 2-3"):
        synthesize("all_gather", load_topology("line:4,fail=1-2"))
    one_way = load_topology("line:3,fail=2to1")
    assert synthesize("broadcast", one_way) and synthesize("reduce", one_way, root=2)
    for search in (synthesize, plait.frontier):
        with pytest.raises(plait.Infeasible, match="no way leads from rank 2 to rank 0"):
            search("all_reduce", one_way)


def test_a_long_search_reports_and_heeds_its_time_limit():
    lines = []
    synthesize("all_gather", load_topology("mesh:10x10"), progress=lines.append)
    assert len(lines) > 1 and "%" in lines[-1]
    for collective, shape in (("all_gather", "mesh:32x32"), ("broadcast", "switch:512")):
        with pytest.raises(plait.OutOfTime):
            synthesize(collective, load_topology(shape), time_limit=0.01)


@pytest.mark.parametrize(
    ("collective", "shape", "options", "message"),
    [
        ("gather", "ring:4", {}, "choose from all_reduce"),
        ("all_reduce", "ring:4", {"chunks": 6}, "a multiple of its 4 ranks"),
        ("all_gather", "ring:4", {"rounds": 2}, "also needs steps"),
        ("all_gather", "ring:4", {"root": 1}, "has no root"),
        ("broadcast", "ring:4", {"root": 4}, "root 4 is not among"),
        ("all_gather", "ring:4", {"time_limit": 0}, "must be positive"),
        ("all_to_all", "ring:512", {}, "about 33,554,432 messages"),
        ("all_gather", "mesh:64x64", {}, "the limit is 4,194,304"),
    ],
)
def test_a_bad_request(collective, shape, options, message):
    with pytest.raises(ValueError, match=message):
        synthesize(collective, load_topology(shape), **options)
