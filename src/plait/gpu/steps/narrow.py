"""Low precision, in the encodings of native/kernels/encodings.h and with their bits.

A narrow vector is its codes, those of a word in one integer, and the scale of each word's tile.
In memory the codes come first, and the scales start half a slice further on.
"""

import triton
import triton.language as tl

from plait.gpu.steps.arithmetic import as_bits, as_float, round_to

_ANCHOR = tl.constexpr(float(3 << 22))  # Floats near it are 1 apart, so adding it rounds.


@triton.jit
def _addresses(
    start: tl.tensor,
    k: tl.tensor,
    WORDS: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tuple:
    CODES: tl.constexpr = tl.uint16 if tl.float32 == TYPE and PRECISION != "bf16" else tl.uint32
    SCALE: tl.constexpr = tl.uint8 if PRECISION == "fp8" else tl.uint16
    index = k // 8 + tl.arange(0, WORDS)
    scales = (start + SLICE // 2).to(tl.pointer_type(SCALE)) + index // (4 * TYPE.itemsize)
    return start.to(tl.pointer_type(CODES)) + index, scales, index


@triton.jit
def load(
    start: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    WORDS: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tuple:
    """What stands for the bytes from `k` on, of a slice that has `n` when it is widened."""
    codes_at, scales_at, index = _addresses(start, k, WORDS, TYPE, PRECISION, SLICE)
    codes = tl.load(codes_at, index * 8 < n, 0).to(tl.int32)
    if PRECISION == "bf16":
        return codes, codes
    else:
        return codes, tl.load(scales_at, index * 8 < n, 0).to(tl.int32)


@triton.jit
def store(
    start: tl.tensor,
    vector: tl.tuple,
    k: tl.tensor,
    n: tl.tensor,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    codes_at, scales_at, index = _addresses(start, k, vector[0].shape[0], TYPE, PRECISION, SLICE)
    tl.store(codes_at, vector[0], index * 8 < n)
    if PRECISION != "bf16":
        tl.store(scales_at, vector[1], (index * 8 < n) & (index % (4 * TYPE.itemsize) == 0))


@triton.jit
def _decode(code: tl.tensor, scale: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`code` has its sign in all its upper bits."""
    if PRECISION == "fp8":
        shifted = code << 7
        half = (shifted ^ (shifted + 0x80) & 0x4000).to(tl.int16).to(tl.float16, bitcast=True)
        return half.to(tl.float32) * 256.0 * as_float(scale << 23)
    else:
        fraction = as_bits(code.to(tl.float32) * (1.0 / 127))
        return as_float(tl.where(code == -128, -1, fraction)) * as_float(scale << 16)


@triton.jit
def widen(vector: tl.tuple, TYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    if PRECISION == "bf16":
        return as_float(vector[0] << 16), as_float(vector[0] >> 16 << 16)
    else:
        values: tl.tuple = ()
        for k in tl.static_range(8 // TYPE.itemsize):
            values += (_decode(vector[0] << 24 - 8 * k >> 24, vector[1], PRECISION),)
        return values


@triton.jit
def _largest_of_tile(magnitudes: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    WORDS: tl.constexpr = magnitudes.shape[0]
    largest = tl.max(tl.reshape(magnitudes, (WORDS // TILE, TILE)), 1)
    return tl.reshape(tl.broadcast_to(largest[:, None], (WORDS // TILE, TILE)), (WORDS,))


@triton.jit
def _encode(value: tl.tensor, scale: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "fp8":
        magnitude = as_float(as_bits(value) & 0x7FFFFFFF) * as_float(254 - scale << 23)
        binade = tl.maximum(as_bits(magnitude) & 0x7F800000, 121 << 23)
        total = as_bits(magnitude + as_float(binade + (20 << 23) + (-8 * 141 & 0x7F)))
        return total + (total >> 20) & 0x7F | as_bits(value) >> 24 & 0x80
    else:
        bound = tl.where(scale == 0, 1.0, as_float(scale << 16))
        boost = as_float(tl.where(as_bits(bound) < 7 << 23, 191 << 23, 127 << 23))
        factor = tl.div_rn(tl.full(bound.shape, 127, tl.float32), bound * boost)
        return as_bits(value * boost * factor + _ANCHOR) & 0xFF


@triton.jit
def quantise(values: tl.tuple, TYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    if PRECISION == "bf16":
        lower, upper = round_to(values[0], tl.bfloat16), round_to(values[1], tl.bfloat16)
        codes = (upper << 16 | lower & 0xFFFF).to(tl.int32)
        return codes, codes
    else:
        return _quantise_tiles(values, TYPE, PRECISION)


@triton.jit
def _quantise_tiles(values: tl.tuple, TYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    # The least magnitude that the type rounds to infinity, and the last code's below that.
    OVERFLOW: tl.constexpr = (
        0x7F800000 if tl.float32 == TYPE else 0x7F7F8000 if tl.bfloat16 == TYPE else 0x477FF000
    )
    CEILING: tl.constexpr = OVERFLOW - 1 & -(1 << (20 if PRECISION == "fp8" else 16))
    LOST: tl.constexpr = 0x7F if PRECISION == "fp8" else 0x80
    finite: tl.tuple = ()
    largest = tl.zeros(values[0].shape, tl.int32)
    for k in tl.static_range(len(values)):
        magnitude = as_bits(values[k]) & 0x7FFFFFFF
        kept = tl.where(magnitude < OVERFLOW, tl.minimum(magnitude, CEILING), 0)
        finite += (as_float(as_bits(values[k]) ^ magnitude | kept),)
        largest = tl.maximum(largest, kept)
    largest = _largest_of_tile(largest, 4 * TYPE.itemsize)
    if PRECISION == "fp8":
        scale = tl.maximum((largest + 0x1FFFFF >> 23) - 8, 1)
    else:
        scale = largest + 0xFFFF >> 16
    codes = tl.zeros(largest.shape, tl.int32)
    for k in tl.static_range(len(values)):
        is_lost = as_bits(values[k]) & 0x7FFFFFFF >= OVERFLOW
        codes |= tl.where(is_lost, LOST, _encode(finite[k], scale, PRECISION)) << 8 * k
    return codes, scale
