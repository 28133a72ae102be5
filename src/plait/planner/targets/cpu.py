"""The engine as a target: a protocol, channels and threads, by measured or predicted time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter

from plait.algorithms.applicability import MAX_FLAT
from plait.compiler.plan import Protocol
from plait.language import Schedule
from plait.planner.candidates import Candidate, Choice, Composed, Flat, Joined, Opened
from plait.planner.selection import barrier_sources, find_sources
from plait.planner.sources import ComposedSource, FlatSource, Source
from plait.planner.spec import Constraints, Rounding
from plait.planner.targets import Ranked, Target
from plait.planner.tuning import Timings
from plait.topology import Topology

# A short sum of narrow floats has partial sums only where that is this much faster.
_WORTH_ROUNDING = 2.5

# A longer one, where a host can add before it sends, takes the way with the fewest bytes between
# hosts: the model cannot know who else uses the network. Ways this close count as equal.
_LONG_SUM_BYTES = 128 << 10
_AS_FEW_BYTES = 1.02

# An alltoallv's opening is lost time if all blocks are long. So it must be this much faster than
# an empty message to every peer, which takes many hosts.
_WORTH_OPENING = 5
_HOSTS_FOR_OPENING = 4
_WITH_PADDING = 1.5  # The longest cells are taken that make it at most this much slower.
_CELL_BYTES = (64, 128, 256, 512, 1024, 2048, 4096)
_LONG_BLOCK_BYTES = 1 << 30


@dataclass(frozen=True)
class Cpu(Target[Candidate]):
    """Times are in nanoseconds. Those in `timings`, the collective's, come before the model's."""

    timings: Timings | None = None

    quantizes_without_saving = True

    def candidates(
        self, sources: list[Source], topology: Topology, root: int, constraints: Constraints
    ) -> list[Candidate]:
        if constraints.is_alltoallv and not constraints.quantization:
            return _with_counts(sources, topology, constraints)
        closing_barrier = None if constraints.quantization else _closing_barrier(topology)
        return _candidates(sources, topology, root, constraints, closing_barrier)

    def rank(
        self, candidates: list[Candidate], constraints: Constraints, length: int
    ) -> Iterator[Ranked[Candidate]]:
        """One for each choice. The model decides on zero-copy sends even for a measured one."""
        timings = self.timings if self._can_judge(candidates, constraints) else None
        is_narrow = constraints.rounding in (Rounding.SELDOM, Rounding.WIDE)
        is_long = is_narrow and _is_long_sum(candidates[0], length)
        enough = math.inf
        if is_long and not (constraints.in_rank_order or constraints.quantization):
            enough = _AS_FEW_BYTES * min(each.crossing for each in candidates)
        scored = []
        for each in candidates:
            measured = timings.time(str(each.choice), length) if timings else None
            predicted = each.time(length)
            time = measured or predicted
            # A link is often slower than its interface says, and whoever gives up bits is likely
            # to have such a one. So the wire counts twice.
            if each.quantization:
                time += each.wire_time(length)
            if is_narrow and not is_long and each.source.roundings != 1:
                time *= _WORTH_ROUNDING
            order = is_long and each.crossing > enough, measured is None, time, predicted
            scored.append((order, each, predicted, measured))
        seen: set[Choice] = set()
        for _, each, predicted, measured in sorted(scored, key=itemgetter(0)):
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
        # A table has the times of hierarchies whose partial sums are not widened.
        if any(each.source.widens for each in candidates):
            return False
        # Some algorithms are measured only under PLAIT_REPRODUCIBLE, and else would always lose.
        return all(
            str(each.choice) in self.timings.times
            for each in candidates
            if each.choice.threads == 1 and (constraints.in_rank_order or not each.source.is_tuned)
        )


def _is_long_sum(candidate: Candidate, length: int) -> bool:
    topology = candidate.topology
    is_long = length * candidate.source.blocks > _LONG_SUM_BYTES
    return is_long and 1 < topology.most_per_host < topology.ranks


def _candidates(
    sources: list[Source],
    topology: Topology,
    root: int,
    constraints: Constraints,
    closing_barrier: Candidate | None = None,
) -> list[Candidate]:
    variants, quantization = _variants(topology, constraints), constraints.quantization
    threaded = _threaded_variants(topology, constraints)
    found: list[Candidate] = []
    for source in sources:
        choices = [Choice(source.name, *variant) for variant in variants]
        if isinstance(source, ComposedSource):
            if source.widens:  # The other protocols have no room for a slice of twice the length.
                choices = [each for each in choices if each.protocol is Protocol.simple]
            found += [Composed(each, source, topology, root, quantization) for each in choices]
            continue
        assert isinstance(source, FlatSource)
        found += [Flat(each, source, topology, root, quantization) for each in choices]
        for channels, threads in threaded:
            choice = Choice(source.name, Protocol.simple, channels, threads)
            found.append(Flat(choice, source, topology, root, quantization))
        if not constraints.is_alltoallv and (joined := source.join()):
            single = [each for each in choices if each.channels == 1]
            found += [Joined(each, source, topology, root, None, joined) for each in single]
        if closing_barrier:
            simple = [each for each in choices if each.protocol is Protocol.simple]
            found += [Flat(each, source, topology, root, None, closing_barrier) for each in simple]
    if constraints.forces_threads:
        found = [each for each in found if each.choice.threads == constraints.threads]
    # If none is within the engine's limit, binding will say so.
    return [candidate for candidate in found if candidate.within_limit()] or found


def _with_counts(
    sources: list[Source], topology: Topology, constraints: Constraints
) -> list[Candidate]:
    """No rank knows the lengths that the others have, so the choice must suit any."""
    is_forced = constraints.algorithm is not None
    if is_forced and not sources[0].goes_straight():
        free = replace(constraints, algorithm=None)
        sources = find_sources("all_to_all", topology, 0, free)
    elif is_forced or len(topology.members) < _HOSTS_FOR_OPENING:
        return _candidates(sources, topology, 0, constraints)
    straight = _candidates(sources, topology, 0, constraints)
    even = replace(constraints, is_alltoallv=False)
    openings = _candidates(find_sources("all_to_all", topology, 0, even), topology, 0, even)
    opening = min(openings, key=lambda each: each.time(_CELL_BYTES[0]))
    fitting = [
        each for each in _CELL_BYTES if opening.time(each) <= _WITH_PADDING * opening.time(0)
    ]
    cell_bytes = max(fitting, default=_CELL_BYTES[0])
    least = min(each.time(0) for each in straight)
    if not is_forced and opening.time(cell_bytes) * _WORTH_OPENING > least:
        return straight
    rest = min(straight, key=lambda each: each.time(_LONG_BLOCK_BYTES))
    return [Opened(opening.choice, opening.source, topology, 0, None, opening, cell_bytes, rest)]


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


def _threaded_variants(topology: Topology, constraints: Constraints) -> list[tuple[int, int]]:
    """Each number of channels with a number of threads, which take whole channels."""
    if len(topology.members) > 1 or topology.crowding > 1:
        return []
    if constraints.protocol not in (None, Protocol.simple):
        return []
    # An alltoallv has one plan for all lengths, and a schedule's channels are part of it.
    if constraints.is_alltoallv or isinstance(constraints.algorithm, Schedule):
        return []
    most = min(constraints.threads, constraints.channels or constraints.threads)
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))} - {1})
    return [(constraints.channels or threads, threads) for threads in counts]


@lru_cache(maxsize=16)
def _closing_barrier(topology: Topology) -> Candidate | None:
    if len(topology.members) == 1 or topology.network.kind != "tcp" or topology.ranks > MAX_FLAT:
        return None
    if topology.network.encrypted:  # The socket gets ciphertext, never the caller's pages.
        return None
    barriers = _candidates(barrier_sources(topology), topology, 0, Constraints(channels=1))
    return min(barriers, key=lambda barrier: barrier.time(0))
