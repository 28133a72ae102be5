"""What the planner would choose for a call, and what it passes over."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plait import algorithms
from plait.compiler import Verdict, stages
from plait.compiler.plan import Protocol
from plait.language import Algorithm, Schedule
from plait.language.collectives import COLLECTIVES, most_blocks
from plait.language.composition import Composer
from plait.planner.candidates import Candidate
from plait.planner.choice import length_for, ranker
from plait.planner.quantization import Quantization
from plait.planner.spec import CallSpec, Constraints, Rounding, find_precision
from plait.planner.tuning import Timings
from plait.topology import Topology


class Option(NamedTuple):
    algorithm: str
    protocol: str
    channels: int
    seconds: float
    measured: bool = False  # By `plait tune`. If not, the time is the cost model's.
    precision: str = "exact"


@dataclass(frozen=True)
class Explanation:
    """`options` are all the ways to run the call, the chosen one first."""

    collective: str
    nbytes: int
    topology: Topology
    options: list[Option]
    reproducible: bool
    _chosen: Candidate = field(repr=False)
    _own: Algorithm | Composer | Schedule | None = field(repr=False)

    @property
    def schedule(self) -> Schedule:
        return self._chosen.schedule

    @property
    def verdict(self) -> Verdict:
        return self._chosen.verdict()

    @property
    def slice_bytes(self) -> int:
        return self._chosen.slice_bytes

    def stages(self) -> dict[str, str]:
        """The chosen algorithm's text after each pass, down to every rank's plan."""
        chosen, ranks = self._chosen, self.topology.ranks
        name, _, channels = chosen.choice
        algorithm = self._own or algorithms.get(self.collective, name)
        if isinstance(algorithm, Schedule):
            texts = {"given": str(algorithm)}
        else:
            texts = stages(algorithm, self.topology, root=chosen.root, channels=channels)
        plans = map(chosen.plan, range(ranks))
        last = "quantize" if chosen.quantization else "recall_loans"
        return texts | {last: str(self.schedule), "bind": "\n".join(map(str, plans))}

    def __str__(self) -> str:
        return options_text(
            self.collective, self.nbytes, self.topology, self.options, self.reproducible
        )


def options_text(
    collective: str, nbytes: int, topology: Topology, options: list[Option], reproducible: bool
) -> str:
    lines = [f"{collective} of {nbytes} bytes, {topology}"]
    lines[0] += ", reproducible: only algorithms that add in rank order" * reproducible
    shows_precision = any(option.precision != "exact" for option in options)
    names = max(21, *(len(option.algorithm) for option in options[:6]))
    width = max(len(str(option.channels)) for option in options[:6])
    for place, option in enumerate(options[:6]):
        algorithm, protocol, channels, seconds, measured, precision = option
        lines.append(
            f"  {'runner-up' if place else 'chosen':9}  {algorithm:{names}}  {protocol:6}  "
            f"{channels:{width}} channel{'s' if channels > 1 else ' '}  {seconds * 1e6:10.2f} us"
            + f"  {precision}" * shows_precision
            + "  measured" * measured
        )
    return "\n".join(lines)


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
    precision: str | None = None,
    element_bytes: int | None = None,
    may_be_exact: bool = False,
    _timings: Timings | None = None,
) -> Explanation:
    """Plan a call without running it.

    `ranks` is a topology, or a number of ranks on one host with a core each. `nbytes` is the length
    of the largest array in the call. `dtype`, a type's name, and `op` decide whether a reduction
    may have partial sums. `rounds_once` avoids them for any type, as for bfloat16. `algorithm`,
    `protocol`, `channels` and `reproducible` fix part of the choice, as the settings of the same
    names do for a job. `counts` are the rows of that array for each rank, as in the call.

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
        precision=precision,
        element_bytes=element_bytes,
        may_be_exact=may_be_exact,
    )
    ranks, root, block, constraints = call
    planned = length_for(constraints, block)
    ranked = ranker(collective, ranks, root, constraints, _timings)(planned)
    # Lengths are planned in ranges: the prediction is for the range's end, scaled to this length.
    best = ranked[0][0]
    scale = best.time(block) / best.time(planned) * 1e-9 if best.time(planned) else 0.0
    rows = [
        Option(
            name,
            protocol.name,
            count,
            (measured or each.time(planned)) * scale,
            bool(measured),
            each.precision.name,
        )
        for each, measured in ranked
        for name, protocol, count in [each.choice]
    ]
    own = algorithm if not isinstance(algorithm, str) else None
    return Explanation(collective, nbytes, ranks, rows, constraints.in_rank_order, best, own)


def read_call(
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
    precision: str | None = None,
    element_bytes: int | None = None,
    may_be_exact: bool = False,
) -> tuple[Topology, int, int, Constraints]:
    """From `explain`'s arguments: the topology, the root, a block's bytes and what is fixed."""
    algorithms.names(collective)  # Refuses an unknown one.
    if not isinstance(ranks, Topology):
        ranks = Topology((0,) * COLLECTIVES[collective](ranks).ranks)
    if not hasattr(nbytes, "__index__"):
        raise TypeError(f"nbytes must be a whole number of bytes, not {nbytes!r}")
    if nbytes < 0:
        raise ValueError(f"an array cannot have {nbytes} bytes")
    if protocol is not None and protocol not in Protocol.__members__:
        raise ValueError(f"unknown protocol {protocol!r}: choose from ll, ll128, simple")
    if channels is not None and operator.index(channels) < 1:
        raise ValueError(f"a schedule needs at least one channel, not {channels}")
    if element_bytes not in (None, 2, 4) and find_precision(precision):
        raise ValueError(f"a precision is for floats of 2 or 4 bytes, not {element_bytes}")

    spec, wanted = CallSpec(collective, dtype, op, counts is not None), find_precision(precision)
    spec.check(wanted)
    contract = COLLECTIVES[collective](ranks.ranks, root)
    block = nbytes // most_blocks(contract)
    if counts is not None:
        block = _longest_block(nbytes, counts, ranks.ranks)
    constraints = Constraints(
        algorithm,
        None if protocol is None else Protocol[protocol],
        channels,
        max(spec.rounding, Rounding.SELDOM if rounds_once else Rounding.ANY),
        spec.is_alltoallv,
        in_rank_order=reproducible and spec.depends_on_order,
        quantization=Quantization(wanted, element_bytes or spec.float_bytes) if wanted else None,
        may_be_exact=may_be_exact and bool(wanted),
    )
    return ranks, root if contract.has_root else 0, block, constraints


def _longest_block(nbytes: int, counts: Sequence[int], ranks: int) -> int:
    rows = list(map(operator.index, counts))
    if len(rows) != ranks:
        raise ValueError(f"counts needs one number for each of {ranks} ranks, not {len(rows)}")
    if min(rows) < 0:
        raise ValueError(f"a count cannot be {min(rows)}")
    if sum(rows) > nbytes or (nbytes and not any(rows)):
        raise ValueError(f"an array of {nbytes} bytes cannot have {sum(rows)} rows")
    return nbytes * max(rows) // max(sum(rows), 1)
