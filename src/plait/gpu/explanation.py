"""What a call on GPUs would run, down to the kernel's source."""

from dataclasses import dataclass, field, replace
from typing import Any

from plait.compiler import Verdict, verify
from plait.gpu import layout
from plait.gpu.choice import Unsuitable, Way, ranked_ways
from plait.gpu.source import Arithmetic, Form, Lengths, find_arithmetic, kernel_source
from plait.language import Schedule
from plait.language.collectives import COLLECTIVES, OPERATORS, REDUCTIONS
from plait.planner.explanation import Option, options_text, read_call
from plait.topology import Topology, switch

_NVSWITCH = 360e9  # Bytes a second that an H100 sends through one.


@dataclass(frozen=True)
class GpuExplanation:
    """`options` are all the ways to run the call, the chosen one first."""

    collective: str
    nbytes: int
    topology: Topology
    options: list[Option]
    reproducible: bool
    _chosen: Way = field(repr=False)
    _arithmetic: Arithmetic | None = field(repr=False)

    @property
    def schedule(self) -> Schedule:
        return self._chosen.schedule

    @property
    def verdict(self) -> Verdict:
        return verify(self.schedule)

    @property
    def slice_bytes(self) -> int:
        return self._chosen.slice_bytes

    def kernel(self, rank: int = 0) -> str:
        """The source that this rank would compile."""
        if not 0 <= rank < self.topology.ranks:
            raise ValueError(f"rank {rank} is not among ranks 0 to {self.topology.ranks - 1}")
        plan, channels = self._chosen.plan(rank), self._chosen.wire_channels
        return kernel_source(
            Form(plan, self.topology.ranks, channels, self._arithmetic, Lengths.EVEN)
        )

    def __str__(self) -> str:
        return options_text(
            self.collective, self.nbytes, self.topology, self.options, self.reproducible
        )


def explain(
    collective: str,
    ranks: int | Topology,
    nbytes: int,
    *,
    dtype: str = "float32",
    op: str = "sum",
    **options: Any,
) -> GpuExplanation:
    """Plan a call on GPUs without running it. The other options are those of `plait.explain`.

    `ranks` is a topology with links, or a number of GPUs on an NVSwitch. `dtype` is a type's name.
    """
    if not isinstance(ranks, Topology):
        count = COLLECTIVES["all_reduce"](ranks).ranks
        ranks = switch(count, bandwidth=_NVSWITCH) if count > 1 else Topology((0,))
        ranks = replace(ranks, name=f"{count} GPU{'s on NVSwitch' * (count > 1)}")
    if ranks.ranks > layout.MOST_RANKS:
        raise Unsuitable(f"kernels serve up to {layout.MOST_RANKS} ranks, not {ranks.ranks}")
    if op not in OPERATORS:
        raise ValueError(f"unknown op {op!r}: choose from {', '.join(OPERATORS)}")
    if dtype in ("float16", "bfloat16"):
        options = {"rounds_once": True, "element_bytes": 2} | options
    machine = replace(ranks, hosts=(0,) * ranks.ranks)
    _, root, block, constraints = read_call(collective, machine, nbytes, **options)
    reduces = issubclass(COLLECTIVES[collective], REDUCTIONS)
    if constraints.narrowing and dtype not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"a precision is for float32, bfloat16 and float16, not {dtype}")
    if constraints.narrowing and reduces and op not in ("sum", "avg"):
        raise ValueError(f"a precision is for sum and avg, not {op}")
    arithmetic = find_arithmetic(dtype, op)
    if reduces and not arithmetic:
        raise Unsuitable(f"no kernel has the {op} of {dtype}")
    ways = [way for way, _ in ranked_ways(collective, machine, root, constraints, block)]
    rows = [
        Option(
            way.schedule.name + f", {way.lanes} lanes" * (way.lanes > 1),
            way.protocol.name,
            way.channels(block),
            way.time(block),
            precision=way.narrowing.precision.name if way.narrowing else "exact",
        )
        for way in ways
    ]
    return GpuExplanation(
        collective, nbytes, machine, rows, constraints.in_rank_order, ways[0], arithmetic
    )
