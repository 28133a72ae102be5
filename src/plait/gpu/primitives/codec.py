"""Low precision, in the encodings of native/kernels/encodings.h and with their bits.

A quantized vector is its codes, those of a unit in one word, and the scale of each unit's block.
In memory the codes come first, and the scales start half a slice further on.
"""

import triton
import triton.language as tl

from plait.compiler.plan import SCALE_BLOCK
from plait.gpu.primitives import batches, memory
from plait.gpu.primitives.arithmetic import as_bits, as_float, pack_word

_BLOCK = tl.constexpr(SCALE_BLOCK)
_ANCHOR = tl.constexpr(float(3 << 22))  # Floats near it are 1 apart, so adding it rounds.


@triton.jit
def load(
    start: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    slice_bytes: tl.tensor,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """What stands for the unit at `offset` in a slice."""
    CODES: tl.constexpr = 8 if PRECISION == "bf16" else 16 // TYPE.itemsize
    SCALE: tl.constexpr = 1 if PRECISION == "fp8" else 2
    codes = memory.load(start + ((offset >> 4) * CODES).to(tl.uint32), mask, CODES)
    if PRECISION == "bf16":
        return codes, offset  # There is no scale, but a vector has two parts.
    else:
        scale_at = start + (slice_bytes // 2 + offset // (_BLOCK * TYPE.itemsize) * SCALE).to(
            tl.uint32
        )
        return codes, memory.load(scale_at, mask, SCALE).to(tl.int32)


@triton.jit
def store(
    start: tl.tensor,
    offset: tl.tensor,
    vector: tl.tuple,
    mask: tl.tensor,
    slice_bytes: tl.tensor,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    CODES: tl.constexpr = 8 if PRECISION == "bf16" else 16 // TYPE.itemsize
    SCALE: tl.constexpr = 1 if PRECISION == "fp8" else 2
    memory.store(start + ((offset >> 4) * CODES).to(tl.uint32), vector[0], mask, CODES)
    if PRECISION != "bf16":
        scale_at = start + (slice_bytes // 2 + offset // (_BLOCK * TYPE.itemsize) * SCALE).to(
            tl.uint32
        )
        is_first = offset & _BLOCK * TYPE.itemsize - 1 == 0
        memory.store(scale_at, vector[1].to(tl.int64), mask & is_first, SCALE)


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
def dequantize(vector: tl.tuple, TYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for k in tl.static_range(16 // TYPE.itemsize):
        if PRECISION == "bf16":
            values += (as_float(vector[0] >> 16 * k << 16),)
        else:
            code = (vector[0] >> k // 4 * 32).to(tl.int32) << 24 - k % 4 * 8 >> 24
            values += (_decode(code, vector[1], PRECISION),)
    return values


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
def quantize(values: tl.tuple, TYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    if PRECISION == "bf16":
        return pack_word(values, 0, 4, tl.bfloat16), tl.zeros(values[0].shape, tl.int32)
    else:
        return _quantize_blocks(values, TYPE, PRECISION)


@triton.jit
def _quantize_blocks(values: tl.tuple, TYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tuple:
    # The least magnitude that the type rounds to infinity, and the last code's below that.
    OVERFLOW: tl.constexpr = (
        0x7F800000 if tl.float32 == TYPE else 0x7F7F8000 if tl.bfloat16 == TYPE else 0x477FF000
    )
    CEILING: tl.constexpr = OVERFLOW - 1 & -(1 << (20 if PRECISION == "fp8" else 16))
    LOST: tl.constexpr = 0x7F if PRECISION == "fp8" else 0x80
    finite: tl.tuple = ()
    largest, codes = tl.zeros(values[0].shape, tl.int32), tl.zeros(values[0].shape, tl.int64)
    for k in tl.static_range(len(values)):
        magnitude = as_bits(values[k]) & 0x7FFFFFFF
        kept = as_bits(values[k]) ^ magnitude | tl.minimum(magnitude, CEILING)
        kept = tl.where(magnitude < OVERFLOW, kept, 0)  # Zero's code is zero.
        codes |= tl.where(magnitude < OVERFLOW, 0, LOST).to(tl.int64) << 8 * k
        finite += (as_float(kept),)
        largest = tl.maximum(largest, kept & 0x7FFFFFFF)
    codes = memory.opaque(codes)
    largest = batches.largest(largest, 2 * TYPE.itemsize)
    if PRECISION == "fp8":
        scale = tl.maximum((largest + 0x1FFFFF >> 23) - 8, 1)
    else:
        scale = largest + 0xFFFF >> 16
    for k in tl.static_range(len(values)):
        codes |= _encode(finite[k], scale, PRECISION).to(tl.int64) << 8 * k
    return codes, scale
