"""The codecs' lengths, alignment and aliasing. The driver fails any call that strays."""

import itertools

import pytest

from tests.unit.kernels.cases import generator
from tests.unit.kernels.driver import AT_END, Driver
from tests.unit.kernels.quantized_cases import CODECS, TARGETS, check, ordinary
from tests.unit.kernels.quantized_reference import TILE

every_codec = pytest.mark.parametrize(("type_", "precision"), CODECS)


@every_codec
def test_every_length(kernels: Driver, type_: str, precision: str) -> None:
    rng = generator(type_, precision)
    shapes = [("p", "quantized"), ("n", "plain"), ("pn", "both")]
    for length in [*range(2 * TILE + 2), *range(3 * TILE, 40 * TILE, 2 * TILE - 1)]:
        for kinds, targets in shapes:
            sources = ordinary(rng, type_, precision, length, kinds)
            for gap in (0, AT_END):
                gaps = [gap] * (len(kinds) + 2)
                check(kernels, type_, precision, sources, targets, length=length, gaps=gaps)


@every_codec
def test_every_mix_of_operands_at_any_alignment(
    kernels: Driver, type_: str, precision: str
) -> None:
    rng = generator(type_, precision)
    mixes = ["".join(mix) for count in (1, 2, 3) for mix in itertools.product("pn", repeat=count)]
    for kinds, targets, divisor in itertools.product(mixes, TARGETS, (1, 3)):
        length = int(rng.integers(TILE, 40 * TILE))
        sources = ordinary(rng, type_, precision, length, kinds)
        places = [None, *(index for index, kind in enumerate(kinds) if kind == "p")]
        check(
            kernels,
            type_,
            precision,
            sources,
            targets,
            length=length,
            in_place=places[rng.integers(len(places))],
            divisor=divisor,
            gaps=rng.integers(-1, 64, len(kinds) + 2).tolist(),
        )


@every_codec
def test_over_a_thousand_sources(kernels: Driver, type_: str, precision: str) -> None:
    sources = ordinary(generator(type_, precision), type_, precision, 75, "pnppn") * 206
    check(kernels, type_, precision, sources, divisor=len(sources))


@every_codec
def test_a_long_array(kernels: Driver, type_: str, precision: str) -> None:
    sources = ordinary(generator(type_, precision), type_, precision, 70_001, "pnn")
    check(kernels, type_, precision, sources, in_place=0)
