"""What the planner would choose for a call, and what it passes over."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from plait import algorithms
from plait.compiler import Verdict, stages
from plait.language import Algorithm, Schedule
from plait.language.composition import Composer
from plait.planner.arguments import read_call
from plait.planner.candidates import Candidate
from plait.planner.choice import ranked_candidates
from plait.planner.targets.cpu import Cpu
from plait.planner.tuning import Timings
from plait.topology import Topology

if TYPE_CHECKING:
    from plait.planner.targets.gpu import GpuCandidate


class Option(NamedTuple):
    algorithm: str
    protocol: str
    channels: int
    seconds: float
    measured: bool = False  # By `plait tune`. If not, the time is the cost model's.
    precision: str = "exact"
    threads: int = 1


_CandidateT = TypeVar("_CandidateT", Candidate, "GpuCandidate")


@dataclass(frozen=True)
class Explanation(Generic[_CandidateT]):
    """`options` are all the ways to run the call. The first is the chosen one, `candidate`."""

    collective: str
    nbytes: int
    topology: Topology
    options: list[Option]
    reproducible: bool
    candidate: _CandidateT = field(repr=False)

    @property
    def schedule(self) -> Schedule:
        return self.candidate.schedule

    @property
    def verdict(self) -> Verdict:
        return self.candidate.verdict()

    @property
    def slice_bytes(self) -> int:
        return self.candidate.slice_bytes

    @property
    def remarks(self) -> list[str]:
        """What the call does that the chosen algorithm's name does not say."""
        return []

    def __str__(self) -> str:
        shown = self.options[:6]
        lines = [f"{self.collective} of {self.nbytes} bytes, {self.topology}"]
        if self.reproducible:
            lines[0] += ", reproducible: only algorithms that add in rank order"
        shows_precision = any(option.precision != "exact" for option in self.options)
        names = max(21, *(len(option.algorithm) for option in shown))
        width = max(len(str(option.channels)) for option in shown)
        for place, option in enumerate(shown):
            algorithm, protocol, channels, seconds, measured, precision, threads = option
            lines.append(
                f"  {'runner-up' if place else 'chosen':9}  {algorithm:{names}}  {protocol:6}  "
                f"{channels:{width}} channel{'s' if channels > 1 else ' '}  "
                f"{seconds * 1e6:10.2f} us"
            )
            if threads > 1:
                lines[-1] += f"  on {threads} threads"
            if shows_precision:
                lines[-1] += f"  {precision}"
            if measured:
                lines[-1] += "  measured"
        return "\n".join(lines + self.remarks)


@dataclass(frozen=True)
class CpuExplanation(Explanation[Candidate]):
    _own: Algorithm | Composer | Schedule | None = field(repr=False)

    @property
    def remarks(self) -> list[str]:
        return self.candidate.remarks

    def stages(self) -> dict[str, str]:
        """The chosen algorithm's text after each pass, down to every rank's plan."""
        chosen, ranks = self.candidate, self.topology.ranks
        name, _, channels, _ = chosen.choice
        algorithm = self._own or algorithms.get(self.collective, name)
        if isinstance(algorithm, Schedule):
            texts = {"given": str(algorithm)}
        else:
            texts = stages(algorithm, self.topology, root=chosen.root, channels=channels)
        plans = map(chosen.plan, range(ranks))
        last = "quantize" if chosen.quantization else "recall_loans"
        return texts | {last: str(self.schedule), "bind": "\n".join(map(str, plans))}


def explain(
    collective: str,
    ranks: int | Topology,
    nbytes: int,
    *,
    root: int = 0,
    dtype: str = "float32",
    op: str = "sum",
    counts: Sequence[int] | None = None,
    rounds_once: bool = False,
    reproducible: bool = False,
    algorithm: str | Algorithm | Composer | Schedule | None = None,
    protocol: str | None = None,
    channels: int | None = None,
    threads: int = 1,
    precision: str | None = None,
    element_bytes: int | None = None,
    may_be_exact: bool = False,
    _timings: Timings | None = None,
) -> CpuExplanation:
    """Plan a call without running it.

    `ranks` is a topology, or a number of ranks on one host with a core each. `nbytes` is the length
    of the largest array in the call. `dtype`, a type's name, and `op` decide whether a reduction
    may have partial sums. `rounds_once` avoids them for any type, as for bfloat16. `algorithm`,
    `protocol`, `channels` and `reproducible` fix part of the choice, as the settings of the same
    names do for a job. `counts` are the rows of that array for each rank, as in the call.
    `threads` is the most that a rank may use, as PLAIT_THREADS.

    `precision` is forced, as by a call's argument. With `may_be_exact` it is used only for a gain,
    as PLAIT_PRECISION's is. `element_bytes` overrules the length of a `dtype` for it.
    """
    call = read_call(
        collective,
        ranks,
        nbytes,
        root=root,
        dtype=dtype,
        op=op,
        counts=counts,
        rounds_once=rounds_once,
        reproducible=reproducible,
        algorithm=algorithm,
        protocol=protocol,
        channels=channels,
        threads=threads,
        precision=precision,
        element_bytes=element_bytes,
        may_be_exact=may_be_exact,
    )
    ranks, root, block, constraints = call
    ranked = ranked_candidates(collective, ranks, root, constraints, block, Cpu(_timings))
    # Lengths are planned in ranges: the prediction is for the range's end, scaled to this length.
    best, at_end, _ = ranked[0]
    scale = best.time(block) / at_end * 1e-9 if at_end else 0.0
    # Where precision is open, the other kind is shown by its best alone, in second place.
    alike = [each for each in ranked if each.candidate.precision is best.precision]
    shown = [alike[0], *ranked[len(alike) :][:1], *alike[1:]]
    rows = [
        Option(
            each.choice.algorithm,
            each.choice.protocol.name,
            each.choice.channels,
            (measured or predicted) * scale,
            bool(measured),
            each.precision.name,
            each.choice.threads,
        )
        for each, predicted, measured in shown
    ]
    own = algorithm if not isinstance(algorithm, str) else None
    return CpuExplanation(collective, nbytes, ranks, rows, constraints.in_rank_order, best, own)
