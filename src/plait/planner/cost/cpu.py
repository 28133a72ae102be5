"""The cost model: a call's time, from one slice empty and full. Times are in nanoseconds."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from plait.algorithms.direct import direct_all_to_all
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.passes.quantization import quantize_phase, quantized_values
from plait.compiler.plan import Protocol
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.compiler.verifier.stable import find_stable
from plait.compiler.verifier.values import trace_values
from plait.language import AllReduce
from plait.language.bundles import Bundle
from plait.language.composition import Composition, Phase
from plait.language.schedule import Schedule, Wire
from plait.planner.cost.load import Load, between, local_sum, slice_load
from plait.planner.quantization import Quantization
from plait.topology import Topology

_EXPOSED = 0.25  # Of a core's work and a wire's, the share of the lesser that the greater leaves.
_AWAITED = 0.2  # Where data flows one way, ranks run ahead, and feel only this share of the waits.


@dataclass(frozen=True)
class Cost:
    """The time of a schedule as a function of its lengths."""

    empty: Load
    full: Load
    slice_bytes: int
    parts: int
    round_trips: bool
    one_way: bool
    crowding: float
    interfaces: int
    fixed: float = 0.0
    pipelines: bool = False  # Channels shorten the slices, and every hop has a core of its own.

    def wire_time(self, block_bytes: int) -> float:
        return self.full.wire * block_bytes / self.parts / self.slice_bytes / self.interfaces

    @property
    def crossing(self) -> float:
        """The most bytes that a host sends or receives, for each byte of a block."""
        return self.full.crossing / self.parts / self.slice_bytes

    def time(self, block_bytes: int, channels: int) -> float:
        chunk = -(-block_bytes // self.parts)
        slices = -(-chunk // self.slice_bytes) or 1
        empty = self.empty
        span, core, mean, wire, _, incast = between(
            empty, self.full, chunk / slices / self.slice_bytes
        )
        interfaces = min(channels, self.interfaces)
        # The other ranks on a core hold this one up, and each further channel repeats every step
        # on a share of the bytes.
        others = self.crowding - 1
        more = others * mean + (channels - 1) * (empty.core + others * empty.mean)
        striped = wire / interfaces
        work = core + more
        busiest = work + _EXPOSED * striped if work > striped else striped + _EXPOSED * work
        first = max(span - (wire - striped) + more, empty.span + striped, busiest)
        if self.round_trips:  # Within a lane, the core and the wire take turns.
            first = max(first, work + striped)
        if self.one_way:
            # Shorter slices cross the middle hops sooner. A single slice gets no such credit,
            # which would send short calls down long chains.
            if self.pipelines and slices > 1:
                middle = span - empty.span - 2 * (core - empty.core)
                first -= max(middle, 0) * (1 - 1 / channels)
            first = busiest + _AWAITED * (first - busiest)
        # A lane that waits for an answer starts its next slice only then. Meanwhile the lanes of
        # other channels can use the core and the wire.
        waiting = (first - busiest) / channels**2 if self.round_trips else 0.0
        # After the first slice every link has a queue to work on, whatever the order of sends.
        first += incast / interfaces
        return self.fixed + first + (slices - 1) * (busiest + waiting)


def schedule_cost(
    schedule: Schedule,
    protocol: Protocol,
    topology: Topology,
    slice_bytes: int,
    zero_copy: bool = False,
    quantization: Quantization | None = None,
) -> Cost:
    graph, order = _ordered(schedule)
    stable = find_stable(graph, order) if zero_copy else {}
    forms = trace_values(graph, order).forms() if quantization and schedule.quantizes else {}
    pairs = graph.pairs()
    answers = any(map(graph.has_reply, graph.borrower)) or any((b, a) in pairs for a, b in pairs)
    return Cost(
        _empty_load(schedule, protocol, topology),
        slice_load(graph, order, protocol, topology, slice_bytes, stable, quantization, forms),
        slice_bytes,
        schedule.collective.parts,
        _has_round_trips(schedule),
        schedule.collective.has_root and not answers and not zero_copy,
        topology.crowding,
        topology.network.interfaces,
        pipelines=protocol is Protocol.simple and len(topology.members) == topology.crowding == 1,
    )


def composition_cost(
    composition: Composition,
    protocol: Protocol,
    topology: Topology,
    slice_bytes: int,
    quantization: Quantization | None,
) -> Cost:
    """As the composition's rank sees it. A root, or rank 0, takes part in every level."""
    # For each stage: a phase, how many like it the rank has, and the cost of one run.
    stages: list[list[tuple[Phase, int, Cost]]] = []
    phases = composition.typical or composition.phases
    for own in (_pairs(composition, topology), *([(phase, 1)] for phase in phases)):
        stages.append([])
        for phase, times in own:
            exact = phase_schedule(phase.algorithm, len(phase.group), phase.root)
            schedule = quantize_phase(exact, *quantized_values(composition, phase))
            hosts = _numbered([topology.hosts[rank] for rank in phase.group])
            # Between hosts, protocols differ only in the length of a slice.
            used = Protocol.simple if hosts[-1] == len(hosts) - 1 else protocol
            cost = _phase_cost(schedule, hosts, used, topology, slice_bytes, quantization)
            stages[-1].append((phase, times, cost))

    def load_of(phase: Phase, cost: Cost, is_full: bool) -> Load:
        runs = math.ceil(max(map(Bundle.chunks, phase.bundles)) / cost.parts)
        load = cost.full if is_full else cost.empty
        if is_full and composition.conversions.widens:
            wider = _widening(phase)
            load = Load(*between(cost.empty, load, wider))._replace(crossing=load.crossing * wider)
        span, core, mean, wire, calls, incast, crossing = load
        later = core if is_full or cost.round_trips else core - calls
        span += (runs - 1) * (span if cost.round_trips else later)
        work = core + (runs - 1) * later
        mean *= work / core * phase.active / topology.ranks
        sharing = phase.sharing
        wire, crossing = runs * wire * sharing, runs * crossing * sharing
        return Load(span * phase.in_series, work, mean, wire, 0, incast * sharing, crossing)

    def total(is_full: bool) -> Load:
        length = slice_bytes if is_full else 0
        sums = [local_sum(topology.ranks, length)] if composition.addition else []
        for stage in filter(None, stages):
            loads = [(load_of(phase, cost, is_full), times) for phase, times, cost in stage]
            repeated = ([times * each for each in load] for load, times in loads)
            _, core, mean, wire, _, incast, crossing = map(sum, zip(*repeated, strict=True))
            span = max(core + max(load.span - load.core for load, _ in loads), wire)
            sums.append(Load(span, core, mean, wire, 0, incast, crossing))
        return Load(*map(sum, zip(Load(0, 0, 0, 0, 0), *sums, strict=True)))

    are_rooted = all(phase.algorithm.collective.has_root for phase in phases)
    return Cost(
        total(False),
        total(True),
        slice_bytes,
        composition.collective.parts,
        round_trips=False,  # Stages have their own lanes, so one waits while the others work.
        one_way=composition.collective.has_root and are_rooted and not composition.exchange,
        crowding=topology.crowding,
        interfaces=topology.network.interfaces,
    )


def _pairs(composition: Composition, topology: Topology) -> list[tuple[Phase, int]]:
    """An exchange as a phase with one near peer and one far, each with the number of its like."""
    if not composition.exchange:
        return []
    rank, members = composition.rank, topology.members
    home = next(host for host in members if rank in host)
    near = [peer for peer in home if peer != rank]
    far = [host[0] for host in members[:2] if host is not home]
    swap = Phase(direct_all_to_all, (), (Bundle(1, 1),), 0, sharing=topology.most_per_host)
    return [
        (swap._replace(group=(rank, peers[0]), active=topology.ranks), times)
        for peers, times in ((near, len(near)), (far, topology.ranks - len(home)))
        if times
    ]


def _numbered(hosts: list[int]) -> tuple[int, ...]:
    """From zero, so that phases on other hosts share a cost."""
    numbers: dict[int, int] = {}
    return tuple([numbers.setdefault(host, len(numbers)) for host in hosts])


def _widening(phase: Phase) -> float:
    """The length of a phase's messages over that of the caller's chunks."""
    if all(contributors.bit_count() == 1 for contributors in phase.contributors):
        return 1.0
    # An all-reduce in shares sends partial sums one way, and results the other.
    has_shares = phase.algorithm.collective is AllReduce and phase.bundles[0].chunks() > 1
    return 1.5 if has_shares else 2.0


@lru_cache(maxsize=256)
def _phase_cost(
    schedule: Schedule,
    hosts: tuple[int, ...],
    protocol: Protocol,
    job: Topology,
    slice_bytes: int,
    quantization: Quantization | None,
) -> Cost:
    group = replace(job, hosts=hosts, nodes=(), links=None, switches=())
    return schedule_cost(schedule, protocol, group, slice_bytes, quantization=quantization)


@lru_cache(maxsize=256)
def _empty_load(schedule: Schedule, protocol: Protocol, topology: Topology) -> Load:
    return slice_load(*_ordered(schedule), protocol, topology, 0)


@lru_cache(maxsize=32)
def _ordered(schedule: Schedule) -> tuple[Graph, list[int]]:
    graph = Graph(schedule)
    return graph, find_order(graph)


@lru_cache(maxsize=32)
def _has_round_trips(schedule: Schedule) -> bool:
    for lanes in schedule.lanes:
        for lane in lanes:
            sent = False
            for step in lane:
                receives = any(isinstance(source, Wire) for source in step.sources)
                if sent and receives and step.targets:
                    return True
                sent |= any(isinstance(target, Wire) for target in step.targets)
    return False
