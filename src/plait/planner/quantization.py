"""What a precision saves on the wire and costs in the cores, for elements of one length."""

from typing import NamedTuple

from plait.compiler.plan import SCALE_BLOCK, Precision

# The collectives that can have a precision. PLAIT_PRECISION covers the first two unless it says.
REDUCING = ("all_reduce", "reduce_scatter")
QUANTIZABLE = (*REDUCING, "all_gather", "all_to_all")

# The setting leaves arrays up to this length exact on any link: losses, norms and counts.
ALWAYS_EXACT_BYTES = 4096

# Exactness is given up unasked only for this gain, which is more than the model's usual error.
WORTH_QUANTIZING = 1.3

# For an element: bytes on the wire, with its share of a scale, and the nanoseconds to
# quantize it and to dequantize it, as measured with AVX2 on an AMD EPYC.
_COSTS = {
    Precision.fp8: (1 + 1 / SCALE_BLOCK, 0.27, 0.17),
    Precision.int8: (1 + 2 / SCALE_BLOCK, 0.19, 0.14),
    Precision.bf16: (2.0, 0.13, 0.07),
}


class Quantization(NamedTuple):
    """Its figures are for a byte of the caller's array."""

    precision: Precision
    element_bytes: int

    @property
    def wire(self) -> float:
        return _COSTS[self.precision][0] / self.element_bytes

    @property
    def to_quantize(self) -> float:
        return _COSTS[self.precision][1] / self.element_bytes

    @property
    def to_dequantize(self) -> float:
        return _COSTS[self.precision][2] / self.element_bytes
