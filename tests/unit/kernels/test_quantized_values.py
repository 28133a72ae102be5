"""The codecs' arithmetic: every result has exactly the reference's bits."""

import ml_dtypes
import numpy as np
import pytest

from tests.unit.kernels import cases
from tests.unit.kernels.cases import generator
from tests.unit.kernels.driver import PRECISIONS, TYPES, Driver
from tests.unit.kernels.quantized_cases import (
    CODECS,
    FLOATS,
    SCALED,
    TARGETS,
    WIDENED,
    check,
    ordinary,
)
from tests.unit.kernels.quantized_reference import (
    BFLOAT16,
    FP8,
    SCALE_BYTES,
    TILE,
    code_type,
    quantized,
)

every_codec = pytest.mark.parametrize(("type_", "precision"), CODECS)
every_scaled_codec = pytest.mark.parametrize(("type_", "precision"), SCALED)


def with_neighbours(values: np.ndarray) -> np.ndarray:
    """Positive float32 values, the floats on either side, and the negatives of them all."""
    bits = values.astype(np.float32).view(np.uint32)
    near = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    return np.concatenate([near, -near])


def in_tiles_with(amax: float, values: np.ndarray) -> np.ndarray:
    """Tiles that each start with `amax`, which fixes their scale."""
    rows = np.pad(values, (0, -len(values) % (TILE - 1))).reshape(-1, TILE - 1)
    return np.insert(rows, 0, amax, axis=1).ravel()


def test_exactly_the_meaningful_codecs_exist(kernels: Driver) -> None:
    for type_ in TYPES:
        for precision in PRECISIONS:
            expected = [0, 0, 0]
            if (type_, precision) in CODECS:
                code = code_type(type_, precision)
                expected = [np.dtype(type_).itemsize, code.itemsize, SCALE_BYTES[precision]]
            elif precision == "exact" and type_ in WIDENED:
                continue  # An instruction set's table has the codec that widens there.
            empty = [np.empty(0, np.uint8)]
            sizes, _ = kernels.convert(type_, precision, 0, empty, [0], [False], plain_target=0)
            assert sizes == expected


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


@pytest.mark.parametrize(("type_", "precision"), [c for c in SCALED if c[0] != "float32"])
def test_every_sixteen_bit_value_as_a_tiles_largest(
    kernels: Driver, type_: str, precision: str
) -> None:
    values = np.arange(2**15, dtype=np.uint16).view(type_)
    tiles = np.zeros((len(values), TILE), type_)
    tiles[np.arange(len(values)), generator().integers(TILE, size=len(values))] = values
    _, plain = check(kernels, type_, precision, [tiles.ravel()])
    with np.errstate(invalid="ignore"):
        assert np.array_equal(np.isfinite(plain), np.isfinite(tiles.ravel()))


@every_codec
def test_every_code_widens(kernels: Driver, type_: str, precision: str) -> None:
    if precision == "bf16":
        codes, scales = np.arange(2**16, dtype=np.uint16), np.empty(0, np.uint8)
    else:
        choices = {
            "fp8": np.arange(1, 248, dtype=np.uint8),
            "int8": np.r_[0, 1, 0x7F7F, 2:0x7F80:127].astype(np.uint16),
        }[precision]
        codes = np.tile(np.arange(256, dtype=np.uint8), len(choices))
        scales = np.repeat(choices, 256 // TILE)
    chunk = np.concatenate([codes.view(np.uint8), scales.view(np.uint8)])
    check(kernels, type_, precision, [chunk], "plain", length=len(codes))


@pytest.mark.parametrize("exponent", [-126, -120, -20, 0, 1, 119])
def test_every_fp8_code_and_tie(kernels: Driver, exponent: int) -> None:
    exact = np.arange(0x7F, dtype=np.uint8).view(FP8).astype(np.float32)
    scale = np.float32(2.0**exponent)
    points = np.concatenate([exact[1:-1], (exact[:-1] + exact[1:]) / 2]) * scale
    values = in_tiles_with(448 * scale, with_neighbours(points))
    chunk, _ = check(kernels, "float32", "fp8", [values])
    assert chunk[: len(values)].tobytes() == (values / scale).astype(FP8).tobytes()
    assert set(chunk[len(values) :]) == {127 + exponent}


@pytest.mark.parametrize("exponent", [-133, -127, -126, -20, 0, 121])
def test_every_int8_code_and_tie(kernels: Driver, exponent: int) -> None:
    step = np.float32(2.0**exponent)
    values = in_tiles_with(127 * step, with_neighbours(np.arange(0.5, 127, 0.5) * step))
    chunk, _ = check(kernels, "float32", "int8", [values])
    assert np.array_equal(chunk[: len(values)].view(np.int8), np.rint(values / step))


def test_every_bfloat16_tie(kernels: Driver) -> None:
    ties = np.arange(2**15, dtype=np.uint32) << 16 | 0x8000
    values = with_neighbours(ties.view(np.float32))
    chunk, _ = check(kernels, "float32", "bf16", [values])
    numbers = ~np.isnan(values)
    assert chunk.view(BFLOAT16)[numbers].tobytes() == values[numbers].astype(BFLOAT16).tobytes()


@pytest.mark.parametrize("type_", ["bfloat16", "float16"])
def test_sums_at_every_sixteen_bit_tie(kernels: Driver, type_: str) -> None:
    values = np.arange(2**16, dtype=np.uint16).view(type_)
    for precision, targets in [("bf16", "both"), ("fp8", "plain"), ("int8", "plain")]:
        check(kernels, type_, precision, [values, np.roll(values, 1)], targets, divisor=2)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
@pytest.mark.parametrize("odd_mode", [False, True])
def test_where_the_scale_changes(kernels: Driver, precision: str, odd_mode: bool) -> None:
    fractions = [1, 1 + 2**-7, 1.75, 1.875, 1.9375, 2 - 2**-7, 2 - 2**-8]
    amax = with_neighbours(np.outer(np.ldexp(1.0, np.arange(-149, 128)), fractions).ravel())
    tiles = generator().uniform(-1, 1, (len(amax), TILE)).astype(np.float32)
    tiles[:, 0] = 1
    tiles *= amax[:, None]
    _, plain = check(kernels, "float32", precision, [tiles.ravel()], odd_mode=odd_mode)

    error = np.abs(plain.reshape(tiles.shape).astype(np.float64) - tiles).max(axis=1)
    relative, floor = {"fp8": (1 / 16, 2.0**-136), "int8": (1 / 250, 2.0**-140)}[precision]
    assert np.all(error <= np.abs(amax.astype(np.float64)) * relative + floor)


@every_codec
def test_divisors(kernels: Driver, type_: str, precision: str) -> None:
    sources = ordinary(generator(type_, precision), type_, precision, 301, "pn")
    for divisor in (0, 2, 7, 1000, 2**24 + 1, 2**31, 2**32 - 1):
        for targets in ("plain", "both"):
            check(kernels, type_, precision, sources, targets, divisor=divisor)


@every_codec
def test_zeros_and_ones_come_back(kernels: Driver, type_: str, precision: str) -> None:
    values = np.array([0.0, -0.0] * TILE + [1, -1, 0.0, -0.0] * TILE + [1] * 40, type_)
    _, plain = check(kernels, type_, precision, [values])
    assert np.array_equal(plain, values)
    if precision != "int8":
        assert plain.tobytes() == values.tobytes()


@every_codec
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_spoils_no_neighbour(
    kernels: Driver, type_: str, precision: str, bad: float
) -> None:
    (values,) = ordinary(generator(type_, precision), type_, precision, TILE * TILE + 5, "p")
    places = np.arange(0, len(values), TILE + 1)  # Each lane once, and the short tile.
    values[places] = 0
    _, clean = check(kernels, type_, precision, [values])
    values[places] = bad
    _, plain = check(kernels, type_, precision, [values])
    expected = clean.copy()
    expected[places] = bad if precision == "bf16" else np.nan
    assert plain.tobytes() == expected.tobytes()


@every_scaled_codec
def test_a_sum_is_finite_just_if_it_is_in_the_datas_type(
    kernels: Driver, type_: str, precision: str
) -> None:
    info = ml_dtypes.finfo(type_)
    half_step = 2.0 ** (info.maxexp - info.nmant - 2)
    first = np.array([info.max] * 4 + [-info.max] * 4, type_)
    second = (np.array([0, 0.99, 1, 2, 0, -0.99, -1, -2]) * half_step).astype(type_)
    _, plain = check(kernels, type_, precision, [first, second])
    assert np.isnan(plain).tolist() == [False, False, True, True] * 2
    kept = [0, 1, 4, 5]
    assert np.allclose(plain[kept].astype(float), first[kept].astype(float), rtol=1 / 16)


@every_codec
def test_every_reader_of_a_chunk_gets_the_same(kernels: Driver, type_: str, precision: str) -> None:
    rng = generator(type_, precision)
    for rows in (cases.random_bits(rng, type_, 2, 999), ordinary(rng, type_, precision, 999, "pp")):
        chunk, plain = check(kernels, type_, precision, rows)
        _, later = check(kernels, type_, precision, [chunk], "plain", length=999)
        assert later.tobytes() == plain.tobytes()
        with np.errstate(all="ignore"):
            total = rows[0].astype(np.float32) + rows[1].astype(np.float32)
        assert quantized(total, type_, precision).astype(type_).tobytes() == plain.tobytes()


@pytest.mark.parametrize("type_", FLOATS)
@pytest.mark.parametrize(
    ("precision", "values", "expected"),
    [
        ("fp8", [448, -1, 2**-9, -0.0], "7e b8 01 80 7f"),
        ("fp8", [450, 17, 19], "76 50 52 80"),
        ("fp8", [0, np.inf], "00 7f 01"),
        ("int8", [1, -0.5, 0.25, np.nan], "7f c0 20 80 80 3f"),
        ("int8", [0, -0.0], "00 00 00 00"),
    ],
)
def test_worked_examples(
    kernels: Driver, type_: str, precision: str, values: list[float], expected: str
) -> None:
    """The expected bytes do not come from the reference, and so check it too."""
    chunk, _ = check(kernels, type_, precision, [np.array(values, type_)])
    assert chunk.tobytes().hex(" ") == expected
