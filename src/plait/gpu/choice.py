"""Which schedule a kernel runs, in which protocol, on how many lanes and channels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from plait.compiler.binding import bind
from plait.compiler.passes.batching import batch_steps
from plait.compiler.passes.joining import join_lanes
from plait.compiler.plan import Plan, Precision, Protocol
from plait.compiler.verifier.batches import BatchSizes, verify_batches
from plait.compiler.verifier.graph import Graph
from plait.gpu import layout, table
from plait.gpu.limits import LIMITS
from plait.language.schedule import Schedule, scratch_chunks
from plait.planner.choice import WORTH_QUANTIZING, find_candidates, length_for, planned_length
from plait.planner.cost.gpu import Model
from plait.planner.quantization import ALWAYS_EXACT_BYTES, Quantization
from plait.planner.spec import Constraints
from plait.topology import Topology

_MAX_LANES = 8
_MAX_SCRATCH = layout.SCRATCH_BYTES // layout.SLICE_BYTES[Protocol.ll]  # Chunks, on all channels.
_MIN_SLICE = 4096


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
    blocks: int  # The most that can be resident at once.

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
    def most_channels(self) -> int:
        """Zero if it does not fit at all."""
        return min(
            self.blocks // self.lanes,
            layout.CONNECTIONS // self.wire_channels,
            _MAX_SCRATCH // self._scratch,
        )

    @cached_property
    def slice_bytes(self) -> int:
        room = layout.SCRATCH_BYTES // (self._scratch * self.most_channels)
        return min(layout.SLICE_BYTES[self.protocol], room // _MIN_SLICE * _MIN_SLICE)

    def channels(self, block_bytes: int) -> int:
        """As many as move a chunk with one access of each thread, if there are enough.

        In an alltoallv, no rank knows what the others have, so length cannot count.
        """
        wanted = math.ceil(block_bytes / self.schedule.collective.parts / self._model.access_bytes)
        wanted = self.forced_channels or (self.most_channels if self.is_alltoallv else wanted)
        return max(min(wanted, self.most_channels), 1)

    @property
    def _precision(self) -> Precision:
        return self.quantization.precision if self.quantization else Precision.exact

    def plan(self, rank: int) -> Plan:
        arguments = self.protocol, self.slice_bytes, self.is_alltoallv, None, self._precision
        return bind(self.schedule, rank, *arguments)

    def time(self, block_bytes: int) -> float:
        """The predicted seconds."""
        channels, chunk = self.channels(block_bytes), block_bytes / self.schedule.collective.parts
        turns = max(math.ceil(chunk / channels / self.slice_bytes), 1)
        return self._model.time(chunk / channels / turns, channels, turns)

    @cached_property
    def _model(self) -> Model:
        graph, order = Graph(self.schedule), _proved(self.schedule, self.batches)
        return Model(graph, order, self.protocol, self.topology, self.quantization, LIMITS)


_proved = lru_cache(maxsize=256)(verify_batches)
_joined = lru_cache(maxsize=256)(join_lanes)


@lru_cache(maxsize=256)
def _batched(schedule: Schedule, rows: int) -> tuple[Schedule, BatchSizes]:
    batched = batch_steps(schedule, rows)
    _proved(*batched)
    return batched


def ranked_candidates(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    block_bytes: int,
    blocks: int = layout.MAX_BLOCKS,
) -> list[tuple[GpuCandidate, float]]:
    """Each with its predicted seconds, and the one to take first. All ranks find the same."""
    length = length_for(constraints, block_bytes)
    return _ranked(collective, topology, root, constraints, length, blocks)


@lru_cache(maxsize=1024)
def _ranked(
    collective: str,
    topology: Topology,
    root: int,
    constraints: Constraints,
    length: int,
    blocks: int,
) -> list[tuple[GpuCandidate, float]]:
    def rank(wanted: Constraints) -> list[tuple[GpuCandidate, float]]:
        # An alltoallv may well be short, so lanes count as much as links.
        sample = 64 << 10 if wanted.is_alltoallv else length
        candidates = _candidates(collective, topology, root, wanted, blocks)
        timed = [(candidate, candidate.time(sample)) for candidate in candidates]
        return sorted(timed, key=lambda row: row[1])

    exact, quantization = replace(constraints, quantization=None), constraints.quantization
    if not quantization or quantization.wire >= 1 or topology.ranks == 1:
        return rank(exact)
    if not constraints.may_be_exact:
        return rank(constraints)
    shares = 1 if collective == "all_reduce" else topology.ranks
    if constraints.in_rank_order or length <= planned_length(ALWAYS_EXACT_BYTES // shares):
        return rank(exact)
    first, second = rank(exact), rank(constraints)
    return second + first if first[0][1] > WORTH_QUANTIZING * second[0][1] else first + second


@lru_cache(maxsize=256)
def _candidates(
    collective: str, topology: Topology, root: int, wanted: Constraints, blocks: int
) -> list[GpuCandidate]:
    protocols = list(layout.SLOTS)
    if wanted.protocol is Protocol.simple or wanted.quantization or wanted.is_alltoallv:
        protocols = [Protocol.simple]
    elif wanted.protocol is not None:
        protocols = [Protocol.ll]
    # The engine's `ll` has no loans either.
    plain = replace(wanted, protocol=Protocol.ll, channels=1)
    candidates = []
    for base in find_candidates(collective, topology, root, plain, allows_zero_copy=False):
        together, apart = _joined(base.schedule, 1), _joined(base.schedule, _MAX_LANES)
        if not _fits_a_table(together):
            continue
        quantization = wanted.quantization if together.quantizes else None
        candidates += [
            GpuCandidate(
                *_batched(schedule, layout.ROWS[protocol]),
                protocol,
                topology,
                quantization,
                wanted.is_alltoallv,
                wanted.channels,
                blocks,
            )
            for schedule in [together, apart][: 1 + (apart.lanes != together.lanes)]
            for protocol in protocols
        ]
    if not (candidates := [candidate for candidate in candidates if candidate.most_channels]):
        raise Unsuitable(
            f"a kernel runs steps of up to {layout.COLUMNS} operands, on up to "
            f"{layout.CONNECTIONS} channels, {table.MAX_PARTS} chunks of a block and "
            f"{_MAX_SCRATCH} of scratch"
        )
    return candidates


def _fits_a_table(schedule: Schedule) -> bool:
    operands = (len(step.sources) + len(step.targets) for _, step in schedule.steps())
    parts = schedule.collective.parts
    return parts <= table.MAX_PARTS and max(operands, default=0) <= layout.COLUMNS
