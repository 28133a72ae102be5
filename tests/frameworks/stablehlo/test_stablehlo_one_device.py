"""Whole training steps on one device, through `plait.jax.jit` and through an export to IREE."""

from importlib.util import find_spec

import numpy as np
import pytest

from tests.frameworks.stablehlo.stablehlo_process import apart

MODELS = ("transformer", "pmap")
HAS_IREE = find_spec("iree") is not None

pytestmark = [pytest.mark.long, pytest.mark.parametrize("model", MODELS)]


@pytest.fixture(scope="module")
def runs():
    return apart("stablehlo_models", "everything", MODELS, HAS_IREE)


def check_close(found, expected):
    assert not isinstance(found, str), found
    for ours, theirs in zip(found, expected, strict=True):
        scale = np.abs(theirs).max()
        assert scale > 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * scale, strict=True)


def test_no_collective_is_left_in_the_compiled_step(runs, model):
    (before, expected), (after, found) = runs[model][0]
    assert set(before) == {"all-reduce", "all-gather", "reduce-scatter", "collective-permute"}
    assert not after
    check_close(found, expected)


@pytest.mark.skipif(not HAS_IREE, reason="IREE is not installed")
def test_iree_runs_the_export_only_after_the_passes(runs, model):
    ((_, expected), _), ((before, complaint), (after, found)) = runs[model]
    assert len(before) == 4
    assert isinstance(complaint, str)
    assert not after
    check_close(found, expected)
