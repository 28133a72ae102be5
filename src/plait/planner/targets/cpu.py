"""The engine as a target: a protocol and a number of channels, by measured or predicted time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from plait.algorithms.applicability import MAX_FLAT
from plait.compiler.plan import Protocol
from plait.language import Schedule
from plait.planner.candidates import Candidate, Choice, Composed, Flat
from plait.planner.selection import find_sources
from plait.planner.sources import ComposedSource, Source
from plait.planner.spec import Constraints, Rounding
from plait.planner.targets import Ranked, Target
from plait.planner.tuning import Timings
from plait.topology import Topology

# bfloat16 is rounded at each level of a hierarchy only where that is this much faster.
_WORTH_ROUNDING = 2.5


@dataclass(frozen=True)
class Cpu(Target[Candidate]):
    """Times are in nanoseconds. Those in `timings`, the collective's, come before the model's."""

    timings: Timings | None = None

    quantizes_without_saving = True

    def candidates(
        self, sources: list[Source], topology: Topology, root: int, constraints: Constraints
    ) -> list[Candidate]:
        must_copy = constraints.quantization or constraints.is_alltoallv
        closing_barrier = None if must_copy else _closing_barrier(topology)
        return _candidates(sources, topology, root, constraints, closing_barrier)

    def rank(
        self, candidates: list[Candidate], constraints: Constraints, length: int
    ) -> Iterator[Ranked[Candidate]]:
        """One for each choice. The model decides on zero-copy sends even for a measured one."""
        timings = self.timings if self._can_judge(candidates, constraints) else None
        is_careful = constraints.rounding == Rounding.SELDOM
        scored = []
        for each in candidates:
            measured = timings.time(str(each.choice), length) if timings else None
            predicted = each.time(length)
            time = measured or predicted
            # A link is often slower than its interface says, and whoever gives up bits is likely
            # to have such a one. So the wire counts twice.
            if each.quantization:
                time += each.wire_time(length)
            if is_careful and each.source.roundings != 1:
                time *= _WORTH_ROUNDING
            scored.append(((measured is None, time, predicted), each, predicted, measured))
        seen: set[Choice] = set()
        for _, each, predicted, measured in sorted(scored, key=lambda row: row[0]):
            if each.choice not in seen:
                seen.add(each.choice)
                yield Ranked(each, predicted, measured)

    def _can_judge(self, candidates: list[Candidate], constraints: Constraints) -> bool:
        """Whether the measured times are of these candidates."""
        if not self.timings or constraints.quantization:
            return False
        # A name in a table is a built-in algorithm's, which a user's may share.
        if not isinstance(constraints.algorithm, str | None):
            return False
        # Some algorithms are measured only under PLAIT_REPRODUCIBLE, and else would always lose.
        return all(
            str(each.choice) in self.timings.times
            for each in candidates
            if constraints.in_rank_order or not each.source.is_tuned
        )


def _candidates(
    sources: list[Source],
    topology: Topology,
    root: int,
    constraints: Constraints,
    closing_barrier: Candidate | None = None,
) -> list[Candidate]:
    variants, quantization = _variants(topology, constraints), constraints.quantization
    found: list[Candidate] = []
    for source in sources:
        choices = [Choice(source.name, *variant) for variant in variants]
        if isinstance(source, ComposedSource):
            found += [Composed(each, source, topology, root, quantization) for each in choices]
            continue
        found += [Flat(each, source, topology, root, quantization) for each in choices]
        if closing_barrier:
            simple = [each for each in choices if each.protocol is Protocol.simple]
            found += [Flat(each, source, topology, root, None, closing_barrier) for each in simple]
    # If none is within the engine's limit, binding will say so.
    return [candidate for candidate in found if candidate.within_limit()] or found


def _variants(topology: Topology, constraints: Constraints) -> list[tuple[Protocol, int]]:
    """Each protocol with each number of channels."""
    protocols = list(Protocol) if constraints.protocol is None else [constraints.protocol]
    if topology.most_per_host == 1:  # A protocol says how shared memory is used.
        protocols = [Protocol.simple]
    counts = sorted({1, 2, min(topology.network.interfaces, 16)})
    if constraints.channels is not None:
        counts = [constraints.channels]
    if isinstance(constraints.algorithm, Schedule):  # Its channels are part of it.
        counts = [1]
    return [(protocol, count) for protocol in protocols for count in counts]


@lru_cache(maxsize=16)
def _closing_barrier(topology: Topology) -> Candidate | None:
    zero_copy = topology.network.kind == "tcp" or topology.network.zero_copy
    if len(topology.members) == 1 or not zero_copy or topology.ranks > MAX_FLAT:
        return None
    wanted = Constraints(channels=1)
    barriers = _candidates(find_sources("all_reduce", topology, 0, wanted), topology, 0, wanted)
    return min(barriers, key=lambda barrier: barrier.time(0))
