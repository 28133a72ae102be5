"""The algorithms that keep to the links of a ring or a mesh."""

from collections import Counter, defaultdict
from itertools import product

import pytest

import plait
from plait import algorithms, topology
from plait.language.schedule import Wire

RINGS = [topology.ring(n) for n in (*range(1, 10), 16, 17)]
MESHES = [topology.mesh(*sides) for sides in product(range(1, 6), repeat=2)]
CYCLIC = [mesh for mesh in MESHES if min(mesh.sides) > 1 and mesh.ranks % 2 == 0]

# With the most hops that a chunk makes on each topology.
CASES = [
    ("all_gather", "ring", RINGS, lambda t: t.ranks - 1),
    ("all_reduce", "ring", RINGS, lambda t: 2 * (t.ranks - 1)),
    ("all_gather", "two_way_ring", RINGS, lambda t: t.ranks // 2),
    ("all_reduce", "two_way_ring", RINGS, lambda t: 2 * (t.ranks // 2)),
    ("all_gather", "mesh_ring", CYCLIC, lambda t: t.ranks - 1),
    ("all_gather", "mesh_two_way_ring", CYCLIC, lambda t: t.ranks // 2),
    ("all_reduce", "mesh_hierarchical", MESHES, lambda t: 2 * (sum(t.sides) - 2)),
]
ON_MESHES = [case[:2] for case in CASES if case[1].startswith("mesh")]


def hops(program):
    travelled = defaultdict(int)
    for sources, target, *_ in program.operations:
        travelled[target] = max(travelled[c] + (c.rank != target.rank) for c in sources)
    return max(travelled.values())


def messages(schedule):
    return Counter(
        (site.rank, target.peer)
        for site, step in schedule.steps()
        for target in step.targets
        if isinstance(target, Wire)
    )


@pytest.mark.parametrize(
    ("collective", "name", "shapes", "most_hops"), CASES, ids=[" ".join(c[:2]) for c in CASES]
)
def test_right_over_its_links_in_the_textbooks_hops(collective, name, shapes, most_hops):
    algorithm = algorithms.get(collective, name)
    for shape in shapes:
        program, schedule = algorithm.trace(shape), plait.compile(algorithm, shape)
        verdict = plait.verify(schedule)
        assert verdict.same_bits and verdict.in_place, shape
        assert all(shape.has_link(*pair) for pair in messages(schedule)), shape
        assert hops(program) == most_hops(shape), shape

        remote = [sum(c.rank != op.target.rank for c in op.sources) for op in program.operations]
        assert max(remote) <= 1
        assert max(len(op.sources) for op in program.operations) <= 2
        phases = 2 if collective == "all_reduce" else 1
        assert sum(remote) == phases * shape.ranks * (shape.ranks - 1), "no detours"


def test_two_ways_halve_what_a_link_carries():
    def load(name):
        return messages(plait.compile(algorithms.get("all_gather", name), 7))

    assert list(load("ring").values()) == [6] * 7
    assert list(load("two_way_ring").values()) == [3] * 14


@pytest.mark.parametrize(("collective", "name"), ON_MESHES)
def test_a_torus_serves_as_a_mesh(collective, name):
    schedule = plait.compile(algorithms.get(collective, name), topology.torus(4, 3))
    assert all(topology.mesh(4, 3).has_link(*pair) for pair in messages(schedule))


@pytest.mark.parametrize(("collective", "name"), ON_MESHES)
@pytest.mark.parametrize("shape", [8, topology.ring(8), topology.mesh(2, 2, 2)], ids=str)
def test_another_topology_is_refused_with_code_that_works(collective, name, shape):
    with pytest.raises(ValueError, match=f"{name} needs a 2D mesh or torus") as refusal:
        plait.compile(algorithms.get(collective, name), shape)
    _, *code, call = map(str.strip, str(refusal.value).splitlines())
    scope = {"plait": plait}
    exec("\n".join(code), scope)
    assert (scope["schedule"].name, scope["schedule"].collective.ranks) == (name, 8)
    assert call == f"comm.{collective}(x, algorithm=schedule)"


@pytest.mark.parametrize("name", ["mesh_ring", "mesh_two_way_ring"])
@pytest.mark.parametrize("sides", [(3, 3), (1, 4), (2, 1)])
def test_rings_need_a_mesh_with_a_cycle(name, sides):
    with pytest.raises(ValueError, match="no Hamiltonian cycle"):
        plait.compile(algorithms.get("all_gather", name), topology.mesh(*sides))


@pytest.mark.parametrize(
    ("collective", "shape", "more"),
    [
        ("all_gather", "mesh:4x3", ["mesh_ring", "mesh_two_way_ring"]),
        ("all_gather", "torus:2x2", ["mesh_ring", "mesh_two_way_ring"]),
        ("all_gather", "mesh:3x3", []),
        ("all_reduce", "mesh:3x3", ["mesh_hierarchical"]),
        ("all_reduce", "mesh:2x2x2", []),
        ("all_reduce", "ring:4", []),
    ],
)
def test_names_add_those_that_suit_the_topology(collective, shape, more):
    general = algorithms.names(collective)
    assert "two_way_ring" in general
    assert not any(name.startswith("mesh") for name in general)
    assert algorithms.names(collective, topology.parse(shape)) == general + more
