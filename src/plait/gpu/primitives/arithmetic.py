"""Reductions, with the bits of the engine's kernels. `tl.int1` stands for booleans of one byte.

Units are unpacked into *values*: a vector for each of a unit's elements, floats in 32 bits or more.
"""

import triton
import triton.language as tl

from plait.gpu.primitives import memory

_ONES, _LOW_SEVEN = tl.constexpr(0x0101010101010101), tl.constexpr(0x7F7F7F7F7F7F7F7F)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.float64:
        return value.to(tl.int64, bitcast=True)
    else:
        return value.to(tl.int32, bitcast=True)


@triton.jit
def widen(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The element in the lowest bits. Eight booleans stay in their word, each as 0 or 1."""
    if tl.float64 == TYPE:
        return bits.to(tl.float64, bitcast=True)
    elif tl.float32 == TYPE:
        return as_float(bits)
    elif tl.bfloat16 == TYPE:
        return as_float(bits << 16)
    elif tl.float16 == TYPE:
        return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif tl.int1 == TYPE:
        return ((bits & _LOW_SEVEN) + _LOW_SEVEN | bits) >> 7 & _ONES
    elif TYPE.primitive_bitwidth < 32:  # Shorter registers would cost instructions, and save none.
        SPARE: tl.constexpr = 32 - TYPE.primitive_bitwidth
        return (bits << SPARE).to(tl.int32 if TYPE.is_int_signed() else tl.uint32) >> SPARE
    else:
        return bits.to(TYPE)


@triton.jit
def round_to(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The element's bits. Those above it may be anything."""
    if tl.float64 == TYPE or tl.float32 == TYPE:
        return as_bits(value).to(tl.int64)
    elif tl.bfloat16 == TYPE and memory.backend() != "cuda":  # The interpreter would truncate.
        bits = as_bits(value)
        return tl.where(value != value, 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.int64)
    elif tl.bfloat16 == TYPE or tl.float16 == TYPE:
        return value.to(TYPE).to(tl.int16, bitcast=True).to(tl.int64)
    else:
        return value.to(tl.int64)


@triton.jit
def unpack(unit: tl.tuple, TYPE: tl.constexpr) -> tl.tuple:
    BITS: tl.constexpr = 64 if tl.int1 == TYPE else TYPE.primitive_bitwidth
    values: tl.tuple = ()
    for shift in tl.static_range(0, 128, BITS):
        word = unit[shift // 64]
        if BITS < 64:  # Or else an element would be shifted out of a pair of registers.
            word = (word >> (shift & 32)).to(tl.int32) >> shift % 32
        values += (widen(word, TYPE),)
    return values


@triton.jit
def _round_pair(low: tl.tensor, high: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """One instruction, which is also faster than that for a single element."""
    CODE: tl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $1, $2;" if tl.bfloat16 == TYPE else "cvt.rn.f16x2.f32 $0, $1, $2;"
    )
    return tl.inline_asm_elementwise(CODE, "=r,f,f", (high, low), tl.uint32, True, 1).to(tl.int64)


@triton.jit
def pack_word(
    values: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    BITS: tl.constexpr = 64 // COUNT
    if TYPE.is_floating() and BITS == 16 and memory.capability() >= 80:
        low = _round_pair(values[FIRST], values[FIRST + 1], TYPE)
        word = _round_pair(values[FIRST + 2], values[FIRST + 3], TYPE) << 32 | low
    else:
        word = round_to(values[FIRST + COUNT - 1], TYPE)
        for k in tl.static_range(FIRST + COUNT - 2, FIRST - 1, -1):
            word = word << BITS | round_to(values[k], TYPE) & (1 << BITS) - 1
    return word


@triton.jit
def pack(values: tl.tuple, TYPE: tl.constexpr) -> tl.tuple:
    HALF: tl.constexpr = len(values) // 2
    return pack_word(values, 0, HALF, TYPE), pack_word(values, HALF, HALF, TYPE)


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "sum":
        return a + b
    elif OP == "prod":
        return a * b
    elif OP == "band":
        return a & b
    elif OP == "bor":
        return a | b
    elif OP == "bxor":
        return a ^ b
    elif a.dtype.is_int():
        return tl.minimum(a, b) if OP == "min" else tl.maximum(a, b)
    # IEEE 754's `minimum` and `maximum`: NaN wins, and -0 is less than +0.
    elif OP == "min":
        return tl.where((a != a) | (a < b) | (a == b) & (as_bits(a) < 0), a, b)
    else:
        return tl.where((a != a) | (a > b) | (a == b) & (as_bits(b) < 0), a, b)


@triton.jit
def fold(total: tl.tuple, values: tl.tuple, is_first: tl.tensor, OP: tl.constexpr) -> tl.tuple:
    """With `is_first`, there is no total yet."""
    result: tl.tuple = ()
    for k in tl.static_range(len(total)):
        result += (tl.where(is_first, values[k], _combine(total[k], values[k], OP)),)
    return result


@triton.jit
def divide(total: tl.tuple, count: tl.tensor) -> tl.tuple:
    divisor = tl.zeros(total[0].shape, total[0].dtype) + count.to(total[0].dtype)
    result: tl.tuple = ()
    for k in tl.static_range(len(total)):
        if total[k].dtype == tl.float64:
            result += (total[k] / divisor,)
        else:  # `/` would be approximate.
            result += (tl.div_rn(total[k], divisor),)
    return result
