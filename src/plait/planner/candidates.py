"""One way for the engine to run a call: an algorithm, a protocol, channels and threads."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from plait.compiler import Verdict, verify
from plait.compiler.binding import bind, with_opening
from plait.compiler.composition_binding import bind_composition
from plait.compiler.passes.channels import split_channels
from plait.compiler.passes.recall import recall_loans
from plait.compiler.plan import CHANNEL_LIMIT, Plan, Precision, Protocol, chunk_multiple
from plait.language import Schedule
from plait.language.bundles import Bundle
from plait.language.composition import Composition
from plait.language.symmetry import written_out
from plait.planner.buffers import usual_slice_bytes
from plait.planner.cost.cpu import Cost, composition_cost, schedule_cost
from plait.planner.cost.threads import least_share, waking_time
from plait.planner.quantization import Quantization
from plait.planner.sources import ComposedSource, FlatSource, Source
from plait.topology import Topology

SLICE_MULTIPLE = 4096

# The most scratch that a phase may fill with chunks that it only passes on.
_SCRATCH_BYTES = 8 << 20

_CLOSING_OVERHEAD = (
    60_000.0  # Nanoseconds beyond its barriers, mostly for the ranks to fall into step.
)


class Choice(NamedTuple):
    algorithm: str
    protocol: Protocol
    channels: int
    threads: int = 1

    def __str__(self) -> str:
        """Its name in a tuning table."""
        name = f"{self.algorithm} {self.protocol.name} {self.channels}"
        return f"{name} on {self.threads} threads" if self.threads > 1 else name

    @property
    def channels_per_thread(self) -> int:
        return -(-self.channels // self.threads)


@dataclass(frozen=True, eq=False)
class Candidate(ABC):
    choice: Choice
    source: Source
    topology: Topology
    root: int
    quantization: Quantization | None

    @property
    def precision(self) -> Precision:
        return self.quantization.precision if self.quantization else Precision.exact

    def time(self, block_bytes: int) -> float:
        choice = self.choice
        if choice.threads == 1:
            return self.cost.time(block_bytes, choice.channels)
        share = max(choice.channels_per_thread / choice.channels, least_share(self.topology))
        busiest = self.cost.time(math.ceil(block_bytes * share), choice.channels_per_thread)
        return waking_time(choice.threads) + busiest

    def wire_time(self, block_bytes: int) -> float:
        return self.cost.wire_time(block_bytes)

    @property
    def crossing(self) -> float:
        return self.cost.crossing

    @property
    def slice_bytes(self) -> int:
        return _whole_pages(self.cost.slice_bytes // self._split_slices)

    @property
    def _split_slices(self) -> int:
        """The slices that one core works on share its cache."""
        return self.choice.channels_per_thread if self.choice.protocol is Protocol.simple else 1

    @property
    def _has_zero_copy_fabric(self) -> bool:
        """A fabric needs no closing barrier, so all candidates gain, and no cost counts that."""
        network = self.topology.network
        is_used = network.kind == "fabric" and len(self.topology.members) > 1
        return is_used and network.zero_copy and self.choice.protocol is Protocol.simple

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @property
    @abstractmethod
    def schedule(self) -> Schedule:
        """Of all ranks, after the last pass, but not yet verified."""

    @abstractmethod
    def verdict(self) -> Verdict: ...

    @property
    def remarks(self) -> list[str]:
        return ["Partial sums travel in a wider type."] if self.source.widens else []

    @abstractmethod
    def plan(self, rank: int, is_alltoallv: bool = False) -> Plan: ...

    def within_limit(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Flat(Candidate):
    source: FlatSource
    closing_barrier: Candidate | None = None  # It lets TCP make zero-copy sends.

    @cached_property
    def cost(self) -> Cost:
        cost = _flat_cost(
            self.source.compact,
            self.choice.protocol,
            self.topology,
            bool(self.closing_barrier),
            self.quantization,
        )
        return (
            replace(cost, fixed=_CLOSING_OVERHEAD + 2 * self.closing_barrier.time(0))
            if self.closing_barrier
            else cost
        )

    @cached_property
    def schedule(self) -> Schedule:
        return written_out(self._compact)

    @cached_property
    def _compact(self) -> Schedule:
        split = split_channels(self.source.compact, self.choice.channels)
        return _fit(split, self.choice.protocol is Protocol.simple, self.topology)

    def verdict(self) -> Verdict:
        return verify(self._compact)

    def plan(self, rank: int, is_alltoallv: bool = False) -> Plan:
        protocol, closing_barrier = (
            self.choice.protocol,
            self.closing_barrier.plan(rank) if self.closing_barrier else None,
        )
        return bind(
            self._compact,
            rank,
            protocol,
            self.slice_bytes,
            is_alltoallv,
            closing_barrier,
            self.precision,
            zero_copy=bool(closing_barrier) or self._has_zero_copy_fabric,
        )._replace(threads=self.choice.threads)

    def within_limit(self) -> bool:
        # Each channel may need another for replies.
        at_most = 2 * _channels(self.source.compact) * self.choice.channels
        return at_most <= CHANNEL_LIMIT or self._compact.channels() <= CHANNEL_LIMIT


@dataclass(frozen=True, eq=False)
class Joined(Candidate):
    """A flat schedule whose messages have several chunks. Their slices share a staging buffer."""

    joined: Schedule

    @cached_property
    def slice_bytes(self) -> int:
        """Zero if a message has no room for all its chunks."""
        usual = usual_slice_bytes(self.choice.protocol, self.topology, _channels(self.joined))
        return usual // self.joined.most_chunks & -chunk_multiple(Precision.exact)

    @cached_property
    def cost(self) -> Cost:
        return schedule_cost(self.schedule, self.choice.protocol, self.topology, self.slice_bytes)

    @cached_property
    def schedule(self) -> Schedule:
        return _fit(self.joined, self.choice.protocol is Protocol.simple, self.topology)

    def verdict(self) -> Verdict:
        return verify(self.schedule)

    def plan(self, rank: int, is_alltoallv: bool = False) -> Plan:
        return bind(self.schedule, rank, self.choice.protocol, self.slice_bytes, is_alltoallv)

    def within_limit(self) -> bool:
        return self.slice_bytes > 0 and self.schedule.channels() <= CHANNEL_LIMIT


@dataclass(frozen=True, eq=False)
class Opened(Candidate):
    """An alltoallv whose short blocks travel in cells of one length, by any all-to-all."""

    opening: Candidate
    cell_bytes: int
    rest: Candidate

    @property
    def slice_bytes(self) -> int:
        return self.rest.slice_bytes

    @cached_property
    def cost(self) -> Cost:
        return replace(self.rest.cost, fixed=self.opening.time(self.cell_bytes))

    @property
    def schedule(self) -> Schedule:
        return self.opening.schedule

    def verdict(self) -> Verdict:
        return self.opening.verdict()

    @property
    def remarks(self) -> list[str]:
        return [
            f"Blocks that fit cells of {self.cell_bytes} bytes go by {self.choice.algorithm}, "
            f"and longer ones by {self.rest.choice.algorithm}."
        ]

    def plan(self, rank: int, is_alltoallv: bool = False) -> Plan:
        rest = self.rest.plan(rank, is_alltoallv=True)
        return with_opening(rest, self.opening.plan(rank), self.cell_bytes)


@dataclass(frozen=True, eq=False)
class Composed(Candidate):
    source: ComposedSource

    @cached_property
    def cost(self) -> Cost:
        composition = self.source.at_root
        return _composed_cost(composition, self.choice.protocol, self.topology, self.quantization)

    @cached_property
    def schedule(self) -> Schedule:
        return split_channels(self.source.schedule, self.choice.channels)

    def verdict(self) -> Verdict:
        self.plan(self.root)  # Most of a composition's proof is of one rank's bound steps.
        return self.source.verdict()

    def plan(self, rank: int, is_alltoallv: bool = False) -> Plan:
        _, protocol, channels, _ = self.choice
        return bind_composition(
            self.source.view,
            rank,
            channels,
            protocol,
            self.slice_bytes,
            is_alltoallv,
            self.precision,
            self._has_zero_copy_fabric,
        )


_channels = lru_cache(maxsize=64)(Schedule.channels)


@lru_cache(maxsize=64)
def _fit(schedule: Schedule, lends: bool, topology: Topology) -> Schedule:
    return recall_loans(schedule, topology.shares_memory if lends else lambda a, b: False)


@lru_cache(maxsize=256)
def _flat_cost(
    base: Schedule,
    protocol: Protocol,
    topology: Topology,
    zero_copy: bool,
    quantization: Quantization | None,
) -> Cost:
    fitted = _fit(base, protocol is Protocol.simple, topology)
    channels = 1 if quantization else _channels(base)  # Its replies have had channels of their own.
    slice_bytes = usual_slice_bytes(protocol, topology, channels, zero_copy, quantization)
    return schedule_cost(fitted, protocol, topology, slice_bytes, zero_copy, quantization)


@lru_cache(maxsize=256)
def _composed_cost(
    composition: Composition,
    protocol: Protocol,
    topology: Topology,
    quantization: Quantization | None,
) -> Cost:
    slice_bytes = usual_slice_bytes(protocol, topology, 1, quantization=quantization)
    if composition.conversions.widens:
        slice_bytes = _whole_pages(slice_bytes // 2)
    # These pass chunks on from their output, unless the chunks are quantized or not yet added.
    has_room = composition.collective.name in ("all_reduce", "all_gather", "broadcast")
    if quantization or composition.addition or composition.conversions.widens or not has_room:
        slice_bytes = _within_scratch(slice_bytes, _widest(composition))
    return composition_cost(composition, protocol, topology, slice_bytes, quantization)


def _widest(composition: Composition) -> int:
    """The most chunks that the rank adds at once, or that a phase has for each of its members."""
    widths = [sum(map(Bundle.chunks, p.bundles)) // len(p.group) for p in composition.phases]
    return max([*widths, composition.collective.ranks if composition.addition else 0])


def _within_scratch(slice_bytes: int, chunks: int) -> int:
    return min(slice_bytes, _whole_pages(_SCRATCH_BYTES // max(chunks, 1)))


def _whole_pages(length: int) -> int:
    return max(length // SLICE_MULTIPLE, 1) * SLICE_MULTIPLE
