"""One way to run a call: an algorithm, a protocol and a number of channels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from plait.compiler import Verdict, verify
from plait.compiler.binding import bind, bind_composition
from plait.compiler.channels import split_channels
from plait.compiler.expansion import phase_schedule, prove, whole_schedule
from plait.compiler.plan import CELL_MESSAGE_BYTES, CHANNEL_LIMIT, Plan, Protocol
from plait.compiler.recall import recall_loans
from plait.compiler.verifier.phases import REDUCTIONS
from plait.language import Schedule
from plait.language.composition import Bundle, Composer, Composition, Relay
from plait.planner.cost import Cost, composition_cost, relay_cost, schedule_cost
from plait.topology import Topology

# The most scratch that a phase may fill with chunks that it only passes on.
_SCRATCH_BYTES = 8 << 20

# The longest slice that TCP copies. With its header it is one packet until the interface cuts it
# up. Long arrays took a fifth longer in slices of twice this length, or of half.
_COPIED_BYTES = 60 << 10

_SEAL = 60_000.0  # Nanoseconds beyond its barriers, mostly for the ranks to fall into step.


class Choice(NamedTuple):
    algorithm: str
    protocol: Protocol
    channels: int

    def __str__(self) -> str:
        return f"{self.algorithm} {self.protocol.name} {self.channels}"


@dataclass(frozen=True, eq=False)
class Candidate(ABC):
    choice: Choice
    topology: Topology
    root: int

    def time(self, block_bytes: int) -> float:
        return self._cost.time(block_bytes, self.choice.channels)

    @property
    def slice_bytes(self) -> int:
        return max(self._cost.slice_bytes // self._split_slices // 4096, 1) * 4096

    @property
    def _split_slices(self) -> int:
        return self.choice.channels if self.choice.protocol is Protocol.simple else 1

    @property
    @abstractmethod
    def _cost(self) -> Cost: ...

    @property
    @abstractmethod
    def schedule(self) -> Schedule:
        """Of all ranks, after the last pass, but not yet verified."""

    @abstractmethod
    def verdict(self) -> Verdict: ...

    @abstractmethod
    def in_rank_order(self) -> bool:
        """The same as the verdict's, which channels and protocols do not change."""

    @abstractmethod
    def roundings(self) -> int | None:
        """How often a sum is rounded. None if that is more than once within a phase."""

    @abstractmethod
    def plan(self, rank: int, private_lengths: bool = False) -> Plan: ...

    def within_limit(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Flat(Candidate):
    base: Schedule
    seal: Candidate | None = None  # A barrier, which lets TCP do without copying what lasts.

    @cached_property
    def _cost(self) -> Cost:
        cost = _flat_cost(self.base, self.choice.protocol, self.topology, bool(self.seal))
        return replace(cost, fixed=_SEAL + 2 * self.seal.time(0)) if self.seal else cost

    @cached_property
    def schedule(self) -> Schedule:
        split = split_channels(self.base, self.choice.channels)
        return _fit(split, self.choice.protocol is Protocol.simple, self.topology)

    def verdict(self) -> Verdict:
        return verify(self.schedule)

    def in_rank_order(self) -> bool:
        return verify(self.base).in_rank_order

    def roundings(self) -> int | None:
        return 1 if verify(self.base).rounds_once else None

    def plan(self, rank: int, private_lengths: bool = False) -> Plan:
        protocol, seal = self.choice.protocol, self.seal.plan(rank) if self.seal else None
        return bind(self.schedule, rank, protocol, self.slice_bytes, private_lengths, seal)

    def within_limit(self) -> bool:
        at_most = 2 * _channels(self.base) * self.choice.channels  # Each may need one for replies.
        return at_most <= CHANNEL_LIMIT or self.schedule.channels() <= CHANNEL_LIMIT


@dataclass(frozen=True, eq=False)
class Composed(Candidate):
    composer: Composer

    @cached_property
    def _cost(self) -> Cost:
        return _composed_cost(self.composer, self.choice.protocol, self.topology, self.root)

    @cached_property
    def schedule(self) -> Schedule:
        whole = whole_schedule(self.composer, self.topology, self.root)
        return split_channels(whole, self.choice.channels)

    def verdict(self) -> Verdict:
        """The root's proof. It fails unless all get the same bits, in place or not."""
        proof = prove(_composed(self.composer, self.topology, self.root, self.root))
        return Verdict(
            same_bits=True,
            rounds_once=proof.rounds_once,
            in_place=True,
            in_rank_order=proof.in_rank_order,
        )

    def in_rank_order(self) -> bool:
        return self.verdict().in_rank_order

    def roundings(self) -> int | None:
        composition = _composed(self.composer, self.topology, self.root, self.root)
        if isinstance(composition, Relay):
            return 1
        phases = composition.phases
        sums = [phase for phase in phases if issubclass(phase.algorithm.collective, REDUCTIONS)]
        kinds = {(phase.algorithm, len(phase.group)) for phase in sums}
        if all(verify(phase_schedule(*kind)).rounds_once for kind in kinds):
            return max(len({phase.stage for phase in sums}), 1)
        return None

    def plan(self, rank: int, private_lengths: bool = False) -> Plan:
        _, protocol, channels = self.choice
        composition = _composed(self.composer, self.topology, self.root, rank)
        return bind_composition(composition, channels, protocol, self.slice_bytes, private_lengths)


def buffer_bytes(topology: Topology) -> int:
    """The length of a staging buffer. Those that a rank fills at once stay in its cache."""
    # With no staging and few peers, system calls count for more. This still fits a splicer's pipe.
    if topology.most_per_host == 1 and 1 < topology.ranks <= 4:
        return 956 << 10
    share = topology.cache_bytes // max(topology.most_per_host - 1, 1)
    return min(max(1 << (max(share, 1).bit_length() - 1), 16 << 10), 256 << 10)


def usual_slice_bytes(
    protocol: Protocol, topology: Topology, channels: int, sealed: bool = False
) -> int:
    if protocol is not Protocol.simple:
        return CELL_MESSAGE_BYTES
    longest = buffer_bytes(topology)
    if len(topology.members) > 1 and topology.network.kind == "tcp" and not sealed:
        longest = min(longest, _COPIED_BYTES)
    return max(longest // channels // 4096, 1) * 4096


_channels = lru_cache(maxsize=64)(Schedule.channels)


@lru_cache(maxsize=64)
def _fit(schedule: Schedule, lends: bool, topology: Topology) -> Schedule:
    return recall_loans(schedule, topology.shares_memory if lends else lambda a, b: False)


@lru_cache(maxsize=256)
def _flat_cost(base: Schedule, protocol: Protocol, topology: Topology, sealed: bool) -> Cost:
    fitted = _fit(base, protocol is Protocol.simple, topology)
    return schedule_cost(
        fitted,
        protocol,
        topology,
        usual_slice_bytes(protocol, topology, _channels(base), sealed),
        sealed,
    )


@lru_cache(maxsize=64)
def _composed(composer: Composer, topology: Topology, root: int, rank: int) -> Composition | Relay:
    return composer.compose(topology, root, rank)


@lru_cache(maxsize=256)
def _composed_cost(composer: Composer, protocol: Protocol, topology: Topology, root: int) -> Cost:
    composition = _composed(composer, topology, root, root)
    slice_bytes = usual_slice_bytes(protocol, topology, 1)
    if isinstance(composition, Relay):
        widest = max(_widest(composition.inward), topology.ranks)
        return relay_cost(composition, protocol, topology, _within_scratch(slice_bytes, widest))
    if composer.collective.name not in ("all_reduce", "all_gather", "broadcast"):
        slice_bytes = _within_scratch(slice_bytes, _widest(composition))
    return composition_cost(composition, protocol, topology, slice_bytes)


def _widest(composition: Composition) -> int:
    """The most chunks that one of the rank's phases has for each of its members."""
    phases = composition.own_phases()
    return max((sum(map(Bundle.chunks, p.bundles)) // len(p.group) for p in phases), default=0)


def _within_scratch(slice_bytes: int, chunks: int) -> int:
    return min(slice_bytes, max(_SCRATCH_BYTES // max(chunks, 1) // 4096, 1) * 4096)
