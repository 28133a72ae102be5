"""What a call on GPUs would run, down to a rank's batches and the kernel's code."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from plait._util.text import counted
from plait.gpu import layout
from plait.gpu.limits import LIMITS
from plait.gpu.requirements import require_triton
from plait.gpu.table import batches_of
from plait.gpu.variants import (
    Arithmetic,
    Lengths,
    Variant,
    find_arithmetic,
    variant_of,
)
from plait.language.collectives import COLLECTIVES
from plait.planner.arguments import read_call
from plait.planner.choice import ranked_candidates
from plait.planner.explanation import Explanation, Option
from plait.planner.spec import CallSpec
from plait.planner.targets.gpu import Gpu, GpuCandidate, Unsuitable
from plait.topology import Topology, switch

if TYPE_CHECKING:
    from plait.gpu.compiling import Compiled

_NVSWITCH = 360e9  # Bytes a second that an H100 sends through one.


@dataclass(frozen=True)
class GpuExplanation(Explanation[GpuCandidate]):
    _arithmetic: Arithmetic | None = field(repr=False)

    def kernel(self, rank: int = 0) -> str:
        """Which kernel the call gets, and the batches of steps that this rank gives it."""
        if not 0 <= rank < self.topology.ranks:
            raise ValueError(f"rank {rank} is not among ranks 0 to {self.topology.ranks - 1}")
        plan = self.candidate.plan(rank)
        lines = [
            f"kernel: {self._variant}",
            f"plan {plan.name}: rank {rank} of {self.topology.ranks}",
        ]
        for lane, batches in enumerate(batches_of(plan, self.candidate.batches[rank])):
            for index, batch in enumerate(batches):
                lines.append(f"lane {lane}, batch {index}: {counted(len(batch), 'step')}")
                lines += [f"  {step}" for step in batch]
        return "\n".join(lines) + "\n"

    def compile(self, target: str) -> "Compiled":
        """The kernel for "sm_80", "sm_90" or "gfx942". It needs Triton, but no GPU."""
        require_triton()
        from plait.gpu.compiling import report

        return report(self._variant, target)

    @property
    def _variant(self) -> Variant:
        return variant_of(self.candidate.plan(0), self._arithmetic, Lengths.EVEN)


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
        ranks = replace(ranks, name=f"{count} GPUs on NVSwitch" if count > 1 else "1 GPU")
    if ranks.ranks > layout.MAX_RANKS:
        raise Unsuitable(f"kernels serve up to {layout.MAX_RANKS} ranks, not {ranks.ranks}")
    machine = replace(ranks, hosts=(0,) * ranks.ranks)
    call = read_call(collective, machine, nbytes, dtype=dtype, op=op, **options)
    _, root, block, constraints = call
    reduces = CallSpec(collective).reduces
    arithmetic = find_arithmetic(dtype, op if reduces else "sum")
    if reduces and not arithmetic:
        raise Unsuitable(f"no kernel has the {op} of {dtype}")
    target = Gpu(LIMITS, layout.MAX_BLOCKS)
    ranked = ranked_candidates(collective, machine, root, constraints, block, target)
    candidates = [each.candidate for each in ranked]
    rows = [
        Option(
            candidate.schedule.name + (f", {candidate.lanes} lanes" if candidate.lanes > 1 else ""),
            candidate.protocol.name,
            candidate.channels(block),
            candidate.time(block),
            precision=candidate.precision.name,
        )
        for candidate in candidates
    ]
    return GpuExplanation(
        collective, nbytes, machine, rows, constraints.in_rank_order, candidates[0], arithmetic
    )
