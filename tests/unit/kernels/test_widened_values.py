"""The codecs for partial sums of float16 and float8. An instruction set has them as "exact"."""

import numpy as np
import pytest

from tests.unit.kernels.driver import Driver
from tests.unit.kernels.quantized_cases import WIDENED
from tests.unit.kernels.reference import dtype_of


def assert_same(raw: np.ndarray, expected: np.ndarray) -> None:
    actual, wanted = (each.astype(np.float32) for each in (raw.view(expected.dtype), expected))
    np.testing.assert_array_equal(actual, wanted)
    assert (np.signbit(actual) == np.signbit(wanted))[~np.isnan(wanted)].all()


@pytest.mark.parametrize("type_", WIDENED)
@pytest.mark.parametrize("length", [1, 33, 70001])
def test_a_sum_is_widened_and_then_finished(kernels: Driver, type_: str, length: int) -> None:
    narrow, wide = dtype_of(type_), dtype_of(WIDENED[type_])
    codes = np.random.default_rng(length).integers(256, size=(3, length * narrow.itemsize))
    a, b, c = codes.astype(np.uint8).view(
        narrow
    )  # Any bits, so many partial sums overflow `narrow`.
    with np.errstate(all="ignore"):
        partial = (a.astype(np.float32) + b.astype(np.float32)).astype(wide)
        mean = ((partial.astype(np.float32) + c.astype(np.float32)) / np.float32(3)).astype(narrow)

    buffers = [a, b, np.zeros(length, wide)]
    sizes, after = kernels.convert(
        type_, "exact", length, buffers, [0, 1], [False, False], quantized_target=2
    )
    assert sizes == [narrow.itemsize, 2 * narrow.itemsize, 0]
    assert_same(after[2], partial)
    _, after = kernels.convert(
        type_, "exact", length, [partial, c], [0, 1], [True, False], plain_target=1, divisor=3
    )
    assert_same(after[1], mean)
