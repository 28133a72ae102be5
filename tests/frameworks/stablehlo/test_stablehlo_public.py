"""Modules that others wrote: the tests of StableHLO's specification, and those of tt-mlir."""

import re

import pytest

import plait
from plait.graph.stablehlo.parsing import parse
from tests.frameworks.stablehlo.stablehlo_text import collectives_in, outcomes
from tests.support.public import DATA

FOLDER = DATA / "stablehlo"
MESH_AXES = "spec-mesh_axes_replica_group_compatibility"
NEWER_THAN_JAXLIB = re.compile(r'"stablehlo\.collective_reduce"|has_dynamic_root')

pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="the published modules are not in ../shared/data"
)


def modules(name):
    """Without the operations of the dialect `check`, which jaxlib does not have."""
    text = (FOLDER / f"{name}.mlir").read_text()
    return re.sub(r"(?s)\bcheck\.expect\w+ .*?: tensor<\w+>", "", text).split("// -----")


def counts(text):
    """None, and the number of processes that the module's test runs it on."""
    programs = re.search(r"(?s)programs\s*=\s*\[(.*?\])\s*\]", text)
    return [None, programs[1].count("@")] if programs else [None]


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in FOLDER.glob("*.mlir") if path.stem != MESH_AXES)
)
def test_nothing_changes_where_every_collective_communicates(name):
    assert re.search("replica_groups|source_target_pairs", "".join(modules(name)))
    for text in modules(name):
        if NEWER_THAN_JAXLIB.search(text):
            with pytest.raises(ValueError, match=r"line \d+: .*stablehlo\.collective_"):
                plait.optimize(text)
            continue
        for devices in counts(text):
            result = plait.optimize(text, devices=devices)
            assert outcomes(result) == ["kept"] * collectives_in(text).total()
            assert result.graph == str(parse(text, name))


def test_of_the_groups_along_axes_only_those_of_one_device_go():
    (text,) = modules(MESH_AXES)
    result = plait.optimize(text)
    assert outcomes(result) == ["kept"] * 5 + ["removed"]
    assert {each.reason for each in result.findings[:5]} == {"it joins 2 devices"}
    assert collectives_in(result.graph) == {"all_reduce": 3, "all_gather": 1, "all_to_all": 1}
