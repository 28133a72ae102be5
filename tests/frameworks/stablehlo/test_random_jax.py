"""Seeded JAX functions give the same under XLA with and without the passes."""

from collections import Counter

import numpy as np
import pytest

from tests.frameworks.stablehlo.stablehlo_process import apart

OUTCOMES = {
    (1,): {"removed"},
    (1, 4): {"removed", "rewritten", "kept"},
    (4, 1): {"removed", "rewritten", "kept"},
    (2, 2): {"removed", "rewritten", "kept"},
}
SEEDS = 6


@pytest.mark.long
def test_xla_gets_the_same(soak):
    seen = {shape: Counter() for shape in OUTCOMES}
    for first in range(0, SEEDS * soak, SEEDS):  # A process has a deadline.
        seeds = range(first, first + SEEDS)
        runs = apart("stablehlo_generated", "run", list(OUTCOMES), seeds, devices=4)
        for case, (outcomes, expected, *results) in runs.items():
            seen[case[0]] += outcomes
            assert expected.any(), case
            slack = 1e-5 * np.abs(expected).max() * (expected.dtype.kind == "f")
            for found in results:
                np.testing.assert_allclose(
                    found, expected, 0, slack, err_msg=str(case), strict=True
                )
    assert {shape: set(outcomes) for shape, outcomes in seen.items()} == OUTCOMES
