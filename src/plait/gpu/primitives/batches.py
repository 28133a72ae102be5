"""Reading a batch from the step table, and handing an operand's figures to its row."""

import triton
import triton.language as tl

from plait.gpu import layout, table
from plait.gpu.primitives import memory

COLUMNS, WHOLE = tl.constexpr(layout.COLUMNS), tl.constexpr(table.WHOLE)


def _packed(field: table.Field) -> tl.constexpr:
    return tl.constexpr(field.shift << 8 | field.bits)


FIRST, FIRST_TARGET, END = map(_packed, (table.FIRST, table.FIRST_TARGET, table.END))
DIVISOR, COMPUTES, QUANTIZES = map(_packed, (table.DIVISOR, table.COMPUTES, table.QUANTIZES))
RECEIVES, ENDS_GROUP, ENDS_TURN = map(_packed, (table.RECEIVES, table.ENDS_GROUP, table.ENDS_TURN))
NUMBER, KIND, PEER = map(_packed, (table.NUMBER, table.KIND, table.PEER))
SHARE, FRACTION = map(_packed, (table.SHARE, table.FRACTION))
LENGTH, PART = map(_packed, (table.LENGTH, table.PART))
INPUT, OUTPUT, SCRATCH = map(tl.constexpr, (table.INPUT, table.OUTPUT, table.SCRATCH))
INCOMING, OUTGOING = map(tl.constexpr, (table.INCOMING, table.OUTGOING))

_GROUP_BATCHES = tl.constexpr(table.GROUP_BATCHES)
_QUANTIZED_COLUMNS = tl.constexpr(table.QUANTIZED_COLUMNS.shift)


@triton.jit
def columns() -> tl.tensor:
    return tl.arange(0, COLUMNS)[None, None, :]


@triton.jit
def fetch(
    table: tl.tensor, lane_bytes: tl.tensor, index: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """A batch's header and its decode group's operands. A group has `GROUP_BATCHES` indices."""
    lane = table + memory.opaque(tl.program_id(1).to(tl.int64)) * lane_bytes
    batch, width = index & _GROUP_BATCHES - 1, memory.opaque(width).to(tl.int32)
    group = (
        (index.to(tl.uint32) // _GROUP_BATCHES).to(tl.int32) * 8 * (_GROUP_BATCHES + ROWS * width)
    )
    operand = _GROUP_BATCHES + tl.arange(0, ROWS)[None, :, None] * width + columns()
    operands = memory.load(lane + (group + 8 * operand), columns() < width, 8)
    return tl.load(memory.word_at(lane + (group + 8 * batch))), operands


@triton.jit
def following(header: tl.tensor, index: tl.tensor, turn: tl.tensor) -> tl.tuple:
    """The next batch's index and turn."""
    last = tl.where(field(header, ENDS_GROUP) != 0, index | _GROUP_BATCHES - 1, index)
    return tl.where(field(header, ENDS_TURN) != 0, 0, last + 1), turn + field(header, ENDS_TURN)


@triton.jit
def has_column(header: tl.tensor) -> tl.tensor:
    return (columns() >= field(header, FIRST)) & (columns() < field(header, END))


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
