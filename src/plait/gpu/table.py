"""The step table: one rank's plan as the 64-bit words that a kernel reads. It knows no algorithm.

It has the lanes one after another, all padded to one length. A lane is cut into *decode groups*:
as many batches as a thread block can look up at once, with a thread for each operand. A group has
their headers, and then a word for each row and column of the block. Each batch has its own columns,
sources first and then targets. Rows that share a step each take a share of its slice.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.compiler.passes.batching import share_rows
from plait.compiler.plan import BoundStep, Operand, Plan, Precision, Where
from plait.gpu import layout


class Field(NamedTuple):
    shift: int
    bits: int

    def of(self, value: int) -> int:
        if not 0 <= value < 1 << self.bits:
            raise ValueError(f"{value} does not fit a field of {self.bits} bits in a step table")
        return value << self.shift


GROUP_BATCHES = layout.COLUMNS // 2  # A step that moves anything has two operands.

# A batch's header. Its sources are in the columns from `FIRST` on, and its targets end at `END`.
FIRST, FIRST_TARGET, END, DIVISOR = Field(0, 6), Field(6, 6), Field(12, 6), Field(18, 9)
RECEIVES, COMPUTES, QUANTIZES, ENDS_GROUP, ENDS_TURN = (Field(shift, 1) for shift in range(27, 32))
QUANTIZED_COLUMNS = Field(32, 32)

# An operand. `NUMBER` is the block of an array, and else counts lines of the rank's peer memory.
NUMBER, KIND, PEER = Field(0, 24), Field(24, 3), Field(27, 4)
# Its step: which share the row has and how large that is, the block's length, and the chunk's part.
SHARE, FRACTION, LENGTH, PART = Field(32, 4), Field(36, 13), Field(49, 5), Field(54, 10)

MAX_PARTS = 1 << PART.bits
WHOLE = 1 << 12  # Of a `FRACTION`. Multiplying by one divides up to 256 by up to 16 exactly.

INPUT, OUTPUT, SCRATCH, INCOMING, OUTGOING = range(1, 6)

Batch = Sequence[BoundStep]


class StepTable(NamedTuple):
    words: NDArray[np.uint64]  # By lane, group and word.
    width: int

    @property
    def lane_bytes(self) -> int:
        return self.words.strides[0]


def batches_of(plan: Plan, sizes: Sequence[Sequence[int]]) -> list[list[Batch]]:
    """Each lane's. One is split where its steps convert differently, which adds no wait."""
    lanes: list[list[Batch]] = []
    for lane, counts in zip(plan.lanes, sizes, strict=True):
        steps = iter(lane)
        proved = [list(islice(steps, count)) for count in counts]
        lanes.append([list(run) for batch in proved for _, run in groupby(batch, _conversions)])
    return lanes


def decode_groups(plan: Plan, batches: Sequence[Batch]) -> list[list[Batch]]:
    """A group reads each counter once, so it has one message at most for a connection's end.

    Some have one batch only: an alltoallv may learn a batch's lengths from its messages, and a
    kernel with a precision has no registers for more.
    """
    groups: list[list[Batch]] = []
    looks_ahead = plan.precision is Precision.exact and not plan.is_alltoallv
    for batch in batches:
        joined = [*groups[-1], batch] if groups and looks_ahead else []
        ends = [end for each in joined for step in each for end in _ends(step)]
        fits = 0 < len(joined) <= GROUP_BATCHES and sum(map(_columns, joined)) <= layout.COLUMNS
        if fits and len(set(ends)) == len(ends):
            groups[-1] = joined
        else:
            groups.append([batch])
    return groups


def step_table(plan: Plan, sizes: Sequence[Sequence[int]], averages: bool) -> StepTable:
    """`sizes` are this rank's verified batches. A rank with no steps gets one empty batch."""
    lanes = [decode_groups(plan, lane or [[]]) for lane in batches_of(plan, sizes) or [[]]]
    rows = layout.ROWS[plan.protocol]
    width = max(sum(map(_columns, group)) for groups in lanes for group in groups)
    words = np.zeros((len(lanes), max(map(len, lanes)), GROUP_BATCHES + rows * width), np.uint64)
    for lane, groups in zip(words, lanes, strict=True):
        for target, group in zip(lane, groups, strict=False):
            grid, first = target[GROUP_BATCHES:].reshape(rows, width), 0
            for index, batch in enumerate(group):
                target[index] = _header(batch, first, averages)
                for row, operands in enumerate(_rows(plan, batch, rows)):
                    grid[row, first:][: len(operands)] = operands
                first += _columns(batch)
            target[len(group) - 1] |= np.uint64(
                ENDS_GROUP.of(1) | ENDS_TURN.of(group is groups[-1])
            )
    return StepTable(words, width)


def _ends(step: BoundStep) -> Iterator[tuple[int, int, int]]:
    for side, operands in enumerate((step.sources, step.targets)):
        yield from ((side, x.number, x.channel) for x in operands if x.where is Where.WIRE)


def _columns(batch: Batch) -> int:
    return max(map(_operands, batch), default=0)


def _operands(step: BoundStep) -> int:
    return len(step.sources) + len(step.targets)


def _quantized_columns(step: BoundStep) -> int:
    return sum(each.quantized << k for k, each in enumerate((*step.sources, *step.targets)))


def _conversions(step: BoundStep) -> tuple[int, int, bool, int]:
    """What the header says once for all steps. Only a step that computes divides."""
    divisor = step.divisor if len(step.sources) > 1 or step.quantizes else 1
    return len(step.sources), divisor, step.quantizes, _quantized_columns(step)


def _header(batch: Batch, first: int, averages: bool) -> int:
    if not batch:
        return 0
    sources, divisor, quantizes, quantized_columns = _conversions(batch[0])
    return (
        FIRST.of(first)
        | FIRST_TARGET.of(first + sources)
        | END.of(first + _columns(batch))
        | DIVISOR.of(divisor if averages else 1)
        | RECEIVES.of(any(each.where is Where.WIRE for step in batch for each in step.sources))
        | COMPUTES.of(sources > 1 or quantizes or quantized_columns != 0)
        | QUANTIZES.of(quantizes)
        | QUANTIZED_COLUMNS.of(quantized_columns << first)
    )


def _rows(plan: Plan, batch: Batch, rows: int) -> Iterator[list[int]]:
    for step, shares in zip(batch, share_rows(list(map(_operands, batch)), rows), strict=True):
        if step.action or step.after:
            raise ValueError(f"a kernel runs no loans, and no lane waits for another: {step}")
        # Only a call with counts looks a length up, and it has a block for each rank.
        length = step.side * layout.MAX_RANKS + step.block % layout.MAX_RANKS
        common = FRACTION.of(-(-WHOLE // shares)) | LENGTH.of(length) | PART.of(step.part)
        operands = [_operand(plan, each, INCOMING) for each in step.sources]
        operands += [_operand(plan, each, OUTGOING) for each in step.targets]
        for share in range(shares):
            yield [operand | common | SHARE.of(share) for operand in operands]


def _operand(plan: Plan, operand: Operand, direction: int) -> int:
    if operand.where is Where.WIRE:
        inbox = layout.first_inbox(plan.rank, operand.number, plan.protocol)
        offset = inbox + operand.channel * layout.INBOXES_BYTES
        return KIND.of(direction) | PEER.of(operand.number) | NUMBER.of(offset // layout.LINE)
    if operand.where is Where.SCRATCH:
        offset = layout.SCRATCH_AT + operand.number * plan.slice_bytes
        return KIND.of(SCRATCH) | NUMBER.of(offset // layout.LINE)
    return KIND.of(INPUT if operand.where is Where.INPUT else OUTPUT) | NUMBER.of(operand.number)
