"""Plans: one rank's schedule as flat data. native/engine/plan.h says what each field means."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

# The engine's limits. After a change to these or to an enumeration, run generate_constants.py.
CHANNEL_LIMIT = 64
LL_MESSAGE_BYTES = 4096  # The longest message of `ll`.


class Protocol(IntEnum):
    ll = 0
    ll128 = 0  # NCCL's name for a variant that needs NVLink. Plait has one protocol for both.
    simple = 2


class Precision(IntEnum):
    exact = 0
    fp8 = 1
    int8 = 2
    bf16 = 3


SCALE_BLOCK = 32  # So many consecutive elements of a quantized chunk share a scale.


def chunk_multiple(precision: Precision) -> int:
    """Of a chunk's bytes: whole cache lines, and with a precision whole scale blocks of float32."""
    return SCALE_BLOCK * 4 if precision else 64


class Where(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2
    WIRE = 3
    BACK = 4


class Operand(NamedTuple):
    where: Where
    number: int
    channel: int = 0
    quantized: bool = False

    def __str__(self) -> str:
        channel = f"/{self.channel}" if self.channel else ""
        form = "quantized " if self.quantized else ""
        return f"{form}{self.where.name.lower()} {self.number}{channel}"


class Dependency(NamedTuple):
    lane: int
    step: int
    lag: int = 0

    def __str__(self) -> str:
        return f"{self.lane}.{self.step}" + (" of the slice before" if self.lag else "")


class BoundStep(NamedTuple):
    action: int = 0
    side: int = 0
    block: int = 0
    part: int = 0
    divisor: int = 1
    loan: int = 0
    sources: tuple[Operand, ...] = ()
    targets: tuple[Operand, ...] = ()
    after: tuple[Dependency, ...] = ()
    stable: Operand | None = None
    quantizes: bool = False
    chunks: int = 1

    def __str__(self) -> str:
        text = "wait"
        if self.sources:
            verb = ("move", "lend", "reclaim")[self.action]
            text = f"{verb} part {self.part} of {' + '.join(map(str, self.sources))}"
        text += " quantized" if self.quantizes else ""
        if self.targets:
            text += f" -> {', '.join(map(str, self.targets))}"
        text += f"  (with the next {self.chunks - 1})" if self.chunks > 1 else ""
        text += f"  (stable in {self.stable})" if self.stable else ""
        return text + (f"  (after {', '.join(map(str, self.after))})" if self.after else "")


# A number for each step of a sweep, or one for them all.
Numbers: TypeAlias = "int | array[int]"

WHERE_BITS = 3


def code_of(where: Where, number: int) -> int:
    return number << WHERE_BITS | where


def _at(numbers: Numbers, step: int) -> int:
    return numbers if isinstance(numbers, int) else numbers[step]


class SweptOperand(NamedTuple):
    codes: Numbers
    channel: int = 0
    quantized: bool = False

    def at(self, step: int) -> Operand:
        number, where = divmod(_at(self.codes, step), 1 << WHERE_BITS)
        channel = self.channel if where == Where.WIRE else 0
        return Operand(Where(where), number, channel, self.quantized)


class SweptDependency(NamedTuple):
    lane: int
    steps: Numbers
    lag: int = 0
    waiter: int = 0  # With a single number in `steps`, the one step of the sweep that waits.


class BoundSweep(NamedTuple):
    """Moves that differ only in their numbers. Each is step `position` of lane `lane`."""

    steps: int
    lane: Numbers
    position: Numbers
    side: int = 0
    block: Numbers = 0
    part: Numbers = 0
    divisor: int = 1
    sources: tuple[SweptOperand, ...] = ()
    targets: tuple[SweptOperand, ...] = ()
    after: tuple[SweptDependency, ...] = ()
    quantizes: bool = False
    stable: SweptOperand | None = None  # Never scratch, so all channels have the same.

    def at(self, step: int) -> BoundStep:
        return BoundStep(
            side=self.side,
            block=_at(self.block, step),
            part=_at(self.part, step),
            divisor=self.divisor,
            sources=tuple(source.at(step) for source in self.sources),
            targets=tuple(target.at(step) for target in self.targets),
            after=tuple(
                Dependency(lane, _at(steps, step), lag)
                for lane, steps, lag, waiter in self.after
                if step == waiter or not isinstance(steps, int)
            ),
            stable=self.stable.at(step) if self.stable else None,
            quantizes=self.quantizes,
        )


class SweptLanes(Sequence[tuple[BoundStep, ...]]):
    """The lanes of a composition. The engine reads the sweeps, so a job never writes them out."""

    def __init__(self, lengths: Sequence[int], sweeps: Sequence[BoundSweep]) -> None:
        self.lengths, self.sweeps = lengths, sweeps

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, lane: Any) -> Any:
        return self._written_out[lane]

    def __iter__(self) -> Iterator[tuple[BoundStep, ...]]:
        return iter(self._written_out)

    @cached_property
    def _written_out(self) -> list[tuple[BoundStep, ...]]:
        lanes = [[BoundStep()] * length for length in self.lengths]
        for sweep in self.sweeps:
            for step in range(sweep.steps):
                lanes[_at(sweep.lane, step)][_at(sweep.position, step)] = sweep.at(step)
        return list(map(tuple, lanes))


class Plan(NamedTuple):
    name: str
    rank: int
    digest: int
    protocol: Protocol
    parts: int
    slice_bytes: int
    input_blocks: int
    output_blocks: int
    scratch_chunks: int
    loans: int
    reduces: bool
    rounds_once: bool
    reads_output: bool
    is_alltoallv: bool
    overlay: tuple[int, int] | None
    lanes: Sequence[tuple[BoundStep, ...]]
    closing_barrier: Plan | None = None
    precision: Precision = Precision.exact
    widens: bool = False
    opening: Plan | None = None
    cell_bytes: int = 0
    is_elementwise: bool = False
    threads: int = 1

    def __str__(self) -> str:
        lines = [f"plan {self.name}: rank {self.rank}, slices of {self.slice_bytes} bytes"]
        if self.threads > 1:
            lines[0] += f", on {self.threads} threads"
        if self.closing_barrier:
            lines[0] += f", zero-copy, closed by {self.closing_barrier.name}"
        if self.opening:
            lines[0] += f", after cells of {self.cell_bytes} bytes by {self.opening.name}"
        for lane, steps in enumerate(self.lanes):
            lines.extend(f"  {lane}.{index}  {step}" for index, step in enumerate(steps))
        return "\n".join(lines)
