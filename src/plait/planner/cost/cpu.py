"""The cost model: a call's time, from one slice empty and full. Times are in nanoseconds."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

from plait.compiler.expansion import prove, quantized_values
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.passes.quantization import quantize_phase
from plait.compiler.plan import Protocol
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.compiler.verifier.stable import find_stable
from plait.compiler.verifier.values import trace_values
from plait.language.composition import Bundle, Composition
from plait.language.schedule import Schedule, Wire
from plait.planner.cost.load import Load, local_sum, slice_load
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

    def time(self, block_bytes: int, channels: int) -> float:
        chunk = math.ceil(block_bytes / self.parts)
        slices = max(1, math.ceil(chunk / self.slice_bytes))
        filled, empty = chunk / slices / self.slice_bytes, self.empty
        span, core, mean, wire, _, incast = (
            e + (f - e) * filled for e, f in zip(empty, self.full, strict=True)
        )
        # The other ranks on a core hold this one up, and each further channel repeats every step
        # on a share of the bytes.
        others = self.crowding - 1
        more = others * mean + (channels - 1) * (empty.core + others * empty.mean)
        striped = wire / min(channels, self.interfaces)
        busiest = max(core + more, striped) + _EXPOSED * min(core + more, striped)
        first = max(span - (wire - striped) + more, empty.span + striped, busiest)
        if self.round_trips:  # Within a lane, the core and the wire take turns.
            first = max(first, core + more + striped)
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
        first += incast / min(channels, self.interfaces)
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
    forms = trace_values(graph, order).forms() if quantization else {}
    pairs = {(sender, receiver) for sender, receiver, _ in graph.sends}
    answers = any(map(graph.has_reply, graph.borrower)) or any((b, a) in pairs for a, b in pairs)
    return Cost(
        slice_load(graph, order, protocol, topology, 0),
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
    active: dict[int, set[int]] = defaultdict(set)
    for phase in composition.phases:
        active[phase.stage].update(phase.group)
    kinds: Counter[tuple[int, Cost, int, int]] = Counter()
    completing = prove(composition).completing if quantization else set()
    for phase in composition.own_phases():
        ranks = len(phase.group)
        hosts = (0,) * ranks if topology.shares_memory(*phase.group[:2]) else tuple(range(ranks))
        # Between hosts, protocols differ only in the length of a slice.
        own = Protocol.simple if hosts[-1] else protocol
        exact = phase_schedule(phase.algorithm, ranks)
        schedule = quantize_phase(exact, *quantized_values(composition, phase, completing))
        cost = _phase_cost(schedule, hosts, own, topology, slice_bytes, quantization)
        runs = math.ceil(max(map(Bundle.chunks, phase.bundles)) / cost.parts)
        kinds[phase.stage, cost, runs, phase.sharing] += 1

    def total(is_full: bool) -> Load:
        stages: dict[int, list[Load]] = defaultdict(list)
        for (stage, cost, runs, sharing), phases in kinds.items():
            span, core, mean, wire, calls, incast = cost.full if is_full else cost.empty
            later = core if is_full or cost.round_trips else core - calls
            span += (runs - 1) * (span if cost.round_trips else later)
            work = core + (runs - 1) * later
            mean *= work / core * len(active[stage]) / topology.ranks
            load = Load(span, work, mean, runs * wire * sharing, 0, incast * sharing)
            stages[stage] += [load] * phases
        length = slice_bytes if is_full else 0
        sums = [local_sum(topology.ranks, length)] if composition.addition else []
        for loads in stages.values():
            _, core, mean, wire, _, incast = map(sum, zip(*loads, strict=True))
            span = max(core + max(load.span - load.core for load in loads), wire)
            sums.append(Load(span, core, mean, wire, 0, incast))
        return Load(*map(sum, zip(Load(0, 0, 0, 0, 0), *sums, strict=True)))

    are_rooted = all(phase.algorithm.collective.has_root for phase in composition.phases)
    return Cost(
        total(False),
        total(True),
        slice_bytes,
        composition.collective.parts,
        round_trips=False,  # Stages have their own lanes, so one waits while the others work.
        one_way=composition.collective.has_root and are_rooted,
        crowding=topology.crowding,
        interfaces=topology.network.interfaces,
    )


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


@lru_cache(maxsize=32)
def _ordered(schedule: Schedule) -> tuple[Graph, list[int]]:
    graph = Graph(schedule)
    return graph, find_order(graph)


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
