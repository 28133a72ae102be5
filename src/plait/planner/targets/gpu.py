"""The kernel as a target: a protocol, and how many lanes and channels, by predicted time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from plait.compiler import Verdict, verify
from plait.compiler.binding import bind
from plait.compiler.passes.batching import batch_steps
from plait.compiler.passes.joining import join_lanes
from plait.compiler.passes.recall import recall_loans
from plait.compiler.plan import Plan, Precision, Protocol
from plait.compiler.verifier.batches import BatchSizes, verify_batches
from plait.compiler.verifier.graph import Graph
from plait.language.schedule import Schedule, scratch_chunks
from plait.planner.cost.gpu import KernelLimits, Model
from plait.planner.quantization import Quantization
from plait.planner.sources import Source
from plait.planner.spec import Constraints
from plait.planner.targets import Ranked, Target
from plait.topology import Topology

_MAX_LANES = 8
_MIN_SLICE = 4096
_ALLTOALLV_BYTES = 64 << 10  # What one is costed at. It may well be short, so lanes count too.


class Unsuitable(ValueError):
    """No kernel can run the call."""


@dataclass(frozen=True, eq=False)
class GpuCandidate:
    """`schedule` has no loans, and its lanes are joined and in the order of their batches."""

    schedule: Schedule
    batches: BatchSizes
    protocol: Protocol
    topology: Topology
    quantization: Quantization | None
    is_alltoallv: bool
    forced_channels: int | None
    target: "Gpu"

    @cached_property
    def lanes(self) -> int:
        return max(*map(len, self.schedule.lanes), 1)

    @cached_property
    def wire_channels(self) -> int:
        return self.schedule.channels()

    @cached_property
    def _scratch(self) -> int:
        return max(*map(scratch_chunks, self.schedule.lanes), 1)

    @cached_property
    def max_channels(self) -> int:
        """Zero if it does not fit at all."""
        limits = self.target.limits
        return min(
            self.target.blocks // self.lanes,
            limits.connections // self.wire_channels,
            limits.scratch_chunks // self._scratch,
        )

    @cached_property
    def slice_bytes(self) -> int:
        limits = self.target.limits
        room = limits.scratch_bytes // (self._scratch * self.max_channels)
        return min(limits.slice_bytes[self.protocol], room // _MIN_SLICE * _MIN_SLICE)

    def channels(self, block_bytes: int) -> int:
        """As many as move a chunk with one access of each thread, if there are enough.

        In an alltoallv, no rank knows what the others have, so length cannot count.
        """
        wanted = math.ceil(block_bytes / self.schedule.collective.parts / self._model.access_bytes)
        wanted = self.forced_channels or (self.max_channels if self.is_alltoallv else wanted)
        return max(min(wanted, self.max_channels), 1)

    @property
    def precision(self) -> Precision:
        return self.quantization.precision if self.quantization else Precision.exact

    def verdict(self) -> Verdict:
        return verify(self.schedule)

    def plan(self, rank: int) -> Plan:
        arguments = self.protocol, self.slice_bytes, self.is_alltoallv, None, self.precision
        return bind(self.schedule, rank, *arguments)

    def time(self, block_bytes: int) -> float:
        """The predicted seconds."""
        channels, chunk = self.channels(block_bytes), block_bytes / self.schedule.collective.parts
        turns = max(math.ceil(chunk / channels / self.slice_bytes), 1)
        return self._model.time(chunk / channels / turns, channels, turns)

    @cached_property
    def _model(self) -> Model:
        limits = self.target.limits
        graph, order = Graph(self.schedule), _proved(self.schedule, self.batches)
        return Model(graph, order, self.protocol, self.topology, self.quantization, limits)


@dataclass(frozen=True)
class Gpu(Target[GpuCandidate]):
    """Times are in seconds."""

    limits: KernelLimits
    blocks: int  # The most thread blocks that can be resident at once.

    quantizes_without_saving = False  # No kernel is compiled for that.

    def candidates(
        self, sources: list[Source], topology: Topology, root: int, constraints: Constraints
    ) -> list[GpuCandidate]:
        limits, quantization = self.limits, constraints.quantization
        found = [
            GpuCandidate(
                *_batched(schedule, limits.rows[protocol]),
                protocol,
                topology,
                quantization if quantization and schedule.quantizes else None,
                constraints.is_alltoallv,
                constraints.channels,
                self,
            )
            for source in sources
            if not source.widens
            for schedule in _joinings(source.schedule)
            if self._fits_a_table(schedule)
            for protocol in self._protocols(constraints)
        ]
        if not (found := [candidate for candidate in found if candidate.max_channels]):
            raise Unsuitable(
                f"a kernel runs steps of up to {limits.operands} operands, on up to "
                f"{limits.connections} channels, {limits.parts} chunks of a block and "
                f"{limits.scratch_chunks} of scratch"
            )
        return found

    def rank(
        self, candidates: list[GpuCandidate], constraints: Constraints, length: int
    ) -> Iterator[Ranked[GpuCandidate]]:
        sample = _ALLTOALLV_BYTES if constraints.is_alltoallv else length
        timed = (Ranked(candidate, candidate.time(sample)) for candidate in candidates)
        return iter(sorted(timed, key=lambda each: each.predicted))

    def _protocols(self, wanted: Constraints) -> list[Protocol]:
        if wanted.protocol is Protocol.simple or wanted.quantization or wanted.is_alltoallv:
            return [Protocol.simple]
        return list(self.limits.rows) if wanted.protocol is None else [Protocol.ll]

    def _fits_a_table(self, schedule: Schedule) -> bool:
        operands = (len(step.sources) + len(step.targets) for _, step in schedule.steps())
        parts = schedule.collective.parts
        return parts <= self.limits.parts and max(operands, default=0) <= self.limits.operands


_proved = lru_cache(maxsize=256)(verify_batches)


@lru_cache(maxsize=128)
def _joinings(schedule: Schedule) -> list[Schedule]:
    """Without loans: on one lane, and on several if any can stay apart."""
    messages = recall_loans(schedule)
    together, apart = join_lanes(messages, 1), join_lanes(messages, _MAX_LANES)
    return [together] if apart.lanes == together.lanes else [together, apart]


@lru_cache(maxsize=256)
def _batched(schedule: Schedule, rows: int) -> tuple[Schedule, BatchSizes]:
    batched = batch_steps(schedule, rows)
    _proved(*batched)
    return batched
