"""What can be checked without a browser."""

import random
import re
from itertools import combinations
from unittest import mock
from xml.etree import ElementTree

import pytest

import plait
from plait.topology import Link, Topology
from plait.visualize import chunks, show
from plait.visualize.chunks import Chunks
from plait.visualize.curves import beginning
from plait.visualize.layout import lay_out
from plait.visualize.moves import find_frames
from plait.visualize.network import Network
from tests.unit.visualize.cases import SHOWN, awkwardly_named, simulated

SHAPES = (
    "line:1 line:2 line:6 ring:3 ring:8,fail=0-1 full:8 mesh:4x3 torus:4x4 torus:3x3x3 hypercube:5 "
    "dgx1 switch:8 switch:4,hosts=5 dgx1,hosts=2,nics=2 mesh:2x2,hosts=4,between=ring "
    "ring:4,hosts=2,hosts=2"
)


def tangle(ranks, seed):
    pick = random.Random(seed).randrange
    pairs = {(rank, pick(rank)) for rank in range(1, ranks) for _ in range(1 + rank % 2)}
    links = (Link(*ends, 1e-6, 1e9) for a, b in sorted(pairs) for ends in ((a, b), (b, a)))
    return Topology(tuple(range(ranks)), links=tuple(links))


def figure(simulation):
    return ElementTree.fromstring(show(simulation, "svg").encode())


@pytest.mark.parametrize(
    "topology", [*map(plait.load_topology, SHAPES.split()), tangle(12, 0), tangle(40, 1)], ids=str
)
def test_no_vertices_overlap(topology):
    points = lay_out(topology).points
    assert sorted(points) == list(range(topology.vertices))
    assert all(abs(a - b) > 40 for a, b in combinations(points.values(), 2))


def test_links_that_wrap_around_avoid_the_ranks_between():
    network = Network(simulated("all_gather=ring", "torus:5x4"), [], [])
    circles = network.vertices().iter("circle")
    centres = [complex(float(each.get("cx")), float(each.get("cy"))) for each in circles]
    points = [beginning(curve, k / 20)[-1] for curve in network.curves for k in range(21)]
    assert min(abs(point - centre) for point in points for centre in centres) > 15


def test_a_slow_link_is_thinner():
    simulation = simulated("all_gather=ring", "ring:4,slow=0-1:1GB/s")
    widths = zip(simulation.links, Network(simulation, [], []).widths, strict=True)
    by_ends = {use.link[:2]: width for use, width in widths}
    assert by_ends[0, 1] < by_ends[1, 2] / 2


def test_each_message_is_on_its_way_in_one_step():
    simulation = simulated("all_reduce=double_tree", "mesh:3x3", slice_bytes=100_000)
    caught = [(k, frame.time) for frame in find_frames(simulation) for k in frame.moves]
    assert sorted(k for k, _ in caught) == list(range(len(simulation.messages)))
    assert all(simulation.messages[k].start < t < simulation.messages[k].arrival for k, t in caught)


@pytest.mark.parametrize("collective", plait.language.collectives.COLLECTIVES)
def test_every_algorithm_completes_every_result(collective):
    for name in plait.algorithms.names(collective):
        simulation = simulated(f"{collective}={name}", "ring:2,hosts=2", slice_bytes=200_000)
        chunks = Chunks(simulation)
        shares = {(gain.rank, gain.load.chunk): gain.share for gain in chunks.gains()}
        assert all(shares[r, c] == 1 for r, wanted in enumerate(chunks.outputs) for c in wanted)


def test_a_custom_collective_names_chunks_by_their_origin(tmp_path):
    text = plait.to_xml(plait.algorithms.get("all_reduce", "ring").trace(2), in_place=False)
    (tmp_path / "custom.xml").write_text(text.replace('coll="allreduce"', 'coll="custom"'))
    simulation = plait.simulate(plait.load(tmp_path / "custom.xml"), plait.topology.ring(2), 1024)
    names = [chunk.name for chunk in Chunks(simulation).in_order()]
    assert names[:4] == ["0.0", "0.1", "1.0", "1.1"] and len(set(names)) == 6
    assert show(simulation)


def test_the_figure_is_static_and_has_its_three_parts():
    root = figure(simulated("all_gather=ring", "ring:4"))
    parts = [each.get("id") for each in root if each.get("id")]
    assert parts == ["link-use", "step-1", "step-2", "step-3", "timeline"]
    assert len(root.findall(".//*[@class='chip']")) == 12
    kinds = {each.tag.partition("}")[2] for each in root.iter()}
    assert kinds == {"svg", "title", "g", "rect", "circle", "path", "text"}


def test_the_figure_says_when_it_leaves_the_moves_out():
    assert "no room for the 30 steps" in show(simulated("all_reduce=ring", "ring:16"), "svg")


def test_names_stay_text_in_the_figure():
    assert f"Assumed: {SHOWN}" in [each.text for each in figure(awkwardly_named()).iter()]


def test_the_page_refers_to_nothing_outside():
    page = show(simulated("all_gather=ring", "ring:4"))
    assert "default-src 'none'" in page and not re.search("unsafe-|https?:|src=|href=", page)


def test_refusals_give_advice():
    simulation = simulated("all_gather=ring", "ring:4", slice_bytes=150)
    with (
        mock.patch.object(chunks, "find_contents") as find_contents,
        pytest.raises(ValueError, match=r"messages are too many .* 20,000\. Use longer slices"),
    ):
        show(simulation)
    assert not find_contents.called
    with pytest.raises(ValueError, match="choose from html, svg"):
        show(simulation, "png")
    with pytest.raises(TypeError, match=r"plait\.simulate"):
        show(simulation.schedule)
