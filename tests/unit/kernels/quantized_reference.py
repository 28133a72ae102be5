"""What the codecs must compute, in NumPy and ml_dtypes. Nothing here needs the driver.

A type is a NumPy type or its name, and a precision is "fp8", "int8" or "bf16".
"""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

TILE = 32
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SCALE_BYTES = {"fp8": 1, "int8": 2, "bf16": 0}


def code_type(dtype: DTypeLike, precision: str) -> np.dtype:
    if precision == "bf16":
        return np.dtype(np.float16) if np.dtype(dtype) == np.float16 else BFLOAT16
    return {"fp8": FP8, "int8": np.dtype(np.int8)}[precision]


def chunk_bytes(elements: int, dtype: DTypeLike, precision: str) -> int:
    tiles = -(-elements // TILE)
    return elements * code_type(dtype, precision).itemsize + tiles * SCALE_BYTES[precision]


@np.errstate(all="ignore")
def rounded(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """To nearest even, with one NaN."""
    return np.where(np.isnan(values), np.float32("nan"), values).astype(dtype)


def _for_each_element(scales: np.ndarray, elements: int) -> np.ndarray:
    return np.repeat(scales, TILE)[:elements]


def _fp8(values: np.ndarray, amax: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    powers = np.arange(-126, 128)
    exponents = powers[np.searchsorted(np.ldexp(448.0, powers), amax)]
    scales = _for_each_element(np.ldexp(1.0, exponents), len(values))
    codes = (values / scales).astype(np.float32).astype(FP8)
    overflows = np.abs(codes.astype(np.float64)) * scales > float(ml_dtypes.finfo(dtype).max)
    return codes.view(np.uint8) - overflows, (exponents + 127).astype(np.uint8)


def _int8(values: np.ndarray, amax: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    choices = np.arange(0x7F80, dtype=np.uint16).view(BFLOAT16).astype(np.float64)
    choices = choices[choices <= float(ml_dtypes.finfo(dtype).max)]
    bits = np.minimum(np.searchsorted(choices, amax), len(choices) - 1)
    # Taking the scale's exponent out of both factors keeps them within float32's range.
    fraction, exponent = np.frexp(_for_each_element(choices[bits], len(values)))
    factor = np.float32(127) / np.maximum(fraction, 0.5).astype(np.float32)
    codes = np.rint(np.ldexp(values, -exponent).astype(np.float32) * factor)
    return np.clip(codes, -127, 127).astype(np.int8).view(np.uint8), bits.astype(np.uint16)


@np.errstate(all="ignore")
def quantize(values: np.ndarray, dtype: DTypeLike, precision: str) -> np.ndarray:
    """The bytes of the quantized chunk for a row of float32 values."""
    if precision == "bf16":
        return rounded(values, code_type(dtype, precision)).view(np.uint8)
    finite = np.isfinite(values.astype(dtype))
    kept = np.where(finite, values, np.float32(0)).astype(np.float64)
    amax = np.pad(np.abs(kept), (0, -len(kept) % TILE)).reshape(-1, TILE).max(axis=1)
    encode, nan = {"fp8": (_fp8, 0x7F), "int8": (_int8, 0x80)}[precision]
    codes, scales = encode(kept, amax, dtype)
    return np.concatenate([np.where(finite, codes, np.uint8(nan)), scales.view(np.uint8)])


@np.errstate(all="ignore")
def widen(chunk: np.ndarray, elements: int, dtype: DTypeLike, precision: str) -> np.ndarray:
    """The float32 values of a quantized chunk's bytes."""
    if precision == "bf16":
        return chunk.view(code_type(dtype, precision)).astype(np.float32)
    codes, scales = chunk[:elements].view(code_type(dtype, precision)), chunk[elements:]
    if precision == "fp8":
        values = codes.astype(np.float32)
        factors = np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
    else:
        values = np.where(codes == -128, np.float32("nan"), codes * np.float32(1 / 127))
        factors = scales.copy().view(BFLOAT16).astype(np.float32)
    return values * _for_each_element(factors, elements)


def quantized(values_f32: np.ndarray, dtype: DTypeLike, precision: str) -> np.ndarray:
    """Quantized and then widen, with tiles counted from the array's start.

    These are the float32 values that a sum takes from the quantized chunk. A plain target gets them
    rounded to `dtype`.
    """
    values = np.asarray(values_f32, np.float32)
    chunk = quantize(values.ravel(), dtype, precision)
    return rounded(widen(chunk, values.size, dtype, precision), np.float32).reshape(values.shape)
