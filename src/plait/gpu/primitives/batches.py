"""Reading a batch from the step table, and handing an operand's figures to its row."""

import triton
import triton.language as tl

from plait.gpu import layout, table
from plait.gpu.primitives import memory

COLUMNS, WHOLE = tl.constexpr(layout.COLUMNS), tl.constexpr(table.WHOLE)


def _packed(field: table.Field) -> tl.constexpr:
    return tl.constexpr(field.shift << 8 | field.bits)


SOURCES, TARGETS, DIVISOR = map(_packed, (table.SOURCES, table.TARGETS, table.DIVISOR))
COMPUTES, QUANTIZES, LAST = map(_packed, (table.COMPUTES, table.QUANTIZES, table.LAST))
NUMBER, KIND, PEER = map(_packed, (table.NUMBER, table.KIND, table.PEER))
SHARE, FRACTION = map(_packed, (table.SHARE, table.FRACTION))
LENGTH, PART = map(_packed, (table.LENGTH, table.PART))
INPUT, OUTPUT, SCRATCH = map(tl.constexpr, (table.INPUT, table.OUTPUT, table.SCRATCH))
INCOMING, OUTGOING = map(tl.constexpr, (table.INCOMING, table.OUTGOING))

_QUANTIZED_COLUMNS = tl.constexpr(table.QUANTIZED_COLUMNS.shift)


@triton.jit
def columns() -> tl.tensor:
    return tl.arange(0, COLUMNS)[None, None, :]


@triton.jit
def fetch(address: tl.tensor, width: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A batch's header, and its operands."""
    index = 1 + tl.arange(0, ROWS)[None, :, None] * width + columns()
    operands = memory.load(address + 8 * index, columns() < width, 8)
    return tl.load(memory.word_at(address)), operands


@triton.jit
def field(word: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return (word >> (FIELD >> 8)).to(tl.int32) & (1 << (FIELD & 0xFF)) - 1


@triton.jit
def is_quantized(header: tl.tensor, column: tl.tensor) -> tl.tensor:
    return (header >> _QUANTIZED_COLUMNS).to(tl.int32) >> column & 1 != 0


@triton.jit
def pick(values: tl.tensor, column: tl.tensor) -> tl.tensor:
    """For each thread, the value in that column of its row. It is a shuffle within a warp."""
    return tl.gather(values, tl.zeros(values.shape, tl.int32) + column & COLUMNS - 1, 2)


@triton.jit
def largest(values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """For each thread, the largest value in its group of neighbouring columns."""
    GROUPS: tl.constexpr = values.numel // GROUP
    found = tl.max(tl.reshape(values, (GROUPS, GROUP)), 1)
    return tl.reshape(tl.broadcast_to(found[:, None], (GROUPS, GROUP)), values.shape)


@triton.jit
def largest_of_block(values: tl.tensor) -> tl.tensor:
    """Every thread waits for all others here, so it is a barrier too.

    With `tl.max` alone, Triton 3.6 holds a register from one time to the next, and spills it.
    """
    rows = tl.reshape(tl.max(values, 2), (values.shape[1],))
    return tl.max(tl.gather(rows, tl.arange(0, COLUMNS) % values.shape[1], 0))
