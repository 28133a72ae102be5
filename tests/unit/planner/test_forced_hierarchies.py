"""A hierarchy that is asked for by name is as safe as one that the planner chooses."""

import pytest

import plait
from plait.topology import Network, Topology

TWO_BY_FOUR = Topology((0, 0, 0, 0, 1, 1, 1, 1), network=Network(speed=1e9))


@pytest.mark.parametrize(
    ("dtype", "widens"), [("float16", True), ("bfloat16", False), ("float32", False)]
)
def test_its_partial_sums_cannot_overflow(dtype, widens):
    forced = plait.explain(
        "all_reduce", TWO_BY_FOUR, 1 << 20, dtype=dtype, algorithm="hierarchical"
    )
    assert forced.candidate.source.widens == widens


def test_a_default_precision_leaves_forwarded_counts_exact():
    explained = plait.explain(
        "all_to_all",
        TWO_BY_FOUR,
        64 << 20,
        counts=[1] * 8,
        algorithm="hierarchical",
        precision="fp8",
        may_be_exact=True,
    )
    assert {option.precision for option in explained.options} == {"exact"}
    explained.candidate.plan(0, is_alltoallv=True)


def test_explain_remarks_on_what_a_name_does_not_say():
    hosts = Topology((0, 0, 0, 0, 1, 1, 1, 1))
    assert "wider type" in str(plait.explain("all_reduce", hosts, 1 << 20, dtype="float16"))
    assert not plait.explain("all_reduce", hosts, 1 << 20, dtype="bfloat16").remarks
    opened = plait.explain("all_to_all", hosts, 1 << 20, counts=[1] * 8, algorithm="bruck")
    assert "bytes go by bruck, and longer ones by direct" in str(opened)
