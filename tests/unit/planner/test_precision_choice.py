"""When the planner gives up exactness, and what it then runs."""

import pytest

import plait
from plait.settings import read_settings
from plait.topology import Network, Topology


def hosts(count, each=1, gbits=1):
    ranks = range(count * each)
    return Topology(tuple(rank // each for rank in ranks), network=Network(speed=gbits * 1e9))


def chosen(topology, nbytes, precision="fp8", **options):
    return plait.explain("all_reduce", topology, nbytes, precision=precision, **options).options[0]


@pytest.mark.parametrize(
    ("topology", "nbytes", "options", "quantizes"),
    [
        (hosts(4), 1 << 20, {}, True),
        (hosts(40, 8), 1 << 28, {}, True),
        (hosts(4, gbits=0.01), 4096, {}, False),
        (hosts(4, gbits=0.01), 4100, {}, True),
        (hosts(1, 4), 1 << 26, {}, False),
        (hosts(1), 1 << 26, {}, False),
        (hosts(4), 1 << 26, {"precision": "bf16", "element_bytes": 2}, False),
        (hosts(4), 1 << 26, {"reproducible": True}, False),
    ],
)
def test_the_setting_is_used_only_for_a_gain(topology, nbytes, options, quantizes):
    assert (
        chosen(topology, nbytes, may_be_exact=True, **options).precision != "exact"
    ) == quantizes


def test_the_argument_is_used_even_without_a_gain():
    assert chosen(hosts(1, 4), 64).precision == "fp8"


def test_a_slow_link_is_predicted_to_gain_what_its_bytes_do():
    exact, quantized = (chosen(hosts(2), 1 << 26, each).seconds for each in ("exact", "fp8"))
    assert 3.3 < exact / quantized < 32 / 8.25


def test_a_host_adds_its_own_inputs_first_even_if_its_link_seems_fast():
    topology = Topology((0, 0, 1, 1), crowding=2.0, network=Network(speed=10e9, virtual=True))
    assert chosen(topology, 1 << 24).algorithm.startswith("hierarchical")


@pytest.mark.parametrize("text", ["fp4", "broadcast=fp8", "all_reduce=", "=fp8", "fp8,"])
def test_a_bad_setting_lists_the_good_ones(text):
    with pytest.raises(ValueError, match=r"must be fp8, int8, bf16 or exact.*all_to_all"):
        read_settings({"PLAIT_PRECISION": text})


def test_ranks_compare_what_their_settings_mean():
    one, other = ({"PLAIT_PRECISION": t} for t in ("fp8", "reduce_scatter=FP8, all_reduce=fp8"))
    assert read_settings(one).agreed() == read_settings(other).agreed() != {}
    assert read_settings({"PLAIT_PRECISION": "exact"}).agreed() == {}
