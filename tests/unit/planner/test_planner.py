import math
import subprocess
import sys

import pytest

import plait
from plait.compiler.plan import Protocol
from plait.language.collectives import COLLECTIVES
from plait.planner.buffers import buffer_bytes, non_temporal_from, packet_bytes
from plait.planner.choice import find_candidates, table
from plait.planner.spec import Constraints, Rounding
from plait.planner.targets.cpu import Cpu
from plait.planner.tuning import Timings
from plait.topology import Network, Topology, discovery


def chosen(*arguments, **options):
    return plait.explain(*arguments, **options).options[0]


def test_latency_decides_small_calls_and_bandwidth_large_ones():
    assert chosen("all_reduce", 2, 8)[:2] == ("one_shot", "ll")
    assert chosen("all_reduce", 2, 4 << 20)[:2] == ("two_shot", "simple")


@pytest.mark.parametrize(
    ("collective", "ranks", "nbytes", "expected"),
    [
        ("all_reduce", 16, 128, "recursive_doubling simple 1"),
        ("all_reduce", 16, 4 << 10, "recursive_doubling simple 1"),
        ("all_reduce", 16, 64 << 10, "two_shot simple 1"),
        ("all_gather", 8, 128 << 10, "direct simple 1"),
        ("all_to_all", 8, 4 << 10, "direct simple 1"),
        ("broadcast", 8, 16 << 10, "chain simple 1"),
        ("broadcast", 8, 1 << 20, "chain simple 2"),
        ("broadcast", 16, 8 << 10, "binomial simple 1"),  # For its latency, which tuning hides.
        ("reduce", 4, 4 << 10, "binomial simple 1"),  # Likewise.
        ("reduce", 4, 1 << 20, "two_shot simple 2"),
    ],
)
def test_ranks_with_a_core_each_get_what_measured_best(collective, ranks, nbytes, expected):
    best = chosen(collective, Topology((0,) * ranks), nbytes)
    assert f"{best.algorithm} {best.protocol} {best.channels}" == expected


def test_many_hosts_get_few_messages():
    hosts = Topology(tuple(range(16)), network=Network(virtual=True))
    assert chosen("all_reduce", hosts, 8).algorithm == "recursive_doubling"
    assert chosen("broadcast", hosts, 8).algorithm == "binomial"
    for collective in ("all_gather", "all_to_all"):
        assert chosen(collective, Topology(tuple(range(64))), 512).algorithm == "butterfly"
    assert chosen("all_to_all", Topology(tuple(range(64))), 1 << 28).algorithm == "pairwise"


def test_a_link_carries_long_arrays_as_seldom_as_can_be():
    pairs = Topology((0, 0, 1, 1), network=Network(speed=1e9))
    for collective in COLLECTIVES.keys() - {"gather", "scatter", "all_to_all"}:
        best = plait.explain(collective, pairs, 64 << 20).options[0]
        crossings = 0.5 if collective in ("all_gather", "reduce_scatter") else 1
        assert best.seconds < 1.1 * crossings * (64 << 20) * 8 / 1e9
    assert chosen("broadcast", Topology(tuple(range(8))), 64 << 20).algorithm == "chain"


def test_channels_are_striped_over_interfaces():
    topology = Topology((0, 1), network=Network(speed=1e9, interfaces=4))
    assert chosen("all_reduce", topology, 64 << 20).channels == 4


@pytest.mark.parametrize("network", [Network(speed=1e9), Network("fabric", 400e9)], ids=str)
@pytest.mark.parametrize(
    "hosts", [(0, 0, 1, 1), (0, 0, 1, 1, 2, 2, 3, 3), (0, 0, 0, 1, 1)], ids=str
)
def test_only_long_bfloat16_sums_are_rounded_at_each_level(hosts, network):
    topology = Topology(hosts, network=network)
    long = plait.explain("all_reduce", topology, 256 << 10, dtype="bfloat16").candidate
    assert long.source.roundings == 2
    assert long.crossing == pytest.approx(2 * max(hosts) / (max(hosts) + 1))
    assert plait.explain("all_reduce", topology, 8, dtype="bfloat16").verdict.rounds_once


@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "reduce_scatter"])
@pytest.mark.parametrize(("hosts", "each"), [(2, 4), (1, 18), (17, 2)])
def test_types_of_little_range_get_no_partial_sums(collective, hosts, each):
    topology = Topology(tuple(rank // each for rank in range(hosts * each)))
    wanted = Constraints(protocol=Protocol.simple, channels=1, rounding=Rounding.ONCE)
    found = find_candidates(collective, topology, 0, wanted, Cpu())
    assert found and all(candidate.verdict().rounds_once for candidate in found)


def test_float16_has_only_widened_partial_sums_whatever_a_table_has():
    topology = Topology((0,) * 4 + (1,) * 4, network=Network(speed=1e9))
    times = {"hierarchical simple 1": [1, 1], "two_shot simple 1": [9, 9e9]}
    for timings in (None, Timings([16, 1 << 30], times)):

        def source(timings=timings, **call):
            options = {"ranks": topology, "nbytes": 64 << 20, "_timings": timings}
            return plait.explain("all_reduce", dtype="float16", **call, **options).candidate.source

        assert source().widens and source(op="avg").widens
        assert source(op="max").name.startswith("hierarchical") and not source(op="max").widens
        for call in ({"op": "prod"}, {"reproducible": True}, {"precision": "fp8"}):
            assert source(**call).name.startswith("relay")


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_one_rank_of_a_thousand_is_planned_without_the_others(collective):
    topology = Topology(tuple(rank // 8 for rank in range(1024)))
    best = table(collective, topology, 0, Constraints(), Cpu())[-1][1]
    assert 0 < sum(map(len, best.plan(77).lanes)) < 16 * 1024
    assert "schedule" not in vars(best) | vars(best.source)


def test_narrow_floats_are_not_summed_in_stages():
    options = plait.explain("all_reduce", Topology(tuple(range(16))), 8, rounds_once=True).options
    assert {option.algorithm for option in options} == {"one_shot", "two_shot"}


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("topology", [Topology((0, 0)), Topology((0, 0, 0, 1, 1), 2.5)], ids=str)
def test_explain_shows_what_the_runtime_would_choose(collective, topology):
    rows = table(collective, topology, 0, Constraints(), Cpu())
    blocks = 1 if collective in ("all_reduce", "reduce", "broadcast") else topology.ranks
    for length in {edge + step for edge, _ in rows for step in (0, 1)}:
        best = next((candidate for edge, candidate in rows if length <= edge), rows[-1][1])
        options = plait.explain(collective, topology, length * blocks).options
        assert options[0][:3] == (
            best.choice.algorithm,
            best.choice.protocol.name,
            best.choice.channels,
        )
        assert options == sorted(options, key=lambda option: option.seconds)


def test_planning_needs_no_engine():
    code = "import plait, sys; plait.explain('gather', 4, 64).stages(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert "plait.planner" in loaded and not {"plait._native", "numpy"} & set(loaded)


@pytest.mark.parametrize(
    ("cores", "quota", "expected"),
    [
        ([[0, 1]] * 2, float("inf"), 1),
        ([[0, 1]] * 5, float("inf"), 2.5),
        ([[0], [0], [1, 2, 3]], float("inf"), 2),
        ([list(range(64))] * 4, 2, 2),
    ],
)
def test_crowding_counts_affinity_and_quota(cores, quota, expected):
    assert max(discovery.ranks_per_core(cores, quota), 1) == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert discovery.core_quota(tmp_path, tmp_path / "membership") == 1.5


def test_a_protocol_that_would_need_too_many_channels_is_passed_over():
    options = plait.explain("all_reduce", 2, 8, algorithm="two_shot", channels=40).options
    assert [option.protocol for option in options] == ["simple"]


@pytest.mark.parametrize("shape", ["ring:32", "full:2,hosts=2"])
def test_a_phase_is_costed_without_the_links_of_the_whole_job(shape):
    assert "chosen" in str(plait.explain("all_reduce", plait.load_topology(shape), 1 << 20))


def test_outputs_are_streamed_from_half_of_the_shared_cache():
    caches = [None, 1 << 20, 16 << 20, 384 << 20]
    assert [non_temporal_from(cache) >> 20 for cache in caches] == [16, 4, 8, 16]


def test_a_zero_copy_send_is_not_charged_for_reading_its_source():
    """Every rank receives the same bytes either way, and the ring also waits for seven hops."""
    topology = Topology(tuple(range(8)), network=Network(speed=math.inf, virtual=True))
    direct, ring = (
        plait.explain("all_gather", topology, 16 << 20, algorithm=name).options[0].seconds
        for name in ("direct", "ring")
    )
    assert direct < ring


@pytest.mark.parametrize(("hosts", "tcp", "fabric"), [(4, 956, 956), (8, 956, 256), (16, 508, 256)])
def test_a_fabric_is_planned_with_its_packets_even_before_it_is_joined(hosts, tcp, fabric):
    sockets, rdma = (Topology(tuple(range(hosts)), network=Network(k)) for k in ("tcp", "fabric"))
    assert buffer_bytes(sockets) == tcp << 10
    assert buffer_bytes(rdma) == packet_bytes(sockets) == fabric << 10
