"""Writes the compiler's plans and their contracts as numbers, for script.cpp to read."""

from collections.abc import Iterable, Iterator
from itertools import cycle

from plait import algorithms
from plait.compiler.plan import Precision, Protocol, chunk_multiple
from plait.language.collectives import COLLECTIVES
from plait.planner.candidates import Candidate
from plait.planner.choice import find_candidates
from plait.planner.spec import Constraints
from plait.planner.targets.cpu import Cpu
from plait.topology import Topology

ROOT = 1
_MIN_BUFFER = 16 << 10  # An eager message must fit.


def candidates(topology: Topology, channels=(1, 2)) -> Iterator[tuple[str, Candidate]]:
    """Every algorithm under every protocol, zero-copy and not, on each count of channels."""
    counts = cycle(channels)
    for collective in COLLECTIVES:
        for name in algorithms.names(collective):
            for protocol in Protocol if topology.most_per_host > 1 else [Protocol.simple]:
                constraints = Constraints(name, protocol, next(counts))
                for candidate in find_candidates(collective, topology, ROOT, constraints, Cpu()):
                    yield collective, candidate


def text(topology: Topology, chosen: Iterable[tuple[str, Candidate]], slice_bytes: int) -> str:
    """The layout of the job, and then each rank's exercises. No message is longer than given."""
    ranks: list[list[_Record]] = [[] for _ in topology.hosts]
    for collective, candidate in chosen:
        contract = COLLECTIVES[collective](topology.ranks, ROOT)
        # A message has a slice of each of its chunks.
        unit = chunk_multiple(Precision.exact)
        longest = max(slice_bytes // candidate.schedule.most_chunks // unit, 1) * unit
        for rank, exercises in enumerate(ranks):
            plan, outputs = candidate.plan(rank), contract.output_blocks(rank)
            plan = plan._replace(slice_bytes=min(plan.slice_bytes, longest))
            contributors = [contract.contributors(block) for block in outputs]
            exercises.append(_Record([plan, contract.input_blocks(rank), outputs, contributors]))
    return " ".join(_words(_Record([max(slice_bytes, _MIN_BUFFER), topology.hosts, ranks])))


class _Record(list):
    """Fields without a count before them."""


def _words(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield f'"{value}"'
    elif isinstance(value, int):
        yield str(int(value))
    elif value is None:
        yield "-"
    else:
        if not isinstance(value, _Record) and not hasattr(value, "_fields"):
            yield str(len(value))
        for item in value:
            yield from _words(item)
