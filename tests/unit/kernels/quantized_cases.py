"""Inputs for the codecs, and the comparison of their results with the reference."""

import functools
from collections.abc import Sequence

import numpy as np

from tests.unit.kernels import quantized_reference as reference
from tests.unit.kernels.driver import ABSENT, PRECISIONS, Driver
from tests.unit.kernels.quantized_reference import TILE
from tests.unit.kernels.reference import FLOAT8

FLOATS = ["float32", "bfloat16", "float16"]
CODECS = [(type_, name) for type_ in FLOATS for name in PRECISIONS if name != "exact"]
SCALED = [(type_, name) for type_, name in CODECS if name != "bf16"]
WIDENED = {"float16": "float32"} | dict.fromkeys(FLOAT8, "bfloat16")
TARGETS = ["quantized", "plain", "both"]


def ordinary(rng: np.random.Generator, type_: str, precision: str, length: int, kinds: str):
    """A source for each letter: "p" for plain, and "n" for quantized. Tiles differ in size."""
    sizes = np.repeat(2 ** rng.uniform(-6, 6, length // TILE + 1), TILE)[:length]
    rows = (rng.normal(size=(len(kinds), length)) * sizes).astype(np.float32)
    return [
        reference.quantize(row, type_, precision) if kind == "n" else row.astype(type_)
        for row, kind in zip(rows, kinds, strict=True)
    ]


def check(
    kernels: Driver,
    type_: str,
    precision: str,
    sources: Sequence[np.ndarray],
    targets: str = "both",
    *,
    length: int | None = None,
    in_place: int | None = None,
    divisor: int = 1,
    gaps: Sequence[int] | None = None,
    odd_mode: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Require the reference's bytes in the targets and no other change; return both targets.

    A source of bytes is quantized. `in_place` is the source that serves as the plain target. `gaps`
    are those of the sources, the quantized target and the plain target.
    """
    length = len(sources[0]) if length is None else length
    is_quantized = [source.dtype == np.uint8 for source in sources]
    with np.errstate(all="ignore"):
        terms = [
            reference.widen(source, length, type_, precision) if quantized else source.astype("f4")
            for source, quantized in zip(sources, is_quantized, strict=True)
        ]
        total = functools.reduce(np.add, terms) / np.float32(max(divisor, 1))

    sizes = [reference.chunk_bytes(length, type_, precision), length * np.dtype(type_).itemsize]
    before = [*sources, *(np.full(size, 0xEE, np.uint8) for size in sizes)]
    expected = list(before)
    quantized_target = plain_target = ABSENT
    if targets != "plain":
        quantized_target = len(sources)
        expected[quantized_target] = reference.quantize(total, type_, precision)
        total = reference.widen(expected[quantized_target], length, type_, precision)
    if targets != "quantized":
        plain_target = len(sources) + 1 if in_place is None else in_place
        expected[plain_target] = reference.rounded(total, type_)

    _, after = kernels.convert(
        type_,
        precision,
        length,
        before,
        range(len(sources)),
        is_quantized,
        quantized_target=quantized_target,
        plain_target=plain_target,
        divisor=divisor,
        gaps=gaps,
        odd_mode=odd_mode,
    )
    for number, (actual, wanted) in enumerate(zip(after, expected, strict=True)):
        if actual.tobytes() != wanted.tobytes():
            raw = np.frombuffer(wanted.tobytes(), np.uint8)
            byte = np.flatnonzero(actual != raw)[0]
            raise AssertionError(
                f"{length} of {type_} in {precision}, {len(sources)} sources, targets {targets}: "
                f"byte {byte} of buffer {number} is {actual[byte]:#x}, not {raw[byte]:#x}"
            )
    return after[len(sources)], after[plain_target].view(type_)
