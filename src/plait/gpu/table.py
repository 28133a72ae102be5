"""The step table: one rank's plan as the 64-bit words that a kernel reads. It knows no algorithm.

It has the lanes one after another, all padded to one length. A lane is its batches, and a batch is
a header and then a word for each row of the thread block and each operand of that row's step:
sources first, then targets, then zeros up to the table's width. Rows that share a step each take
a share of its slice.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.compiler.plan import BoundStep, Operand, Plan, Where
from plait.gpu import layout


class Field(NamedTuple):
    shift: int
    bits: int

    def of(self, value: int) -> int:
        if not 0 <= value < 1 << self.bits:
            raise ValueError(f"{value} does not fit a field of {self.bits} bits in a step table")
        return value << self.shift


# A batch's header.
SOURCES, TARGETS, DIVISOR = Field(0, 6), Field(6, 6), Field(12, 16)
COMPUTES, QUANTIZES, LAST = Field(28, 1), Field(29, 1), Field(30, 1)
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
    words: NDArray[np.uint64]  # By lane, batch and word.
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


def share_rows(loads: Sequence[int], rows: int) -> list[int]:
    """How many rows each step of a batch gets, so that the busiest row has the least to do."""
    shares = [1] * len(loads)
    for _ in range(rows - len(loads) if loads else 0):
        shares[max(range(len(loads)), key=lambda k: loads[k] / shares[k])] += 1
    return shares


def step_table(plan: Plan, sizes: Sequence[Sequence[int]], averages: bool) -> StepTable:
    """`sizes` are this rank's verified batches. A rank with no steps gets one empty batch."""
    lanes = [lane or [[]] for lane in batches_of(plan, sizes)] or [[[]]]
    rows = layout.ROWS[plan.protocol]
    width = max((_operands(step) for lane in plan.lanes for step in lane), default=0)
    words = np.zeros((len(lanes), max(map(len, lanes)), 1 + rows * width), np.uint64)
    for lane, batches in zip(words, lanes, strict=True):
        for index, batch in enumerate(batches):
            lane[index, 0] = _header(batch, averages) | LAST.of(index == len(batches) - 1)
            for row, operands in enumerate(_rows(plan, batch, rows)):
                lane[index, 1 + row * width :][: len(operands)] = operands
    return StepTable(words, width)


def _operands(step: BoundStep) -> int:
    return len(step.sources) + len(step.targets)


def _quantized_columns(step: BoundStep) -> int:
    return sum(each.quantized << k for k, each in enumerate((*step.sources, *step.targets)))


def _conversions(step: BoundStep) -> tuple[int, int, bool, int]:
    """What the header says once for all steps. Only a step that computes divides."""
    divisor = step.divisor if len(step.sources) > 1 or step.quantizes else 1
    return len(step.sources), divisor, step.quantizes, _quantized_columns(step)


def _header(batch: Batch, averages: bool) -> int:
    if not batch:
        return 0
    sources, divisor, quantizes, quantized_columns = _conversions(batch[0])
    return (
        SOURCES.of(sources)
        | TARGETS.of(max(len(step.targets) for step in batch))
        | DIVISOR.of(divisor if averages else 1)
        | COMPUTES.of(sources > 1 or quantizes or quantized_columns != 0)
        | QUANTIZES.of(quantizes)
        | QUANTIZED_COLUMNS.of(quantized_columns)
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
