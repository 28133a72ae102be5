"""The ways to run a collective, and the best of them for each length."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from plait import algorithms
from plait.compiler import verify
from plait.compiler.channels import split_channels
from plait.compiler.pipeline import lower
from plait.compiler.plan import CELL_MESSAGE_BYTES, CHANNEL_LIMIT, Protocol
from plait.compiler.recall import recall_loans
from plait.compiler.verifier.graph import Graph
from plait.compiler.verifier.progress import find_order
from plait.language import Algorithm, Schedule
from plait.language.collectives import COLLECTIVES
from plait.planner.cost import Cost
from plait.topology import Topology

# A length is planned as the next of these, so that few plans serve all lengths.
LENGTHS = (0, *(step << power for power in range(3, 30) for step in (2, 3)))

_CHANNELS = (1, 2)


@dataclass(frozen=True)
class Constraints:
    """What the caller or the settings have fixed. None leaves the choice to the planner."""

    algorithm: object = None  # A name, an algorithm or a schedule.
    protocol: Protocol | None = None
    channels: int | None = None
    rounds_once: bool = False  # Yields to `algorithm`.

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, str | Algorithm | Schedule | None):
            raise TypeError(
                f"algorithm must be a name, an algorithm or a schedule, not {self.algorithm!r}"
            )


@dataclass(frozen=True, eq=False)
class Candidate:
    base: Schedule
    protocol: Protocol
    channels: int
    topology: Topology
    cost: Cost
    base_channels: int

    def time(self, block_bytes: int) -> float:
        return self.cost.time(block_bytes, self.channels)

    def within_limit(self) -> bool:
        at_most = 2 * self.base_channels * self.channels  # Each may need one for replies.
        return at_most <= CHANNEL_LIMIT or self.schedule.channels() <= CHANNEL_LIMIT

    @cached_property
    def schedule(self) -> Schedule:
        """After the last pass, but not yet verified."""
        return _fit(split_channels(self.base, self.channels), self.protocol, self.topology)

    @property
    def slice_bytes(self) -> int:
        return _slice_bytes(self.protocol, self.topology, self.base_channels * self.channels)


def buffer_bytes(topology: Topology) -> int:
    """The length of a staging buffer. Those that a rank fills at once stay in its cache."""
    share = topology.cache_bytes // max(topology.most_per_host - 1, 1)
    return min(max(1 << (share.bit_length() - 1), 16 << 10), 256 << 10)


def planned_length(block_bytes: int) -> int:
    return LENGTHS[min(bisect_left(LENGTHS, block_bytes), len(LENGTHS) - 1)]


def find_candidates(
    collective: str, topology: Topology, root: int, constraints: Constraints
) -> list[Candidate]:
    """`collective` is a built-in one's name, or "custom" for that of a given schedule."""
    protocols = list(Protocol) if constraints.protocol is None else [constraints.protocol]
    if topology.most_per_host == 1:  # A protocol says how shared memory is used.
        protocols = [Protocol.simple]
    counts = _CHANNELS if constraints.channels is None else (constraints.channels,)
    if isinstance(constraints.algorithm, Schedule):  # Its channels are part of it.
        counts = (1,)
    candidates = []
    for base in _schedules(collective, topology.ranks, root, constraints):
        graphs: dict[bool, tuple[Graph, list[int]]] = {}
        channels = base.channels()
        for protocol in protocols:
            if (lends := protocol is Protocol.simple) not in graphs:
                graph = Graph(_fit(base, protocol, topology))
                graphs[lends] = graph, find_order(graph)
            cost = Cost(
                *graphs[lends], protocol, topology, _slice_bytes(protocol, topology, channels)
            )
            candidates += [
                Candidate(base, protocol, count, topology, cost, channels) for count in counts
            ]
    # If none is within the engine's limit, binding will say so.
    return [candidate for candidate in candidates if candidate.within_limit()] or candidates


def ranking(candidates: list[Candidate], block_bytes: int) -> list[Candidate]:
    length = planned_length(block_bytes)
    return sorted(candidates, key=lambda candidate: candidate.time(length))


@lru_cache(maxsize=256)
def table(
    collective: str, topology: Topology, root: int, constraints: Constraints
) -> list[tuple[int, Candidate]]:
    """The best candidate for blocks up to each length. The last is for all longer ones too."""
    candidates = find_candidates(collective, topology, root, constraints)
    rows: list[tuple[int, Candidate]] = []
    for length in LENGTHS:
        best = ranking(candidates, length)[0]
        if rows and rows[-1][1] is best:
            rows.pop()
        rows.append((length, best))
    return rows


def _slice_bytes(protocol: Protocol, topology: Topology, channels: int) -> int:
    if protocol is not Protocol.simple:
        return CELL_MESSAGE_BYTES
    return max(buffer_bytes(topology) // channels // 4096, 1) * 4096


def _fit(schedule: Schedule, protocol: Protocol, topology: Topology) -> Schedule:
    if protocol is Protocol.simple:
        return recall_loans(schedule, topology.shares_memory)
    return recall_loans(schedule, lambda lender, borrower: False)


@lru_cache(maxsize=256)
def _lowered(algorithm: Algorithm, ranks: int, root: int) -> Schedule:
    return lower(algorithm.trace(ranks, root=root))


def _schedules(collective: str, ranks: int, root: int, wanted: Constraints) -> Iterator[Schedule]:
    chosen = wanted.algorithm
    if chosen is None:
        for name in algorithms.names(collective):
            schedule = _lowered(algorithms.get(collective, name), ranks, root)
            if not wanted.rounds_once or verify(schedule).rounds_once:
                yield schedule
        return
    if isinstance(chosen, str):
        chosen = algorithms.get(collective, chosen)
    if isinstance(chosen, Algorithm):
        chosen = _lowered(chosen, ranks, root)
    assert isinstance(chosen, Schedule)
    _check_fit(chosen, collective, ranks, root)
    verify(chosen)
    yield chosen


def _check_fit(schedule: Schedule, collective: str, ranks: int, root: int) -> None:
    actual = schedule.collective
    call = f"on {ranks} rank{'s' * (ranks != 1)}"
    fits = actual.ranks == ranks
    if collective != "custom":
        kind = COLLECTIVES[collective]
        call = str(kind(ranks, root))
        fits = fits and type(actual) is kind and (actual.root == root or not kind.has_root)
    if not fits:
        raise ValueError(f"{schedule.name} is a schedule of {actual}, but the call is {call}")
