from itertools import pairwise, permutations, product

import pytest

from plait import topology
from plait.planner.tuning import layout_of
from plait.topology import Topology, hamiltonian_cycle, parse


def neighbours(shape, rank):
    return {peer for peer in range(shape.ranks) if shape.has_link(rank, peer)}


@pytest.mark.parametrize(
    ("name", "ranks", "wires", "rank", "peers"),
    [
        ("ring:1", 1, 0, 0, set()),
        ("ring:2", 2, 1, 0, {1}),
        ("ring:8", 8, 8, 0, {1, 7}),
        ("line:8", 8, 7, 0, {1}),
        ("full:4", 4, 6, 2, {0, 1, 3}),
        ("mesh:4x3", 12, 17, 4, {0, 5, 8}),
        ("mesh:1x3", 3, 2, 1, {0, 2}),
        ("mesh:3x3x3", 27, 54, 13, {4, 10, 12, 14, 16, 22}),
        ("torus:4x3", 12, 24, 0, {1, 3, 4, 8}),
        ("torus:2x1", 2, 1, 0, {1}),
        ("hypercube:3", 8, 12, 5, {1, 4, 7}),
        ("dgx1", 8, 16, 5, {1, 4, 6, 7}),
    ],
)
def test_links(name, ranks, wires, rank, peers):
    shape = parse(name)
    assert (shape.name, shape.hosts) == (name, tuple(range(ranks)))
    assert neighbours(shape, rank) == peers
    links = {pair for pair in permutations(range(ranks), 2) if shape.has_link(*pair)}
    assert links == {(b, a) for a, b in links}
    assert len(links) == 2 * wires
    assert not shape.has_link(0, ranks)
    assert not shape.has_link(-1, 0)


def test_names_and_sides():
    assert parse(" Mesh:4X2 ") == topology.mesh(4, 2) != topology.torus(4, 2)
    assert parse("DGX1") == topology.dgx1()
    assert (topology.mesh(4, 2).sides, topology.ring(8).sides) == ((4, 2), ())
    assert str(topology.mesh(4, 2)) == "mesh:4x2 (8 ranks)"


def test_a_jobs_topology_has_every_link_and_no_name():
    job = Topology((0, 0, 1))
    assert neighbours(job, 0) == {1, 2}
    assert str(job) == "3 ranks on 2 hosts"
    assert set(layout_of(job, "")) == {
        "ranks",
        "hosts",
        "nodes",
        "crowding",
        "processor",
        "network",
    }


@pytest.mark.parametrize(
    "text", ["", "8", "ring", "ring:", "ring:2x2", "ring:1.5", "mesh:4x", "dgx1:8", "star:4"]
)
def test_an_unknown_name_lists_the_forms(text):
    with pytest.raises(ValueError, match=r"unknown topology .*ring:8, .*hypercube:3 or dgx1"):
        parse(text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("ring:0", "must be positive"),
        ("mesh:-2x-2", "must be positive"),
        ("line:4097", "up to 4096"),
        ("full:99999999999999", "up to 4096"),
        ("torus:100000x100000", "up to 4096"),
        ("full:1025", "limit is 1,048,576"),
        ("hypercube:0", "1 to 12 dimensions"),
        ("hypercube:99999999999999", "1 to 12 dimensions"),
    ],
)
def test_sizes_are_checked_first(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse(text)


def test_the_largest_shapes():
    assert {parse(name).ranks for name in ("switch:4096", "torus:64x64", "hypercube:12")} == {4096}


def test_sides_are_integers():
    with pytest.raises(TypeError):
        topology.mesh(2.5, 2)
    with pytest.raises(ValueError, match="at least one side"):
        topology.mesh()


def test_a_hamiltonian_cycle_visits_every_rank_over_links_of_the_mesh():
    for width, height in product(range(2, 9), repeat=2):
        if width * height % 2 == 0:
            cycle, shape = hamiltonian_cycle(width, height), topology.mesh(width, height)
            assert sorted(cycle) == list(range(width * height))
            assert all(shape.has_link(*pair) for pair in pairwise([*cycle, cycle[0]]))


@pytest.mark.parametrize(
    ("width", "height", "reason"),
    [
        (3, 5, "chessboard.*even side"),
        (1, 4, "a line.*ring:4"),
        (6, 1, "a line"),
        (0, 2, "positive"),
    ],
)
def test_a_mesh_without_a_cycle_says_why(width, height, reason):
    with pytest.raises(ValueError, match=reason):
        hamiltonian_cycle(width, height)
