"""Speeds, clusters and changed links, as functions and as text."""

import math
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait import topology as t
from plait._util import units
from plait.topology import Link, Topology, parse


def way(shape, a, b):
    """The latency and the bandwidth of a route."""
    links = [shape.links[number] for number in shape.routes.between(a, b)]
    return round(sum(k.latency for k in links) * 1e6, 6), min(k.bandwidth for k in links)


@pytest.mark.parametrize(
    ("text", "made"),
    [
        ("mesh:4x4,bandwidth=100Gbit/s,latency=2us", t.mesh(4, 4, latency=2e-6, bandwidth=12.5e9)),
        ("Switch:3, Latency = 0 ns", t.switch(3, latency=0)),
        ("dgx1,hosts=4,network=12.5GB/s", t.cluster(t.dgx1(), 4, bandwidth=12.5e9)),
        ("ring:4,nics=2,hosts=2,latency=1ms", t.cluster(t.ring(4, latency=1e-3), 2, nics=2)),
        ("line:2,hosts=3,between=ring", t.cluster(t.line(2), 3, between="ring:3")),
        (
            "full:2,hosts=2,nics=1,hosts=3,network-latency=9us",
            t.cluster(t.cluster(t.full(2), 2, nics=1), 3, latency=9e-6),
        ),
        ("torus:4x4,fail=0-1", t.with_failed_link(t.torus(4, 4), 0, 1)),
        ("switch:4,fail=switchto1", t.with_failed_link(t.switch(4), 4, 1, one_way=True)),
        ("ring:4,slow=0-1:100Mbps", t.with_slow_link(t.ring(4), 0, 1, bandwidth=12.5e6)),
        ("ring:4,slow=0-1:2s:1GB/s", t.with_slow_link(t.ring(4), 0, 1, bandwidth=1e9, latency=2)),
        ("hypercube:2,transport=tcp", t.with_transport(t.hypercube(2), "tcp")),
    ],
)
def test_text_and_functions_agree_and_names_parse_back(text, made):
    assert parse(text) == made == parse(made.name)
    assert shlex.quote(made.name) == made.name


def test_speeds_of_shapes():
    assert way(t.ring(4), 0, 1) == way(t.switch(4), 0, 1) == (1, 25e9)
    doubled = {(k.source, k.target) for k in t.dgx1(bandwidth=1e9).links if k.bandwidth == 2e9}
    cycle = [0, 1, 3, 2, 6, 7, 5, 4]
    assert doubled == {(cycle[i], cycle[(i + d) % 8]) for i in range(8) for d in (1, -1)}


def test_changes_touch_only_their_link():
    slow, failed = parse("ring:4,slow=0to1:8Gbit/s"), parse("ring:4,fail=0-1")
    assert (way(slow, 0, 1), way(slow, 1, 0)) == ((1, 1e9), (1, 25e9))
    assert way(failed, 0, 1) == way(failed, 1, 0) == (3, 25e9)
    mixed = parse("full:2,transport=shm,hosts=2,transport=tcp")
    assert all(k.transport == ("tcp" if 4 in k[:2] else "shm") for k in mixed.links)


@pytest.mark.parametrize(("option", "uplinks"), [("", 12), (",nics=2", 6), (",nics=1", 3)])
def test_a_cluster(option, uplinks):
    whole = parse(f"ring:4,hosts=3,network=1GB/s,network-latency=10us{option}")
    assert whole.hosts == (0,) * 4 + (1,) * 4 + (2,) * 4
    assert (way(whole, 4, 5), way(whole, 0, 11)) == ((1, 25e9), (10, 1e9))
    assert sum(whole.vertex_name(k.target) == "network" for k in whole.links) == uplinks


def test_clusters_of_clusters_and_other_networks():
    racks = parse("line:2,hosts=2,hosts=2,network=1GB/s")
    assert racks.hosts == (0, 0, 1, 1, 2, 2, 3, 3)
    assert (way(racks, 0, 2), way(racks, 0, 7)) == ((1, 25e9), (2, 1e9))
    assert way(parse("line:2,hosts=4,between=line"), 0, 7) == (4, 25e9)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("ring:4,speed=1", "'speed=1': the options are bandwidth"),
        ("ring:4,bandwidth=25", "bytes or in bits"),
        ("ring:4,bandwidth=0GB/s", "at least 1 byte"),
        ("ring:4,latency=2", "not a time"),
        ("ring:4,latency=1e999s", "finite"),
        ("ring:4,latency=1us,latency=2us", "twice"),
        ("ring:4,network=1GB/s", "add hosts="),
        ("ring:4,hosts=0", "at least one host"),
        ("ring:4,hosts=two", "whole number"),
        ("ring:4,hosts=99999999999", "up to 4096"),
        ("full:300,hosts=13", "limit is 1,048,576"),
        ("ring:4,hosts=2,nics=5", "1 to 4 NICs"),
        ("ring:4,hosts=2,between=mesh:2x2", "places for 4 hosts"),
        ("ring:4,fail=0-2", "0 is linked to 1, 3"),
        ("ring:4,fail=0-9", "no rank or switch 9"),
        ("ring:4,fail=0", "like 0-1"),
        ("ring:4,slow=0-1", "one bandwidth, one latency or both"),
        ("ring:4,transport=udp", "shm, fabric or tcp"),
        ("ring:4,transport=tcp,transport=shm", "already"),
    ],
)
def test_bad_options(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse(text)


@pytest.mark.parametrize(
    ("link", "reason"),
    [
        (Link(0, 2, 0, 1), "numbered 0 to 1"),
        (Link(1, 1, 0, 1), "different ends"),
        (Link(0, 1, 1, 2), "twice"),
        (Link(1, 0, -1, 1), "latency"),
        (Link(1, 0, math.nan, 1), "latency"),
        (Link(1, 0, 0, math.nan), "bandwidth"),
        (Link(1, 0, 0, 1, "udp"), "transport"),
    ],
)
def test_bad_links(link, reason):
    with pytest.raises(ValueError, match=reason):
        Topology((0, 1), links=(Link(0, 1, 0, 1), link))


def test_bytes_and_bits_are_never_confused():
    for text in ("1GB/s", "1 GBps", "8Gb/s", "8Gbps", "8gbit", "8000 Mbit/s", "1e9B/s", "1gbyte/s"):
        assert units.parse_bandwidth(text) == 1e9
    assert units.parse_bandwidth("2GiB/s") == 2 << 30
    for text in ("8", "8G", "8GB", "8gb/s", "8gbps", "8GBPS", "8GB/S", "GB/s", "-1GB/s", "1,5GB/s"):
        with pytest.raises(ValueError, match="for bytes"):
            units.parse_bandwidth(text)


@given(st.floats(min_value=0, allow_infinity=False))
def test_exact_texts_parse_back(value):
    assert units.parse_seconds(units.exact_seconds(value)) == value
    assert units.parse_bandwidth(units.exact_bandwidth(value)) == value
