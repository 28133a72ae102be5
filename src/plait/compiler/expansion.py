"""From a composition to one rank's sweeps, proved with the lanes and dependencies that run."""

from collections.abc import Callable
from functools import lru_cache

from plait.compiler.duties import duties_of
from plait.compiler.passes.pipeline import phase_schedule
from plait.compiler.passes.quantization import quantize_phase, quantized_values
from plait.compiler.passes.sweep_lanes import assign_sweep_lanes
from plait.compiler.sweeping import write_sweeps
from plait.compiler.verifier import Verdict, verify
from plait.compiler.verifier.phases import check_agreement, check_phases, fail
from plait.compiler.verifier.sweep_order import check_order
from plait.compiler.verifier.sweeps import check_sweeps
from plait.language.composition import Composition
from plait.language.sweeps import Sweep


@lru_cache(maxsize=64)
def prove(composition: Composition) -> Verdict:
    """The phases' schedules, and what they make of the sums. That is enough to choose by."""
    rounds_once, in_rank_order = check_phases(composition)
    for phase in composition.phases:
        exact = phase_schedule(phase.algorithm, len(phase.group), phase.root)
        quantized = quantized_values(composition, phase)
        verdict = verify(quantize_phase(exact, *quantized))
        if not (verdict.in_place and verdict.same_bits) or verdict.quantisations > sum(quantized):
            problem = (
                "a phase must run in place, give all its ranks the same bits, "
                "and quantize no more than it says"
            )
            fail(composition, f"it cannot use {phase.algorithm.name}: {problem}")
        rounds_once &= verdict.rounds_once
        in_rank_order &= verdict.in_rank_order
    return Verdict(True, rounds_once, True, in_rank_order, composition.conversions.quantisations)


def expand(view: Callable[[int], Composition], rank: int) -> list[Sweep]:
    """The rank's sweeps, after the last pass and the whole proof."""
    composition = view(rank)
    prove(composition)
    check_agreement(composition, view)
    sweeps = assign_sweep_lanes(composition, write_sweeps(composition))
    verify_sweeps(composition, sweeps)
    return sweeps


def verify_sweeps(composition: Composition, sweeps: list[Sweep]) -> None:
    check_order(composition, sweeps)
    check_sweeps(composition, sweeps, duties_of)
