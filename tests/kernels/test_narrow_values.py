"""The codecs' arithmetic: every result has exactly the reference's bits."""

import numpy as np
import pytest

from . import cases
from .cases import generator
from .driver import Driver
from .narrow_cases import CODECS, TARGETS, check
from .narrow_reference import TILE

every_codec = pytest.mark.parametrize(("type_", "precision"), CODECS)


@every_codec
@pytest.mark.parametrize("odd_mode", [False, True])
def test_special_and_random_values(
    kernels: Driver, type_: str, precision: str, odd_mode: bool
) -> None:
    rng = generator(type_, precision)
    pairs = cases.combinations(cases.special_values(kernels, type_), 2)
    noise = cases.random_bits(rng, type_, 2, 4001)
    for rows in (pairs, np.repeat(pairs, TILE // 2, axis=1), noise):
        for targets in TARGETS:
            check(kernels, type_, precision, rows[:1], targets, odd_mode=odd_mode)
            check(kernels, type_, precision, rows, targets, odd_mode=odd_mode)


@pytest.mark.parametrize(("type_", "precision"), [c for c in CODECS if c[0] != "float32"])
def test_every_sixteen_bit_value(kernels: Driver, type_: str, precision: str) -> None:
    values = np.arange(2**16, dtype=np.uint16).view(type_)
    for row in (values, np.roll(values, 15), generator().permutation(values)):
        check(kernels, type_, precision, [row])
